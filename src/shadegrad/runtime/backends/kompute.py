"""The Kompute backend: the Vulkan backend's SPIR-V, run through `kp`.

kp checks few of Vulkan's results and crashes on what a failed call leaves behind. So the Vulkan backend
lists the devices, and memory is counted here before kp is asked for it.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from shadegrad.core.errors import DeviceError, DeviceLostError, NoDeviceError, OutOfMemoryError
from shadegrad.core.limits import Limits
from shadegrad.core.module import ParamLayout
from shadegrad.runtime.backends.base import (
    ONE_UNIFORM,
    STAGING_BUFFERS,
    Adapter,
    Backend,
    Dispatch,
    Region,
)
from shadegrad.runtime.backends.failures import AFTER_A_LOSS
from shadegrad.runtime.backends.mesa import without_wayland_noise
from shadegrad.runtime.backends.params import UNIFORM_BYTES
from shadegrad.runtime.backends.vulkan.api import text
from shadegrad.runtime.backends.vulkan.discovery import describe, physical_devices, usable
from shadegrad.runtime.backends.vulkan.physical import PhysicalDevice

try:
    import kp
except ImportError as error:
    _import_failure = str(error)
else:
    _import_failure = ""

INSTALL_HINT = (
    "Install it with `pip install kp` or the `kompute` extra. It is built from source, which takes git, "
    "CMake, a C++ compiler and the Vulkan loader with its headers, and it needs NumPy 1."
)
RECORDED_DISPATCHES = 256
"""Each holds a pipeline, a descriptor pool and a command pool of its own."""
_LARGEST_BUFFER = 1 << 29
"""Kernels index from a buffer's start, and this holds just under 2**30 four-bit weights."""


def adapters() -> list[Adapter]:
    if _import_failure:
        raise NoDeviceError(f"The kompute backend needs the `kp` package ({_import_failure}). {INSTALL_HINT}")
    # kp does not ask the loader for drivers like MoltenVK, so its numbering leaves them out.
    visible = [each for each in physical_devices() if "VK_KHR_portability_subset" not in each.extensions]
    if not visible and physical_devices():
        raise NoDeviceError("kp cannot open a portability driver such as MoltenVK; use the vulkan backend.")
    return [_adapter(device, visible.index(device)) for device in usable(visible)]


def _adapter(device: PhysicalDevice, index: int) -> Adapter:
    adapter = describe(device)
    real = adapter.limits
    # kp binds whole buffers. With the alignment as large as any buffer, every window starts at 0.
    whole = 1 << min(real.binding_bytes, real.buffer_bytes, _LARGEST_BUFFER).bit_length() - 1
    limits = replace(
        real.without("subgroups", "timestamps", "matrices", "packed_dots", "host_memory"),
        binding_bytes=whole,
        binding_alignment=whole,
        buffer_bytes=whole,
        storage_buffers=real.storage_buffers - 1,
        subgroup_size=0,
        matrix_unit=None,
    )
    return replace(adapter, limits=limits, open=partial(KomputeBackend, device, index))


def _memory_budget(device: PhysicalDevice) -> int:
    """Three quarters of the largest heap on the device, since other programs use it too."""
    return device.largest_heap() * 3 // 4


@dataclass(eq=False)
class _Buffer:
    tensor: Any
    nbytes: int
    newest: Literal["host", "device", "both"] = "both"
    """Which of a staged tensor's two copies is up to date."""

    def window(self, offset: int, nbytes: int) -> Any:
        """Mapped memory. It must not be kept: using it once the manager is gone is a segfault."""
        return self.tensor.data().view(np.uint8)[offset : offset + nbytes]


@dataclass(eq=False)
class _Shader:
    spirv: bytes
    writable: Sequence[bool]


class _Call(NamedTuple):
    """What kp builds into a pipeline."""

    shader: _Shader
    buffers: tuple[_Buffer, ...]
    groups: int


