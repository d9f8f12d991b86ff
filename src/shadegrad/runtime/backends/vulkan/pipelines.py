"""Pipelines, their layouts and the cache of descriptor sets."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from shadegrad.core.errors import DeviceError, DeviceLostError, OutOfMemoryError, ShaderError
from shadegrad.runtime.backends.base import MAX_PARAMS_BYTES
from shadegrad.runtime.backends.vulkan.api import NULL, VK, Handle, ffi, struct
from shadegrad.runtime.backends.vulkan.device import Device
from shadegrad.runtime.backends.vulkan.memory import Buffer

# Far more than can be in flight, so the least recently used set is never one that the device is reading.
CACHED_SETS = 16384
SETS_PER_POOL = 128
SPIRV_MAGIC = (0x07230203).to_bytes(4, "little")
_MATRICES = b"SPV_KHR_cooperative_matrix"

Bindings = tuple[tuple[Buffer, int, int], ...]


class Layout:
    """What all pipelines with one number of storage bindings share."""

    def __init__(self, device: Device, storage_count: int, params: Buffer) -> None:
        self._device, self._params = device, params
        storage, uniform = VK.DESCRIPTOR_TYPE_STORAGE_BUFFER, VK.DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC
        self._types = [storage] * storage_count + [uniform]
        count = len(self._types)
        bindings = [(index, kind, 1, VK.SHADER_STAGE_COMPUTE_BIT) for index, kind in enumerate(self._types)]
        self._set_layout = device.create(
            "DescriptorSetLayout",
            struct(
                "DescriptorSetLayoutCreateInfo",
                bindingCount=count,
                pBindings=ffi.new("VkDescriptorSetLayoutBinding[]", bindings),
            ),
        )
        self.handle = device.create(
            "PipelineLayout",
            struct(
                "PipelineLayoutCreateInfo",
                setLayoutCount=1,
                pSetLayouts=ffi.new("VkDescriptorSetLayout *", self._set_layout),
            ),
        )
        self.spare_sets: list[Handle] = []
        """Sets are rewritten, never freed, so that pools cannot fragment."""
        self._ranges = ffi.new("VkDescriptorBufferInfo[]", count)
        self._writes = ffi.new("VkWriteDescriptorSet[]", count)
        self._each_write = list(self._writes)
        for index, write in enumerate(self._each_write):
            write.sType = VK.STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
            write.dstBinding = index
            write.descriptorCount = 1
            write.descriptorType = self._types[index]
            write.pBufferInfo = self._ranges + index

    def describe(self, bindings: Bindings, params: Buffer | None = None) -> Handle:
        """A pointer to a descriptor set with these bindings, and the ring's parameters unless given."""
        if not self.spare_sets:
            self._add_pool()
        pointer = self.spare_sets.pop()
        for index, (buffer, offset, nbytes) in enumerate(bindings):
            self._ranges[index] = (buffer.handle, offset, nbytes)
        self._ranges[len(bindings)] = ((params or self._params).handle, 0, MAX_PARAMS_BYTES)
        handle = pointer[0]
        for write in self._each_write:
            write.dstSet = handle
        self._device.vk.UpdateDescriptorSets(self._device.handle, len(self._types), self._writes, 0, NULL)
        return pointer

    def _add_pool(self) -> None:
        device = self._device
        sizes = [(kind, self._types.count(kind) * SETS_PER_POOL) for kind in set(self._types)]
        pool = device.create(
            "DescriptorPool",
            struct(
                "DescriptorPoolCreateInfo",
                maxSets=SETS_PER_POOL,
                poolSizeCount=len(sizes),
                pPoolSizes=ffi.new("VkDescriptorPoolSize[]", sizes),
            ),
        )
        info = struct(
            "DescriptorSetAllocateInfo",
            descriptorPool=pool,
            descriptorSetCount=SETS_PER_POOL,
            pSetLayouts=ffi.new("VkDescriptorSetLayout[]", [self._set_layout] * SETS_PER_POOL),
        )
        sets = ffi.new("VkDescriptorSet[]", SETS_PER_POOL)
        try:
            device.check(device.vk.AllocateDescriptorSets(device.handle, info, sets), "allocate descriptors")
        except DeviceError:
            device.destroy("DescriptorPool", pool)
            raise
        self.spare_sets += [ffi.new("VkDescriptorSet *", handle) for handle in sets]


@dataclass(eq=False, slots=True)
class Pipeline:
    handle: Handle
    layout: Layout
    outputs: tuple[int, ...]
    """The bindings that it may write."""


def create_pipeline(device: Device, spirv: bytes | str, layout: Layout, writable: Sequence[bool]) -> Pipeline:
    # Drivers trust their input, and crash on a truncated or foreign file.
    if not isinstance(spirv, bytes) or len(spirv) < 20 or len(spirv) % 4 or spirv[:4] != SPIRV_MAGIC:
        raise ShaderError("The code given to the Vulkan backend is not a SPIR-V module")
    words = ffi.new("uint32_t[]", len(spirv) // 4)
    ffi.memmove(words, spirv, len(spirv))
    pin, entry_point = NULL, ffi.new("char[]", b"main")
    if size := device.pinned_subgroup_size:
        pin = struct("PipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=size)
    handle = ffi.new("VkPipeline *")
    try:
        module = device.create(
            "ShaderModule", struct("ShaderModuleCreateInfo", codeSize=len(spirv), pCode=words)
        )
        stage = struct(
            "PipelineShaderStageCreateInfo",
            pNext=pin,
            # Matrices need it, and it holds subgroups to the size that the device reports.
            flags=VK.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT * (_MATRICES in spirv),
            stage=VK.SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=entry_point,
        )
        info = struct("ComputePipelineCreateInfo", stage=stage[0], layout=layout.handle)
        result = device.vk.CreateComputePipelines(device.handle, NULL, 1, info, NULL, handle)
        device.destroy("ShaderModule", module)
        device.check(result, "compile a shader")
    except (OutOfMemoryError, DeviceLostError):
        raise
    except DeviceError as error:
        raise ShaderError(str(error)) from None
    outputs = tuple(index for index, written in enumerate(writable) if written)
    return Pipeline(device.own("Pipeline", handle[0]), layout, outputs)


class DescriptorCache:
    """Descriptor sets by their bindings, whose number already decides the layout."""

    def __init__(self) -> None:
        self._sets: OrderedDict[Bindings, tuple[Handle, Layout]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._sets)

    def get(self, layout: Layout, bindings: Bindings) -> Handle:
        entry = self._sets.get(bindings)
        if entry is not None:
            self._sets.move_to_end(bindings)
            return entry[0]
        if len(self._sets) >= CACHED_SETS:
            self._drop(next(iter(self._sets)))
        pointer = layout.describe(bindings)
        for buffer, _, _ in bindings:
            buffer.descriptor_keys.add(bindings)
        self._sets[bindings] = pointer, layout
        return pointer

    def forget(self, buffer: Buffer) -> None:
        for bindings in list(buffer.descriptor_keys):
            self._drop(bindings)

    def _drop(self, bindings: Bindings) -> None:
        for buffer, _, _ in bindings:
            buffer.descriptor_keys.discard(bindings)
        pointer, layout = self._sets.pop(bindings)
        layout.spare_sets.append(pointer)
