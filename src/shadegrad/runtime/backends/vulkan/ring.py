"""The ring of submissions: command buffers, fences and the uploads that ride along."""

import time
from itertools import starmap

from shadegrad.runtime.backends.base import MAX_BATCH, MAX_IN_FLIGHT, MAX_PARAMS_BYTES
from shadegrad.runtime.backends.vulkan.api import NULL, VK, Handle, ffi, struct
from shadegrad.runtime.backends.vulkan.device import Device
from shadegrad.runtime.backends.vulkan.memory import Allocator, Buffer

SLOTS = MAX_IN_FLIGHT + 1
"""One more than can run, so that a write always has a slot to fill without waiting."""
UPLOAD_BYTES = 4 << 20
"""What one submission can upload, besides its parameters."""
UPLOAD_COPIES = 4096
PARAMS_BYTES = MAX_BATCH * MAX_PARAMS_BYTES
SLOT_BYTES = UPLOAD_BYTES + PARAMS_BYTES
WAIT_SLICE = 0.05
"""Seconds; Python handles Ctrl-C only between calls into the driver."""

COMPUTE = VK.PIPELINE_STAGE_COMPUTE_SHADER_BIT
TRANSFER = VK.PIPELINE_STAGE_TRANSFER_BIT
_SHADER_ACCESS = VK.ACCESS_SHADER_READ_BIT | VK.ACCESS_SHADER_WRITE_BIT
_TRANSFER_ACCESS = VK.ACCESS_TRANSFER_READ_BIT | VK.ACCESS_TRANSFER_WRITE_BIT
_WRITES = VK.ACCESS_SHADER_WRITE_BIT | VK.ACCESS_TRANSFER_WRITE_BIT


def _barrier(stages_before: int, writes: int, stages_after: int, accesses: int) -> tuple[object, ...]:
    """The arguments of `vkCmdPipelineBarrier` after the command buffer."""
    memory = struct("MemoryBarrier", srcAccessMask=writes, dstAccessMask=accesses)
    return stages_before, stages_after, 0, 1, memory, 0, NULL, 0, NULL


BEFORE_COPIES = _barrier(COMPUTE | TRANSFER, _WRITES, TRANSFER, _TRANSFER_ACCESS)
BEFORE_DISPATCHES = _barrier(
    COMPUTE | TRANSFER, _WRITES, COMPUTE, _SHADER_ACCESS | VK.ACCESS_UNIFORM_READ_BIT
)
BETWEEN_DISPATCHES = _barrier(COMPUTE, VK.ACCESS_SHADER_WRITE_BIT, COMPUTE, _SHADER_ACCESS)
BEFORE_HOST_READ = _barrier(
    TRANSFER, VK.ACCESS_TRANSFER_WRITE_BIT, VK.PIPELINE_STAGE_HOST_BIT, VK.ACCESS_HOST_READ_BIT
)


class Slot:
    """All that one submission holds until its fence signals."""

    def __init__(self, device: Device, index: int) -> None:
        self.index = index
        self.pool = device.create(
            "CommandPool",
            struct(
                "CommandPoolCreateInfo",
                flags=VK.COMMAND_POOL_CREATE_TRANSIENT_BIT,
                queueFamilyIndex=device.physical.queue_family,
            ),
        )
        commands = ffi.new("VkCommandBuffer *")
        info = struct("CommandBufferAllocateInfo", commandPool=self.pool, commandBufferCount=1)
        device.check(device.vk.AllocateCommandBuffers(device.handle, info, commands), "allocate commands")
        self.commands = commands[0]
        self.submit_info = struct("SubmitInfo", commandBufferCount=1, pCommandBuffers=commands)
        self.fence = ffi.new("VkFence *", device.create("Fence", struct("FenceCreateInfo")))
        self.staging_start = index * SLOT_BYTES
        self.staged = 0
        self.uploads: list[tuple[Buffer, int, int, int]] = []
        """Target, offset in the staging buffer, offset in the target, size."""
        self.outcome: list[int] = []
        """The result of `vkQueueSubmit`, once that has been called."""


