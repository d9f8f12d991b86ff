"""The backend contract on wgpu-native."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shadegrad.core.errors import DeviceError
from shadegrad.core.limits import Limits
from shadegrad.core.module import ParamLayout
from shadegrad.runtime.backends.base import (
    MAX_IN_FLIGHT,
    ONE_UNIFORM,
    READ_BYTES,
    STAGING_BUFFERS,
    UPLOAD_BYTES,
    Backend,
    Dispatch,
    Region,
)
from shadegrad.runtime.backends.bindings import BindingCache
from shadegrad.runtime.backends.failures import DISCARDED, NEVER_TIMED, check_buffer_size
from shadegrad.runtime.backends.lifetime import close_with, finish_at_exit
from shadegrad.runtime.backends.params import PARAMS_BYTES, UNIFORM_BYTES, pack_params
from shadegrad.runtime.backends.webgpu.device import WgpuDevice
from shadegrad.runtime.backends.webgpu.native import Handle, Native
from shadegrad.runtime.backends.webgpu.pipelines import Buffer, Layout, Pipeline, create_pipeline
from shadegrad.runtime.backends.webgpu.staging import Staging

SMALLEST_UPLOAD = 4096
"""What a write counts as at least, since each gets a staging buffer of its own until its submission ends."""

Step = tuple[Pipeline, Handle, Any, int, tuple[int, int]]
"""A pipeline, its bind group, a pointer to the offsets of its uniform blocks, and its grid."""


@dataclass(eq=False, slots=True)
class Recording:
    """WebGPU submits a command buffer only once, so this keeps all that encoding a new one takes."""

    groups: BindingCache | None
    """None once it is discarded."""
    steps: list[Step] = field(default_factory=list)


class WebGPUBackend(Backend):
    language = "wgsl"

    def __init__(self, native: Native, adapter: Handle, limits: Limits) -> None:
        self._ffi, self._lib = ffi, lib = native.ffi, native.lib
        self._limits = limits
        self._device = device = WgpuDevice(native, adapter, limits.features)
        self._close = close_with(self, device)
        self._layouts: dict[tuple[tuple[bool, ...], ParamLayout], Layout] = {}
        self._staged = 0

        self._params = Buffer(device.new_buffer(PARAMS_BYTES, "Uniform", "CopyDst"))
        self._bindings = BindingCache(self._params)
        self._offset_type = ffi.typeof("uint32_t[]")

        self._stagings = [Staging(device, READ_BYTES) for _ in range(STAGING_BUFFERS)]

        self._timed_pass = ffi.NULL
        self._was_timed = False
        if "timestamps" in limits.features:
            descriptor = ffi.new(
                "WGPUQuerySetDescriptor *", {"type": lib.WGPUQueryType_Timestamp, "count": 2}
            )
            self._queries = device.checked(
                "QuerySet", lib.wgpuDeviceCreateQuerySet(device.handle, descriptor)
            )
            self._ticks = Buffer(device.new_buffer(16, "QueryResolve", "CopySrc"))
            self._ticks_staging = Staging(device, 16)
            self._timestamp_writes = ffi.new("WGPUPassTimestampWrites *", (ffi.NULL, self._queries, 0, 1))
            self._timed_pass = ffi.new(
                "WGPUComputePassDescriptor *", {"timestampWrites": self._timestamp_writes}
            )
        finish_at_exit(self, device, partial(device.wait, math.inf, running=0))

    def allocate(self, nbytes: int) -> Buffer:
        self._device.check()
        check_buffer_size(nbytes, self._limits.buffer_bytes)
        return Buffer(self._device.new_buffer(nbytes, "Storage", "CopySrc", "CopyDst"))

    def free(self, buffer: Buffer) -> None:
        # The garbage collector closes the device before it finalises tensors of the same cycle.
        if not self._close.alive:
            return
        self._bindings.forget(buffer)
        # The last reference frees the memory. Destroying would too, but a submit that met it would abort.
        self._device.release("Buffer", buffer.handle)

    def write(self, buffer: Buffer, offset: int, data: memoryview) -> None:
        device = self._device
        device.check()
        data = data.cast("B")
        for start in range(0, len(data), UPLOAD_BYTES):
            part = data[start : start + UPLOAD_BYTES]
            if self._staged + len(part) > UPLOAD_BYTES:
                device.wait(math.inf, MAX_IN_FLIGHT - 1)
                self._submit_writes()
            self._staged += max(len(part), SMALLEST_UPLOAD)
            with self._ffi.from_buffer(part) as source:
                self._lib.wgpuQueueWriteBuffer(device.queue, buffer.handle, offset + start, source, len(part))
            device.check()

    def _submit_writes(self) -> None:
        self._device.submit()
        self._staged = 0

    def start_read(self, staging: int, regions: Sequence[Region], cleared: Sequence[Region] = ()) -> None:
        self._stagings[staging].start(regions, cleared)
        self._staged = 0

    def finish_read(self, staging: int, into: memoryview, timeout: float) -> bool:
        return self._stagings[staging].finish(into, timeout)

    def compile(
        self,
        code: bytes | str,
        writable: Sequence[bool],
        robust: bool = True,
        params: ParamLayout = ONE_UNIFORM,
    ) -> Pipeline:
        self._device.check()
        pattern = tuple(writable), params
        if pattern not in self._layouts:
            self._layouts[pattern] = Layout(self._device, *pattern)
        unbounded_loops = "unbounded_loops" in self._limits.features
        return create_pipeline(self._device, code, self._layouts[pattern], unbounded_loops)

    def destroy(self, pipeline: Pipeline) -> None:
        self._device.release("ComputePipeline", pipeline.handle)

    def submit(self, dispatches: Sequence[Dispatch], timed: bool = False) -> None:
        device = self._device
        device.check()
        params, offsets = pack_params(dispatches)
        steps = self._steps(dispatches, offsets, self._bindings)
        if params:
            self._lib.wgpuQueueWriteBuffer(device.queue, self._params.handle, 0, params, len(params))
        self._start(steps, timed and bool(self._timed_pass))

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        self._device.check()
        params, offsets = pack_params(dispatches)
        buffer = Buffer(self._device.new_buffer(len(params) + UNIFORM_BYTES, "Uniform", "CopyDst"))
        groups = BindingCache(buffer, bounded=False)
        recording = Recording(groups)
        try:
            recording.steps = self._steps(dispatches, offsets, groups)
            self.write(buffer, 0, memoryview(params))
        except BaseException:
            self.discard(recording)
            raise
        return recording

    def replay(self, recording: Recording) -> None:
        self._device.check()
        if recording.groups is None:
            raise DeviceError(DISCARDED)
        self._start(recording.steps, timed=False)

    def discard(self, recording: Recording) -> None:
        groups, recording.groups = recording.groups, None
        if groups is not None and self._close.alive:
            groups.clear()
            self.free(groups.params)

    def _steps(self, dispatches: Sequence[Dispatch], offsets: list[int], cache: BindingCache) -> list[Step]:
        new, bind_group = self._ffi.new, cache.get
        return [
            (
                pipeline,
                bind_group(pipeline.layout, bindings),
                new(self._offset_type, [offset] * len(pipeline.layout.uniforms)),
                groups,
                yz,
            )
            for (pipeline, bindings, _, groups, _, yz), offset in zip(dispatches, offsets, strict=True)
        ]

    def _start(self, steps: list[Step], timed: bool) -> None:
        if self.compile_only:
            return
        self._device.submit(partial(self._encode, steps, timed))
        self._staged = 0
        self._was_timed |= timed

    def _encode(self, steps: list[Step], timed: bool, encoder: Handle) -> None:
        """wgpu places the barriers itself."""
        lib = self._lib
        compute = lib.wgpuCommandEncoderBeginComputePass(
            encoder, self._timed_pass if timed else self._ffi.NULL
        )
        set_group, launch = (
            lib.wgpuComputePassEncoderSetBindGroup,
            lib.wgpuComputePassEncoderDispatchWorkgroups,
        )
        bound = None
        for pipeline, group, offsets, groups, yz in steps:
            if pipeline is not bound:
                lib.wgpuComputePassEncoderSetPipeline(compute, pipeline.handle)
                bound = pipeline
            set_group(compute, 0, group, len(offsets), offsets)
            launch(compute, groups, *yz)
        lib.wgpuComputePassEncoderEnd(compute)
        lib.wgpuComputePassEncoderRelease(compute)

    def wait(self, timeout: float, running: int = 0) -> bool:
        if running == 0 and self._staged:
            started = time.monotonic()
            if not self._device.wait(timeout, MAX_IN_FLIGHT - 1):
                return False
            self._submit_writes()
            timeout -= time.monotonic() - started
        return self._device.wait(timeout, running)

    def elapsed(self) -> float:
        device, lib = self._device, self._lib
        device.check()
        if not self._was_timed:
            raise DeviceError(NEVER_TIMED)
        # Resolved only now: in the submission of the pass itself, Metal may not have the values yet.
        resolve = lib.wgpuCommandEncoderResolveQuerySet
        device.submit(lambda encoder: resolve(encoder, self._queries, 0, 2, self._ticks.handle, 0))
        ticks = memoryview(bytearray(16)).cast("Q")
        self._ticks_staging.start([(self._ticks, 0, 16)])
        self._ticks_staging.finish(ticks, math.inf)
        return float(max(ticks[1] - ticks[0], 0) * lib.wgpuQueueGetTimestampPeriod(device.queue) * 1e-9)
