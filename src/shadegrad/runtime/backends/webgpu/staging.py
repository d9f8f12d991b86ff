"""A buffer that the device copies into and the host then maps."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from shadegrad.core.errors import DeviceError
from shadegrad.runtime.backends.base import Region
from shadegrad.runtime.backends.webgpu.device import WgpuDevice
from shadegrad.runtime.backends.webgpu.native import Handle, Native

_Answers = dict[int, tuple[int, str]]
"""The status and the message of a request to map, by its number."""


class Staging:
    """It stays mapped until the next `start`, so that an interrupted `finish` can be repeated."""

    def __init__(self, device: WgpuDevice, nbytes: int) -> None:
        self._device, self._nbytes = device, nbytes
        # Made now, so that results can still be read when memory has run out.
        self._buffer: Handle | None = self._new_buffer()
        self._request = 0
        """The number of the last request to map it."""
        self._answers: _Answers = {}
        self._on_answer = device.callback_info("BufferMap", partial(_note, device.native, self._answers))

    def _new_buffer(self) -> Handle:
        return self._device.new_buffer(self._nbytes, "MapRead", "CopyDst")

    def start(self, regions: Sequence[Region], cleared: Sequence[Region] = ()) -> None:
        device, lib = self._device, self._device.native.lib
        device.check()
        # Taken out while in use: after an interrupt, nobody knows whether it is mapped.
        buffer, self._buffer = self._buffer, None
        if buffer is None:
            buffer = self._new_buffer()
        elif self._is_mapped():
            lib.wgpuBufferUnmap(buffer)
        elif self._request:
            # The last read was never finished, and its mapping may still come.
            device.release("Buffer", buffer)
            buffer = self._new_buffer()
        try:
            device.submit(partial(_encode, lib, regions, cleared, buffer))
            self._map(buffer, sum(size for _, _, size in regions))
        except BaseException:
            device.release("Buffer", buffer)
            raise
        self._buffer = buffer

    def finish(self, into: memoryview, timeout: float) -> bool:
        device, ffi, lib = self._device, self._device.native.ffi, self._device.native.lib
        device.check_alive()
        device.poll()
        if not device.wait_until(lambda: self._request in self._answers or device.idle, timeout):
            return False
        # An idle device has answered. If no answer is noted, Ctrl-C cut into the callback.
        _, message = self._answers.setdefault(self._request, (lib.WGPUMapAsyncStatus_Success, ""))
        if not self._is_mapped():
            self._map(self._buffer, into.nbytes)
            raise DeviceError(f"WebGPU could not map a buffer for reading: {message}")
        ffi.memmove(into, lib.wgpuBufferGetConstMappedRange(self._buffer, 0, into.nbytes), into.nbytes)
        return True

    def _map(self, buffer: Handle, nbytes: int) -> None:
        ffi, lib = self._device.native.ffi, self._device.native.lib
        self._request += 1
        self._answers.clear()
        self._on_answer.userdata1 = ffi.cast("void *", self._request)
        lib.wgpuBufferMapAsync(buffer, lib.WGPUMapMode_Read, 0, nbytes, self._on_answer)

    def _is_mapped(self) -> bool:
        status, _ = self._answers.get(self._request, (None, ""))
        return bool(status == self._device.native.lib.WGPUMapAsyncStatus_Success)


def _encode(
    lib: Any, regions: Sequence[Region], cleared: Sequence[Region], staging: Handle, encoder: Handle
) -> None:
    at = 0
    for buffer, offset, size in regions:
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, buffer.handle, offset, staging, at, size)
        at += size
    for buffer, offset, size in cleared:
        lib.wgpuCommandEncoderClearBuffer(encoder, buffer.handle, offset, size)


def _note(native: Native, answers: _Answers, status: int, message: Any, request: Any, _: Any) -> None:
    answers[int(native.ffi.cast("uintptr_t", request))] = status, native.text(message)
