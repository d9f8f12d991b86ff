"""The ring of submissions: command buffers, fences and the uploads that ride along."""

import time
from itertools import starmap

from shadegrad.runtime.backends.base import MAX_IN_FLIGHT, UPLOAD_BYTES
from shadegrad.runtime.backends.params import PARAMS_BYTES
from shadegrad.runtime.backends.vulkan.api import VK, Handle, ffi, struct
from shadegrad.runtime.backends.vulkan.commands import (
    BETWEEN_COPIES,
    COPIES_AFTER_ALL,
    Footprint,
    new_commands,
    new_pool,
)
from shadegrad.runtime.backends.vulkan.device import LogicalDevice
from shadegrad.runtime.backends.vulkan.memory import Allocator, Buffer

SLOTS = MAX_IN_FLIGHT + 1
"""One more than can run, so that a write always has a slot to fill without waiting."""
UPLOAD_COPIES = 4096
SLOT_BYTES = UPLOAD_BYTES + PARAMS_BYTES
WAIT_SLICE = 0.05
"""Seconds; Python handles Ctrl-C only between calls into the driver."""

Upload = tuple[Buffer, int, int, int]
"""Target, offset in the staging buffer, offset in the target, size."""
_NO_DISPATCHES = Footprint()


class Slot:
    """All that one submission holds until its fence signals."""

    def __init__(self, device: LogicalDevice, index: int) -> None:
        self.index = index
        self.pool = new_pool(device, VK.COMMAND_POOL_CREATE_TRANSIENT_BIT)
        self.commands = new_commands(device, self.pool)
        self.fence = ffi.new("VkFence *", device.create("Fence", struct("FenceCreateInfo")))
        self.staging_start = index * SLOT_BYTES
        self.staged = 0
        self.uploads: list[Upload] = []
        self.copied: set[Buffer] = set()
        """The buffers that its uploads write, and that its read-back copies or clears."""
        self.footprint = _NO_DISPATCHES
        self.outcome: list[int] = []
        """The result of `vkQueueSubmit`, once that has been called."""


class Ring:
    """Each step here can be cut short by `KeyboardInterrupt` and done again."""

    def __init__(self, device: LogicalDevice, allocator: Allocator) -> None:
        self._device = device
        queue = ffi.new("VkQueue *")
        device.vk.GetDeviceQueue(device.handle, device.physical.queue_family, 0, queue)
        self._queue = queue[0]
        self.staging = allocator.upload_buffer(SLOTS * SLOT_BYTES)
        self._slots = [Slot(device, index) for index in range(SLOTS)]
        self.submits = True
        """False if commands are only recorded, and then dropped."""
        self._submitted = 0
        self._finished = 0
        self._batch = ffi.new("VkCommandBuffer[2]")
        self._submit_info = struct("SubmitInfo", pCommandBuffers=self._batch)
        self._region = ffi.new("VkBufferCopy *")
        self._begin_info = struct("CommandBufferBeginInfo", flags=VK.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)

    def open_slot(self) -> Slot:
        """The slot of the next submission."""
        slot = self._slots[self._submitted % SLOTS]
        if slot.outcome == [0]:
            self._submitted += 1
            slot = self._slots[self._submitted % SLOTS]
        return slot

    def submitted(self) -> int:
        """The count of submissions so far."""
        self.open_slot()
        return self._submitted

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

    def running(self) -> list[Slot]:
        """The submissions that have not been seen to finish. Each of the others has made its writes
        available through its fence, and the next submission makes them visible."""
        self.open_slot()
        return [self._slots[serial % SLOTS] for serial in range(self._finished, self._submitted)]

    def begin(self) -> Slot:
        """Start recording, with the queued uploads. Whatever follows them needs a barrier."""
        self.block(MAX_IN_FLIGHT - 1)
        device, vk, slot = self._device, self._device.vk, self.open_slot()
        result = vk.ResetCommandPool(device.handle, slot.pool, 0)
        if result := result or vk.BeginCommandBuffer(slot.commands, self._begin_info):
            device.check(result, "record commands")
        slot.copied, slot.footprint = {upload[0] for upload in slot.uploads}, _NO_DISPATCHES
        if slot.uploads:
            self._encode_uploads(slot)
        return slot

    def _encode_uploads(self, slot: Slot) -> None:
        """Those into buffers that no running dispatch uses come first, and overlap the dispatches."""
        barrier = self._device.vk.CmdPipelineBarrier
        # Work that has ended unnoticed would cost a barrier, which waits for other work too.
        self.wait(deadline=0.0, running=0)
        running = self.running()
        busy = set().union(*[slot.copied & each.footprint.used for each in running])
        if any(not slot.copied.isdisjoint(each.copied) for each in running):
            barrier(slot.commands, *BETWEEN_COPIES)
        self._copy_in_order(slot, [upload for upload in slot.uploads if upload[0] not in busy])
        if busy:
            barrier(slot.commands, *COPIES_AFTER_ALL)
            self._copy_in_order(slot, [upload for upload in slot.uploads if upload[0] in busy])

    def _copy_in_order(self, slot: Slot, uploads: list[Upload]) -> None:
        written: dict[Buffer, tuple[int, int]] = {}
        for buffer, source, start, nbytes in uploads:
            end = start + nbytes
            if buffer in written:
                low, high = written[buffer]
                if start < high and low < end:
                    # Copies may run in any order, and the later write has to win.
                    self._device.vk.CmdPipelineBarrier(slot.commands, *BETWEEN_COPIES)
                    written.clear()
            low, high = written.get(buffer, (start, end))
            written[buffer] = min(low, start), max(high, end)
            self.copy(slot, self.staging.handle, source, buffer.handle, start, nbytes)

    def copy(self, slot: Slot, source: Handle, start: int, target: Handle, offset: int, nbytes: int) -> None:
        self._region[0] = (start, offset, nbytes)
        self._device.vk.CmdCopyBuffer(slot.commands, source, target, 1, self._region)

    def submit(self, slot: Slot, *recorded: Handle) -> None:
        """End the slot's commands and start them, followed by a recording if one is given."""
        if result := self._device.vk.EndCommandBuffer(slot.commands):
            self._device.check(result, "record commands")
        self._start(slot, slot.commands, *recorded)

    def replay(self, recorded: Handle, footprint: Footprint) -> None:
        self.block(MAX_IN_FLIGHT - 1)
        slot = self.open_slot()
        if slot.uploads:
            self.begin().footprint = footprint
            self.submit(slot, recorded)
        else:
            slot.copied, slot.footprint = set(), footprint
            self._start(slot, recorded)

    def _start(self, slot: Slot, *commands: Handle) -> None:
        device, vk = self._device, self._device.vk
        if not self.submits:
            slot.staged = 0
            slot.uploads.clear()
            return
        if result := vk.ResetFences(device.handle, 1, slot.fence):
            device.check(result, "submit work")
        self._batch[0 : len(commands)] = commands
        self._submit_info.commandBufferCount = len(commands)
        slot.outcome.clear()
        # No bytecode runs between this call and the storing of its result, so no signal handler can.
        slot.outcome.extend(starmap(vk.QueueSubmit, [(self._queue, 1, self._submit_info, slot.fence[0])]))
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
