"""Buffers and the memory behind them."""

from bisect import bisect
from dataclasses import dataclass

from shadegrad.core.errors import OutOfMemoryError
from shadegrad.core.integers import round_up
from shadegrad.runtime.backends.base import Heap
from shadegrad.runtime.backends.failures import check_buffer_size
from shadegrad.runtime.backends.vulkan.api import NULL, VK, WHOLE_SIZE, Handle, Struct, ffi, struct
from shadegrad.runtime.backends.vulkan.device import LogicalDevice
from shadegrad.runtime.backends.vulkan.physical import PhysicalDevice

# Some drivers allow only 4096 allocations, so buffers up to a quarter of a block share one.
BLOCK_BYTES = 64 << 20

DEVICE_LOCAL = VK.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
HOST_VISIBLE = VK.MEMORY_PROPERTY_HOST_VISIBLE_BIT
HOST_COHERENT = VK.MEMORY_PROPERTY_HOST_COHERENT_BIT
HOST_CACHED = VK.MEMORY_PROPERTY_HOST_CACHED_BIT
# Every other property marks memory for a special use, or needs a feature.
ORDINARY = DEVICE_LOCAL | HOST_VISIBLE | HOST_COHERENT | HOST_CACHED


def heaps(physical: PhysicalDevice) -> list[Heap]:
    memory, budget = physical.memory, physical.memory_budget()
    types = memory.memoryTypes[0 : memory.memoryTypeCount]
    return [
        Heap(
            memory.memoryHeaps[index].size,
            max(0, budget.heapBudget[index] - budget.heapUsage[index]) if budget else None,
            bool(memory.memoryHeaps[index].flags & VK.MEMORY_HEAP_DEVICE_LOCAL_BIT),
        )
        for index in sorted({item.heapIndex for item in types if not item.propertyFlags & ~ORDINARY})
    ]


class Block:
    """One allocation, handed out first-fit."""

    def __init__(self, memory: Handle, memory_type: int, nbytes: int) -> None:
        self.memory = memory
        self.memory_type = memory_type
        self.nbytes = nbytes
        self.host = False
        """It holds buffers that were asked for in the system's memory."""
        self._holes = [(0, nbytes)]

    @property
    def empty(self) -> bool:
        return self._holes == [(0, self.nbytes)]

    def take(self, nbytes: int, alignment: int) -> int | None:
        for index, (start, end) in enumerate(self._holes):
            offset = round_up(start, alignment)
            if offset + nbytes <= end:
                left_over = [(start, offset), (offset + nbytes, end)]
                self._holes[index : index + 1] = [hole for hole in left_over if hole[0] < hole[1]]
                return offset
        return None

    def give_back(self, start: int, nbytes: int) -> None:
        holes, end = self._holes, start + nbytes
        first = last = bisect(holes, (start, end))
        if first and holes[first - 1][1] == start:
            first -= 1
            start = holes[first][0]
        if last < len(holes) and holes[last][0] == end:
            end = holes[last][1]
            last += 1
        holes[first:last] = [(start, end)]


@dataclass(eq=False, slots=True)
class Buffer:
    handle: Handle
    block: Block
    offset: int
    footprint: int


@dataclass(eq=False, slots=True)
class HostBuffer:
    """A buffer that stays mapped."""

    handle: Handle
    view: memoryview
    incoherent_range: Struct | None
    """What to invalidate before the host reads, where the memory needs that."""


