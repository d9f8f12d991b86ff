"""The backend contract on Vulkan."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import takewhile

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
from shadegrad.runtime.backends.failures import DISCARDED, NEVER_TIMED
from shadegrad.runtime.backends.lifetime import close_with, finish_at_exit
from shadegrad.runtime.backends.params import PARAMS_BYTES, UNIFORM_BYTES, pack_params
from shadegrad.runtime.backends.statistics import Statistics
from shadegrad.runtime.backends.vulkan import executables
from shadegrad.runtime.backends.vulkan.api import NULL, VK, ffi, struct
from shadegrad.runtime.backends.vulkan.commands import (
    BEFORE_HOST_READ,
    BETWEEN_COPIES,
    COPIES_AFTER_ALL,
    DISPATCHES_AFTER_ALL,
    DISPATCHES_AFTER_COPIES,
    Footprint,
    encode,
)
from shadegrad.runtime.backends.vulkan.device import LogicalDevice
from shadegrad.runtime.backends.vulkan.memory import Allocator, Buffer
from shadegrad.runtime.backends.vulkan.physical import PhysicalDevice
from shadegrad.runtime.backends.vulkan.pipelines import Layout, Pipeline, create_pipeline
from shadegrad.runtime.backends.vulkan.recording import Recording
from shadegrad.runtime.backends.vulkan.ring import SLOTS, Ring

TENSOR_USAGE = (
    VK.BUFFER_USAGE_STORAGE_BUFFER_BIT | VK.BUFFER_USAGE_TRANSFER_SRC_BIT | VK.BUFFER_USAGE_TRANSFER_DST_BIT
)
PARAMS_USAGE = VK.BUFFER_USAGE_UNIFORM_BUFFER_BIT | VK.BUFFER_USAGE_TRANSFER_DST_BIT


class VulkanBackend(Backend):
    language = "spirv"

    def __init__(self, physical: PhysicalDevice, limits: Limits) -> None:
        self._instance = physical.instance
        self._device = device = LogicalDevice(physical, limits)
        self._close = close_with(self, device)
        self._allocator = Allocator(device)
        self._ring = Ring(device, self._allocator)
        self._download = self._allocator.download_buffer(STAGING_BUFFERS * READ_BYTES)
        self._read_serials = [0] * STAGING_BUFFERS
        """For each part of that buffer, the count of submissions up to and including its last read."""
        # A region for each slot, so that no parameters wait for earlier dispatches to read theirs.
        self._params = self._allocator.allocate(SLOTS * PARAMS_BYTES, PARAMS_USAGE)
        self._layouts: dict[tuple[int, ParamLayout], Layout] = {}
        self._bindings = BindingCache(self._params)
        self._queries = NULL
        if "timestamps" in limits.features:
            info = struct("QueryPoolCreateInfo", queryType=VK.QUERY_TYPE_TIMESTAMP, queryCount=2 * SLOTS)
            self._queries = device.create("QueryPool", info)
        self._last_query: int | None = None
        finish_at_exit(self, device, partial(self._ring.block, running=0))

    def run_nothing(self) -> None:
        super().run_nothing()
        self._ring.submits = False

    def allocate(self, nbytes: int) -> Buffer:
        self._device.raise_if_lost()
        return self._allocator.allocate(nbytes, TENSOR_USAGE)

    def allocate_host(self, nbytes: int) -> Buffer:
        self._device.raise_if_lost()
        return self._allocator.allocate(nbytes, TENSOR_USAGE, host=True)

    def free(self, buffer: Buffer) -> None:
        # The garbage collector closes the device before it finalises tensors of the same cycle.
        if not self._close.alive:
            return
        if not self._device.lost:
            # An interrupted read leaves its copy running, unknown to the caller.
            self._ring.block(running=0)
        slot = self._ring.open_slot()
        slot.uploads = [upload for upload in slot.uploads if upload[0] is not buffer]
        self._bindings.forget(buffer)
        self._allocator.free(buffer)

    def write(self, buffer: Buffer, offset: int, data: memoryview) -> None:
        self._device.raise_if_lost()
        self._ring.stage(buffer, offset, data.cast("B"))

    def start_read(self, staging: int, regions: Sequence[Region], cleared: Sequence[Region] = ()) -> None:
        self._device.raise_if_lost()
        ring, vk = self._ring, self._device.vk
        slot = ring.begin()
        slot.copied.update(buffer for buffer, _, _ in (*regions, *cleared))
        vk.CmdPipelineBarrier(slot.commands, *COPIES_AFTER_ALL)
        at = staging * READ_BYTES
        for buffer, offset, size in regions:
            ring.copy(slot, buffer.handle, offset, self._download.handle, at, size)
            at += size
        if cleared:
            vk.CmdPipelineBarrier(slot.commands, *BETWEEN_COPIES)
            for buffer, offset, size in cleared:
                vk.CmdFillBuffer(slot.commands, buffer.handle, offset, size, 0)
        vk.CmdPipelineBarrier(slot.commands, *BEFORE_HOST_READ)
        ring.submit(slot)
        self._read_serials[staging] = ring.submitted()
        self._instance.raise_complaints()

    def finish_read(self, staging: int, into: memoryview, timeout: float) -> bool:
        device, ring, download = self._device, self._ring, self._download
        device.raise_if_lost()
        if not ring.wait(time.monotonic() + timeout, ring.submitted() - self._read_serials[staging]):
            return False
        if download.incoherent_range is not None:
            result = device.vk.InvalidateMappedMemoryRanges(device.handle, 1, download.incoherent_range)
            device.check(result, "read memory")
        into.cast("B")[:] = download.view[staging * READ_BYTES :][: into.nbytes]
        self._instance.raise_complaints()
        return True

    def compile(
        self,
        code: bytes | str,
        writable: Sequence[bool],
        robust: bool = True,
        params: ParamLayout = ONE_UNIFORM,
    ) -> Pipeline:
        self._device.raise_if_lost()
        key = len(writable), params
        if key not in self._layouts:
            self._layouts[key] = Layout(self._device, *key)
        return create_pipeline(self._device, code, self._layouts[key], writable, robust)

    def destroy(self, pipeline: Pipeline) -> None:
        self._device.destroy("Pipeline", pipeline.handle)

    def statistics(self, pipeline: Pipeline) -> Statistics | None:
        self._device.raise_if_lost()
        return executables.statistics(self._device, pipeline)

    def listings(self, pipeline: Pipeline) -> dict[str, str]:
        self._device.raise_if_lost()
        return executables.listings(self._device, pipeline)

    def submit(self, dispatches: Sequence[Dispatch], timed: bool = False) -> None:
        self._device.raise_if_lost()
        ring, vk = self._ring, self._device.vk
        slot = ring.begin()
        commands, staged, region = slot.commands, slot.staging_start + UPLOAD_BYTES, slot.index * PARAMS_BYTES
        params, offsets = pack_params(dispatches, region)
        if params:
            ring.staging.view[staged : staged + len(params)] = params
            ring.copy(slot, ring.staging.handle, staged, self._params.handle, region, len(params))
        slot.footprint = Footprint.of(dispatches)
        waits = timed or self._follows_running_work(dispatches)
        vk.CmdPipelineBarrier(commands, *(DISPATCHES_AFTER_ALL if waits else DISPATCHES_AFTER_COPIES))

        query = 2 * slot.index if timed and self._queries else None
        if query is not None:
            vk.CmdResetQueryPool(commands, self._queries, query, 2)
            # At the top of the pipe, the clock would start while earlier work is still running.
            vk.CmdWriteTimestamp(commands, VK.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._queries, query)
        encode(self._device, commands, dispatches, offsets, self._bindings)
        if query is not None:
            vk.CmdWriteTimestamp(commands, VK.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._queries, query + 1)
        ring.submit(slot)
        if query is not None:
            self._last_query = query
        self._instance.raise_complaints()

    def _follows_running_work(self, dispatches: Sequence[Dispatch]) -> bool:
        """Only those before the batch's first barrier count, since that waits for all earlier dispatches."""
        if not (running := self._ring.running()):
            return False
        first = Footprint.of(list(takewhile(lambda dispatch: not dispatch.barrier, dispatches)))
        return any(first.conflicts_with(slot.footprint) for slot in running)

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        self._device.raise_if_lost()
        params, offsets = pack_params(dispatches)
        buffer = self._allocator.allocate(len(params) + UNIFORM_BYTES, PARAMS_USAGE)
        recording = Recording(self._device, buffer)
        try:
            recording.encode(dispatches, offsets)
            self._ring.stage(buffer, 0, memoryview(params))
            self._instance.raise_complaints()
        except BaseException:
            self.discard(recording)
            raise
        return recording

    def replay(self, recording: Recording) -> None:
        self._device.raise_if_lost()
        if recording.params is None:
            raise DeviceError(DISCARDED)
        self._ring.replay(recording.commands, recording.footprint)
        self._instance.raise_complaints()

    def discard(self, recording: Recording) -> None:
        params, recording.params = recording.params, None
        if params and self._close.alive:
            self.free(params)
            recording.release()

    def wait(self, timeout: float, running: int = 0) -> bool:
        self._device.raise_if_lost()
        ring, deadline = self._ring, time.monotonic() + timeout
        if running == 0 and ring.open_slot().uploads:
            if not ring.wait(deadline, MAX_IN_FLIGHT - 1):
                return False
            ring.submit(ring.begin())
        done = ring.wait(deadline, running)
        self._instance.raise_complaints()
        return done

    def elapsed(self) -> float:
        device = self._device
        device.raise_if_lost()
        if self._last_query is None:
            raise DeviceError(NEVER_TIMED)
        ticks = ffi.new("uint64_t[2]")
        flags = VK.QUERY_RESULT_64_BIT | VK.QUERY_RESULT_WAIT_BIT
        result = device.vk.GetQueryPoolResults(
            device.handle, self._queries, self._last_query, 2, ffi.sizeof(ticks), ticks, 8, flags
        )
        device.check(result, "read timestamps")
        # The counter may have as few as 36 bits, and wraps.
        count = (ticks[1] - ticks[0]) % (1 << device.physical.timestamp_bits)
        return float(count * device.physical.properties.limits.timestampPeriod * 1e-9)