class Ring:
    """Each step here can be cut short by `KeyboardInterrupt` and done again."""

    def __init__(self, device: Device, allocator: Allocator) -> None:
        self._device = device
        queue = ffi.new("VkQueue *")
        device.vk.GetDeviceQueue(device.handle, device.physical.queue_family, 0, queue)
        self._queue = queue[0]
        self.staging = allocator.upload_buffer(SLOTS * SLOT_BYTES)
        self._slots = [Slot(device, index) for index in range(SLOTS)]
        self._submitted = 0
        self._finished = 0
        self._region = ffi.new("VkBufferCopy *")
        self._begin_info = struct("CommandBufferBeginInfo", flags=VK.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)

    def open_slot(self) -> Slot:
        """The slot of the next submission."""
        slot = self._slots[self._submitted % SLOTS]
        if slot.outcome == [0]:
            self._submitted += 1
            slot = self._slots[self._submitted % SLOTS]
        return slot

    def stage(self, buffer: Buffer, offset: int, data: memoryview) -> None:
        """Queue an upload for the next submission. Only a full slot submits or waits."""
        done = 0
        while done < len(data):
            slot = self.open_slot()
            if slot.staged == UPLOAD_BYTES or len(slot.uploads) == UPLOAD_COPIES:
                self.submit(self.begin())
                continue
            nbytes = min(len(data) - done, UPLOAD_BYTES - slot.staged)
            source = slot.staging_start + slot.staged
            self.staging.view[source : source + nbytes] = data[done : done + nbytes]
            slot.staged += nbytes
            slot.uploads.append((buffer, source, offset + done, nbytes))
            done += nbytes

    def begin(self) -> Slot:
        """Start recording, with the queued uploads. More copies may follow; dispatches need a barrier."""
        self.block(MAX_IN_FLIGHT - 1)
        device, vk, slot = self._device, self._device.vk, self.open_slot()
        result = vk.ResetCommandPool(device.handle, slot.pool, 0)
        if result := result or vk.BeginCommandBuffer(slot.commands, self._begin_info):
            device.check(result, "record commands")
        vk.CmdPipelineBarrier(slot.commands, *BEFORE_COPIES)
        written: dict[Buffer, tuple[int, int]] = {}
        for buffer, source, start, nbytes in slot.uploads:
            end = start + nbytes
            if buffer in written:
                low, high = written[buffer]
                if start < high and low < end:
                    # Copies may run in any order, and the later write has to win.
                    vk.CmdPipelineBarrier(slot.commands, *BEFORE_COPIES)
                    written.clear()
            low, high = written.get(buffer, (start, end))
            written[buffer] = min(low, start), max(high, end)
            self.copy(slot, self.staging.handle, source, buffer.handle, start, nbytes)
        return slot

    def copy(self, slot: Slot, source: Handle, start: int, target: Handle, offset: int, nbytes: int) -> None:
        self._region[0] = (start, offset, nbytes)
        self._device.vk.CmdCopyBuffer(slot.commands, source, target, 1, self._region)

    def submit(self, slot: Slot) -> None:
        device, vk = self._device, self._device.vk
        if result := vk.EndCommandBuffer(slot.commands) or vk.ResetFences(device.handle, 1, slot.fence):
            device.check(result, "record commands")
        slot.outcome.clear()
        # No bytecode runs between this call and the storing of its result, so no signal handler can.
        slot.outcome.extend(starmap(vk.QueueSubmit, [(self._queue, 1, slot.submit_info, slot.fence[0])]))
        if result := slot.outcome[0]:
            device.check(result, "submit work")

    def wait(self, deadline: float, running: int) -> bool:
        """Whether at most `running` submissions were left by `deadline`, on the monotonic clock."""
        device = self._device
        self.open_slot()
        while self._submitted - self._finished > running:
            slot = self._slots[self._finished % SLOTS]
            seconds = min(max(deadline - time.monotonic(), 0.0), WAIT_SLICE)
            if result := device.vk.WaitForFences(device.handle, 1, slot.fence, True, int(seconds * 1e9)):
                device.check(result, "finish its work")
                if seconds < WAIT_SLICE:
                    return False
                continue
            slot.staged = 0
            slot.uploads.clear()
            slot.outcome.clear()
            self._finished += 1
        return True

    def block(self, running: int) -> None:
        self.wait(float("inf"), running)