class Allocator:
    def __init__(self, device: LogicalDevice) -> None:
        self._device = device
        physical = device.physical
        self._largest_buffer = physical.largest_buffer()
        types = physical.memory.memoryTypes[0 : physical.memory.memoryTypeCount]
        self._flags = {
            index: item.propertyFlags
            for index, item in enumerate(types)
            if not item.propertyFlags & ~ORDINARY
        }
        self._heaps = [item.heapIndex for item in types]
        self._shared_blocks: list[Block] = []
        self.allocations = 0

    def allocate(self, nbytes: int, usage: int, host: bool = False) -> Buffer:
        """A buffer in the device's own memory, or with `host` in the system's."""
        handle, needs = self._unbound_buffer(nbytes, usage)
        try:
            block, offset = self._place(needs, host)
        except BaseException:
            self._device.destroy("Buffer", handle)
            raise
        buffer = Buffer(handle, block, offset, needs.size)
        try:
            self._bind(handle, block, offset)
        except BaseException:
            self.free(buffer)
            raise
        return buffer

    def free(self, buffer: Buffer) -> None:
        self._device.destroy("Buffer", buffer.handle)
        block = buffer.block
        block.give_back(buffer.offset, buffer.footprint)
        if block.empty:
            if block in self._shared_blocks:
                self._shared_blocks.remove(block)
            self._device.destroy("DeviceMemory", block.memory)
            self.allocations -= 1

    def upload_buffer(self, nbytes: int) -> HostBuffer:
        return self._host_buffer(nbytes, VK.BUFFER_USAGE_TRANSFER_SRC_BIT, HOST_VISIBLE | HOST_COHERENT, 0)

    def download_buffer(self, nbytes: int) -> HostBuffer:
        # The CPU reads uncached memory tens of times slower. On phones, cached is often not coherent.
        return self._host_buffer(nbytes, VK.BUFFER_USAGE_TRANSFER_DST_BIT, HOST_VISIBLE, HOST_CACHED)

    def _host_buffer(self, nbytes: int, usage: int, required: int, preferred: int) -> HostBuffer:
        device = self._device
        handle, needs = self._unbound_buffer(nbytes, usage)
        flags = self._flags
        # Mappable memory on a discrete GPU is scarce, and far from the CPU.
        ranked = sorted(
            self._types(needs, required),
            key=lambda index: (preferred & ~flags[index], flags[index] & DEVICE_LOCAL),
        )
        block = self._new_block(ranked, [needs.size])
        self._bind(handle, block, 0)
        address = ffi.new("void **")
        device.check(
            device.vk.MapMemory(device.handle, block.memory, 0, WHOLE_SIZE, 0, address), "map memory"
        )
        whole = struct("MappedMemoryRange", memory=block.memory, size=WHOLE_SIZE)
        coherent = flags[block.memory_type] & HOST_COHERENT
        return HostBuffer(handle, memoryview(ffi.buffer(address[0], nbytes)), None if coherent else whole)

    def _unbound_buffer(self, nbytes: int, usage: int) -> tuple[Handle, Struct]:
        check_buffer_size(nbytes, self._largest_buffer)
        device = self._device
        handle = device.create("Buffer", struct("BufferCreateInfo", size=nbytes, usage=usage))
        needs = ffi.new("VkMemoryRequirements *")
        device.vk.GetBufferMemoryRequirements(device.handle, handle, needs)
        return handle, needs

    def _bind(self, handle: Handle, block: Block, offset: int) -> None:
        device = self._device
        device.check(device.vk.BindBufferMemory(device.handle, handle, block.memory, offset), "bind memory")

    def _types(self, needs: Struct, required: int) -> list[int]:
        return [
            index
            for index, flags in self._flags.items()
            if needs.memoryTypeBits >> index & 1 and flags & required == required
        ]

    def _place(self, needs: Struct, host: bool) -> tuple[Block, int]:
        small = needs.size <= BLOCK_BYTES // 4
        if small:
            for block in self._shared_blocks:
                if block.host == host and needs.memoryTypeBits >> block.memory_type & 1:
                    offset = block.take(needs.size, needs.alignment)
                    if offset is not None:
                        return block, offset
        ranked = self._host_types(needs) if host else self._device_types(needs)
        block = self._new_block(ranked, [BLOCK_BYTES, needs.size] if small else [needs.size])
        block.host = host
        block.take(needs.size, needs.alignment)
        if block.nbytes > needs.size:
            self._shared_blocks.append(block)
        return block, 0

    def _device_types(self, needs: Struct) -> list[int]:
        # An integrated GPU's own heap may be a small carve-out of the same RAM as its other heaps,
        # whereas a discrete GPU would crawl across the bus.
        required = DEVICE_LOCAL if self._device.physical.kind == "discrete" else 0
        return sorted(self._types(needs, required), key=lambda index: not self._flags[index] & DEVICE_LOCAL)

    def _host_types(self, needs: Struct) -> list[int]:
        # A discrete GPU's mappable device-local types are its own memory, which the caller wants to spare.
        excluded = DEVICE_LOCAL if self._device.physical.kind == "discrete" else 0
        types = [index for index in self._types(needs, HOST_VISIBLE) if not self._flags[index] & excluded]
        # Only the GPU touches these buffers, and uncached memory saves it snooping the CPU's caches.
        return sorted(types, key=lambda index: self._flags[index] & HOST_CACHED)

    def _new_block(self, memory_types: list[int], sizes: list[int]) -> Block:
        """The first of the sizes that fits, in the first of the types whose heap has room."""
        device, physical = self._device, self._device.physical
        if self.allocations >= physical.properties.limits.maxMemoryAllocationCount:
            raise OutOfMemoryError(f"The driver allows no more than {self.allocations} allocations")
        best_of_heap: dict[int, int] = {}
        for memory_type in memory_types:
            best_of_heap.setdefault(self._heaps[memory_type], memory_type)
        memory = ffi.new("VkDeviceMemory *")
        for heap, memory_type in best_of_heap.items():
            for nbytes in sizes:
                if nbytes > physical.memory.memoryHeaps[heap].size:
                    continue
                info = struct("MemoryAllocateInfo", allocationSize=nbytes, memoryTypeIndex=memory_type)
                try:
                    device.check(device.vk.AllocateMemory(device.handle, info, NULL, memory), "allocate")
                except OutOfMemoryError:
                    continue
                self.allocations += 1
                return Block(device.own("DeviceMemory", memory[0]), memory_type, nbytes)
        raise OutOfMemoryError(f"The device has no room for {sizes[-1]:,} more bytes")
