"""A wgpu device: its errors, its callbacks and the progress of its queue.

wgpu-native reports most failures through callbacks, but aborts the process if a submit, a poll or a
look at a mapping fails. So each of those comes after a check that nothing has gone wrong so far.
A loss that the driver first reports inside a submit or a poll still ends the process.
"""

import os
import time
from collections.abc import Callable
from typing import Any

from shadegrad.core.errors import DeviceError, DeviceLostError, OutOfMemoryError
from shadegrad.runtime.backends.failures import AFTER_A_LOSS
from shadegrad.runtime.backends.webgpu.native import Handle, Native

SPIN_SECONDS = 300e-6
"""A sleep takes 60 us or more, which is as long as a small submission."""
LONGEST_SLEEP = 1e-3
SLEEP_SHARE = 1 / 32
"""Of the time waited so far, which bounds the latency that sleeping adds."""

_yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


def optional_features(native: Native) -> dict[str, int]:
    lib = native.lib
    return {"subgroups": lib.WGPUNativeFeature_Subgroup, "timestamps": lib.WGPUFeatureName_TimestampQuery}


class WgpuDevice:
    def __init__(self, native: Native, adapter: Handle, features: frozenset[str]) -> None:
        self.native = native
        ffi, lib = native.ffi, native.lib
        self.lost = ""
        """Why the device cannot be used any more."""
        self._errors: list[BaseException] = []
        self._callbacks: list[Any] = []
        self._owned: dict[Handle, str] = {}
        self._submitted = 0
        self._finished = 0
        self.has_f16 = bool(lib.wgpuAdapterHasFeature(adapter, lib.WGPUFeatureName_ShaderF16) & 0xFF)
        """Only users' own shaders need it."""
        self.handle = self._request(adapter, features)
        self.queue = lib.wgpuDeviceGetQueue(self.handle)
        self._commands = ffi.new("WGPUCommandBuffer *")
        self._work_done = self.callback_info("QueueWorkDone", self._on_work_done)

    def _request(self, adapter: Handle, features: frozenset[str]) -> Handle:
        ffi, lib = self.native.ffi, self.native.lib
        limits = ffi.new("WGPULimits *")
        lib.wgpuAdapterGetLimits(adapter, limits)
        codes = [code for name, code in optional_features(self.native).items() if name in features]
        codes += [lib.WGPUFeatureName_ShaderF16] * self.has_f16
        required = ffi.new("WGPUFeatureName[]", codes)
        descriptor = ffi.new("WGPUDeviceDescriptor *")
        descriptor.requiredFeatureCount = len(codes)
        descriptor.requiredFeatures = required
        descriptor.requiredLimits = limits
        descriptor.deviceLostCallbackInfo = self.callback_info("DeviceLost", self._on_lost)
        descriptor.uncapturedErrorCallbackInfo = self.callback_info("UncapturedError", self._on_error)
        answers: list[tuple[Handle, str]] = []

        def on_answer(status: int, device: Handle, message: Any, *_: Any) -> None:
            answers.append((device, self.native.text(message)))

        # wgpu-native answers before it returns.
        lib.wgpuAdapterRequestDevice(adapter, descriptor, self.callback_info("RequestDevice", on_answer))
        self.check()
        handle, message = answers[0]
        if not handle:
            raise _error_for(f"could not open the device: {message}")
        return handle

    def callback_info(self, event: str, function: Callable[..., None]) -> Any:
        """A `WGPU<event>CallbackInfo`. What the function raises, Ctrl-C included, is kept for `check`."""
        ffi, lib = self.native.ffi, self.native.lib
        callback = ffi.callback(
            f"WGPU{event}Callback", function, onerror=lambda _, error, __: self._errors.append(error)
        )
        self._callbacks.append(callback)
        info = ffi.new(f"WGPU{event}CallbackInfo *", {"callback": callback})[0]
        if hasattr(info, "mode"):
            info.mode = lib.WGPUCallbackMode_AllowSpontaneous
        return info

    def _on_lost(self, device: Handle, reason: int, message: Any, *_: Any) -> None:
        self._lose(self.native.text(message))

    def _on_error(self, device: Handle, kind: int, message: Any, *_: Any) -> None:
        text = self.native.text(message)
        if "device is lost" in text.lower():
            self._lose(text)
        else:
            self._errors.append(_error_for(text, kind == self.native.lib.WGPUErrorType_OutOfMemory))

    def _lose(self, message: str) -> None:
        self.lost = self.lost or f"WebGPU lost the device ({' '.join(message.split())}). {AFTER_A_LOSS}"

    def _on_work_done(self, status: int, message: Any, serial: Any, _: Any) -> None:
        self._finished = max(self._finished, int(self.native.ffi.cast("uintptr_t", serial)))

    def check(self) -> None:
        """Raise the first failure since the last check; later ones are its echoes."""
        if self._errors:
            errors, self._errors = self._errors, []
            error = next((error for error in errors if not isinstance(error, DeviceError)), errors[0])
            if not (self.lost and isinstance(error, DeviceError)):
                raise error
        if self.lost:
            raise DeviceLostError(self.lost)

    def own(self, kind: str, handle: Handle) -> None:
        """Let a `WGPU<kind>` go with the device, unless it is released before."""
        self._owned[handle] = kind

    def checked(self, kind: str, handle: Handle) -> Handle:
        """Own an object that was just created. A failed creation also returns one, which is of no use."""
        self.own(kind, handle)
        try:
            self.check()
        except BaseException:
            self.release(kind, handle)
            raise
        return handle

    def new_buffer(self, nbytes: int, *usages: str) -> Handle:
        ffi, lib = self.native.ffi, self.native.lib
        usage = sum(getattr(lib, f"WGPUBufferUsage_{name}") for name in usages)
        descriptor = ffi.new("WGPUBufferDescriptor *", {"size": nbytes, "usage": usage})
        return self.checked("Buffer", lib.wgpuDeviceCreateBuffer(self.handle, descriptor))

    def release(self, kind: str, handle: Handle) -> None:
        del self._owned[handle]
        getattr(self.native.lib, f"wgpu{kind}Release")(handle)

    def close(self) -> None:
        # Releasing a device polls it, so a lost one is left as it is.
        if self.lost:
            return
        self.lost = "The WebGPU device is closed."
        lib = self.native.lib
        lib.wgpuDevicePoll(self.handle, True, self.native.ffi.NULL)
        for handle, kind in list(self._owned.items()):
            self.release(kind, handle)
        lib.wgpuQueueRelease(self.queue)
        lib.wgpuDeviceRelease(self.handle)

    def submit(self, record: Callable[[Handle], None] | None = None) -> None:
        """Submit the queued writes, then what `record` puts into a command encoder."""
        ffi, lib = self.native.ffi, self.native.lib
        # Even with nothing to record: making an encoder is a safe way to learn of a lost device.
        encoder = lib.wgpuDeviceCreateCommandEncoder(self.handle, ffi.NULL)
        try:
            self.check()
            if record:
                record(encoder)
            commands = lib.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        try:
            self.check()
            self._commands[0] = commands
            # Counted first: after an interrupt, one too many is put right when the queue runs empty.
            self._submitted += 1
            lib.wgpuQueueSubmit(self.queue, 1, self._commands)
        finally:
            lib.wgpuCommandBufferRelease(commands)
        self._work_done.userdata1 = ffi.cast("void *", self._submitted)
        lib.wgpuQueueOnSubmittedWorkDone(self.queue, self._work_done)

    def check_alive(self) -> None:
        """As `check`, but it also learns of a loss that wgpu has not reported yet."""
        self.check()
        lib = self.native.lib
        lib.wgpuCommandEncoderRelease(lib.wgpuDeviceCreateCommandEncoder(self.handle, self.native.ffi.NULL))
        self.check()

    def poll(self) -> None:
        """Run the callbacks that are due. wgpu's blocking poll has no timeout, so it is not used."""
        self.check()
        # The header promises 32 bits, but the library returns a one-byte bool under leftover bits.
        if self.native.lib.wgpuDevicePoll(self.handle, False, self.native.ffi.NULL) & 0xFF:
            self._finished = self._submitted
        self.check()

    @property
    def idle(self) -> bool:
        return self._finished == self._submitted

    def wait(self, timeout: float, running: int) -> bool:
        return self.wait_until(lambda: self._submitted - self._finished <= running, timeout)

    def wait_until(self, done: Callable[[], bool], timeout: float) -> bool:
        self.check()
        started = time.perf_counter()
        while not done():
            self.poll()
            if done():
                break
            waited = time.perf_counter() - started
            if waited >= timeout:
                return False
            if waited < SPIN_SECONDS:
                _yield_core()
            else:
                time.sleep(min(waited * SLEEP_SHARE, LONGEST_SLEEP, timeout - waited))
        return True


def _error_for(message: str, out_of_memory: bool = False) -> DeviceError:
    # wgpu-native files some failed allocations under validation errors.
    if out_of_memory or "not enough memory" in message.lower():
        return OutOfMemoryError(f"WebGPU: {' '.join(message.split())}")
    return DeviceError(f"WebGPU: {message.strip()}")