class KomputeBackend(Backend):
    """Every dispatch is a submission of its own and is awaited at once.

    kp puts no barrier between dispatches, and when a timed wait runs out it destroys the pending fence.
    """

    language = "spirv"
    uniform_params = False
    asynchronous = False

    def __init__(self, device: PhysicalDevice, index: int, limits: Limits) -> None:
        self._lost = ""
        with self._typed_errors("open the device"), without_wayland_noise():
            self._manager = kp.Manager(index)
        wanted = text(device.properties.deviceName)
        if (opened := self._manager.get_device_properties()["device_name"]) != wanted:
            raise DeviceError(f"Kompute opened {opened} in place of {wanted}; name one in VK_DRIVER_FILES.")
        # Elsewhere the device works on host memory, and a staging copy would only double its use.
        self._staged = device.kind == "discrete"
        self._largest = limits.buffer_bytes
        self._free_bytes = _memory_budget(device)
        allocations: int = device.properties.limits.maxMemoryAllocationCount
        self._free_buffers = (allocations - 1) // (2 if self._staged else 1)
        self._params = self._new_buffer(UNIFORM_BYTES, kp.TensorTypes.host)
        self._recorded: OrderedDict[_Call, Any] = OrderedDict()
        self._reads = [b""] * STAGING_BUFFERS

    def allocate(self, nbytes: int) -> _Buffer:
        if nbytes > min(self._largest, self._free_bytes) or not self._free_buffers:
            raise OutOfMemoryError(f"Kompute has no room for a buffer of {nbytes:,} bytes")
        buffer = self._new_buffer(nbytes, kp.TensorTypes.device if self._staged else kp.TensorTypes.host)
        self._free_bytes -= nbytes
        self._free_buffers -= 1
        return buffer

    def free(self, buffer: _Buffer) -> None:
        for call in [call for call in self._recorded if buffer in call.buffers]:
            del self._recorded[call]
        buffer.tensor.destroy()
        self._free_bytes += buffer.nbytes
        self._free_buffers += 1

    def write(self, buffer: _Buffer, offset: int, data: memoryview) -> None:
        with self._typed_errors("upload"):
            # kp copies whole tensors, so the bytes round these have to be right as well.
            if data.nbytes < buffer.nbytes:
                self._update_host(buffer)
            buffer.window(offset, data.nbytes)[:] = np.frombuffer(data, np.uint8)
            buffer.newest = "host"

    def start_read(self, staging: int, regions: Sequence[Region], cleared: Sequence[Region] = ()) -> None:
        with self._typed_errors("download"):
            self._update_host(*{buffer for buffer, _, _ in (*regions, *cleared)})
            self._reads[staging] = b"".join(buffer.window(offset, size) for buffer, offset, size in regions)
            for buffer, offset, size in cleared:
                # Bytes that are zero already need no upload.
                if buffer.window(offset, size).any():
                    buffer.window(offset, size)[:] = 0
                    buffer.newest = "host"

    def finish_read(self, staging: int, into: memoryview, timeout: float) -> bool:
        self._refuse_if_lost()
        into.cast("B")[:] = self._reads[staging]
        return True

    def compile(
        self,
        code: bytes | str,
        writable: Sequence[bool],
        robust: bool = True,
        params: ParamLayout = ONE_UNIFORM,
    ) -> _Shader:
        """kp makes a pipeline only together with its buffers, so that waits for `submit`."""
        assert isinstance(code, bytes)
        return _Shader(code, writable)

    def submit(self, dispatches: Sequence[Dispatch], timed: bool = False) -> None:
        with self._typed_errors("run a kernel"):
            # Recorded first, so that a batch whose pipelines fail has run no part of itself.
            sequences = [self._sequence(dispatch) for dispatch in dispatches]
            if self.compile_only:
                return
            for dispatch, sequence in zip(dispatches, sequences, strict=True):
                for (buffer, _, _), written in zip(
                    dispatch.bindings, dispatch.pipeline.writable, strict=True
                ):
                    self._update_device(buffer)
                    if written:
                        buffer.newest = "device"
                self._params.window(0, len(dispatch.params))[:] = np.frombuffer(dispatch.params, np.uint8)
                sequence.eval()

    def wait(self, timeout: float, running: int = 0) -> bool:
        self._refuse_if_lost()
        return True

    def elapsed(self) -> float:
        raise DeviceError("Kompute has no timestamps, because kp never resets its query pools")

    def _new_buffer(self, nbytes: int, kind: Any) -> _Buffer:
        with self._typed_errors(f"allocate {nbytes:,} bytes"):
            return _Buffer(self._manager.tensor_t(np.zeros(nbytes // 4, np.uint32), kind), nbytes)

    def _sequence(self, dispatch: Dispatch) -> Any:
        if any(offset for _, offset, _ in dispatch.bindings):
            raise DeviceError("Kompute binds whole buffers, and a dispatch asked for an offset")
        call = _Call(dispatch.pipeline, tuple(buffer for buffer, _, _ in dispatch.bindings), dispatch.groups)
        if call not in self._recorded:
            tensors = [buffer.tensor for buffer in (*call.buffers, self._params)]
            algorithm = self._manager.algorithm(tensors, call.shader.spirv, (call.groups, 1, 1))
            self._recorded[call] = self._record(kp.OpAlgoDispatch(algorithm))
            if len(self._recorded) > RECORDED_DISPATCHES:
                self._recorded.popitem(last=False)
        self._recorded.move_to_end(call)
        return self._recorded[call]

    def _record(self, operation: Any) -> Any:
        # Always a new sequence: kp's command pools do not allow a command buffer to be recorded twice.
        return self._manager.sequence().record(operation)

    def _update_host(self, *buffers: _Buffer) -> None:
        if stale := [buffer for buffer in buffers if self._staged and buffer.newest == "device"]:
            self._record(kp.OpTensorSyncLocal([buffer.tensor for buffer in stale])).eval()
            for buffer in stale:
                buffer.newest = "both"

    def _update_device(self, buffer: _Buffer) -> None:
        if self._staged and buffer.newest == "host":
            self._record(kp.OpTensorSyncDevice([buffer.tensor])).eval()
            buffer.newest = "both"

    def _refuse_if_lost(self) -> None:
        if self._lost:
            raise DeviceLostError(f"{self._lost}. {AFTER_A_LOSS}")

    @contextmanager
    def _typed_errors(self, action: str) -> Iterator[None]:
        """kp raises RuntimeError for everything, with the name of Vulkan's result in the text."""
        self._refuse_if_lost()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            message = f"Kompute could not {action}: {error}"
            if "ErrorDeviceLost" in message:
                self._lost = message
                self._refuse_if_lost()
            no_room = isinstance(error, MemoryError) or "ErrorOutOf" in message
            raise (OutOfMemoryError if no_room else DeviceError)(message) from None
