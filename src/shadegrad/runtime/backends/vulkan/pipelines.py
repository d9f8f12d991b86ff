"""Pipelines, their layouts and their descriptor sets."""

from collections.abc import Sequence
from dataclasses import dataclass

from shadegrad.core.errors import DeviceError
from shadegrad.core.module import ParamLayout
from shadegrad.runtime.backends.base import Bindings
from shadegrad.runtime.backends.failures import blaming_the_shader
from shadegrad.runtime.backends.params import UNIFORM_BYTES
from shadegrad.runtime.backends.vulkan import spirv
from shadegrad.runtime.backends.vulkan.api import NULL, VK, Handle, ffi, struct
from shadegrad.runtime.backends.vulkan.device import LogicalDevice
from shadegrad.runtime.backends.vulkan.memory import Buffer

SETS_PER_POOL = 128


class Layout:
    """What all pipelines with one number of storage bindings and one layout of parameters share."""

    def __init__(self, device: LogicalDevice, storage_count: int, params: ParamLayout) -> None:
        self._device = device
        self.uniforms, self.push = params
        storage, uniform = VK.DESCRIPTOR_TYPE_STORAGE_BUFFER, VK.DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC
        self._types = [storage] * storage_count + [uniform] * len(self.uniforms)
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
                pushConstantRangeCount=bool(self.push),
                pPushConstantRanges=ffi.new(
                    "VkPushConstantRange *", (VK.SHADER_STAGE_COMPUTE_BIT, 0, len(self.push))
                ),
            ),
        )
        self._spare_sets: list[Handle] = []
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

    def bind(self, bindings: Bindings, params: Buffer) -> Handle:
        """A pointer to a descriptor set."""
        if not self._spare_sets:
            self._add_pool()
        pointer = self._spare_sets.pop()
        for index, (buffer, offset, nbytes) in enumerate(bindings):
            self._ranges[index] = (buffer.handle, offset, nbytes)
        for index, offset in enumerate(self.uniforms, len(bindings)):
            self._ranges[index] = (params.handle, offset, UNIFORM_BYTES - offset)
        handle = pointer[0]
        for write in self._each_write:
            write.dstSet = handle
        self._device.vk.UpdateDescriptorSets(self._device.handle, len(self._types), self._writes, 0, NULL)
        return pointer

    def release(self, group: Handle) -> None:
        self._spare_sets.append(group)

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
        self._spare_sets += [ffi.new("VkDescriptorSet *", handle) for handle in sets]


@dataclass(eq=False, slots=True)
class Pipeline:
    handle: Handle
    layout: Layout
    outputs: tuple[int, ...]
    """The bindings that it may write."""
    code: bytes
    robust: bool


def create_pipeline(
    device: LogicalDevice, code: bytes | str, layout: Layout, writable: Sequence[bool], robust: bool
) -> Pipeline:
    needs = spirv.needs(code)
    assert isinstance(code, bytes)
    device.abilities.check(needs)
    code = spirv.with_float_controls(code, device.float_controls)
    outputs = tuple(index for index, written in enumerate(writable) if written)
    return Pipeline(build(device, code, layout, robust), layout, outputs, code, robust)


def build(
    device: LogicalDevice, code: bytes, layout: Layout, robust: bool, flags: int = 0, cache: Handle = NULL
) -> Handle:
    needs = spirv.needs(code)
    words = ffi.new("uint32_t[]", len(code) // 4)
    ffi.memmove(words, code, len(code))
    # Other shaders are left to the driver, which knows the width at which their registers fit.
    size, full = device.subgroups.demands(*needs.workgroup) if needs.subgroups else (0, False)
    pin = NULL
    if size:
        pin = struct("PipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=size)
    # The device has robust buffer access, with which some drivers split each vector load into four.
    unchecked = NULL
    if not robust and "pipeline_robustness" in device.extras:
        off = VK.PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_DISABLED_EXT
        unchecked = struct("PipelineRobustnessCreateInfoEXT", storageBuffers=off, uniformBuffers=off)
    handle = ffi.new("VkPipeline *")
    with blaming_the_shader():
        module = device.create(
            "ShaderModule", struct("ShaderModuleCreateInfo", codeSize=len(code), pCode=words)
        )
        stage = struct(
            "PipelineShaderStageCreateInfo",
            pNext=pin,
            flags=VK.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT * full,
            stage=VK.SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=ffi.new("char[]", b"main"),
        )
        info = struct(
            "ComputePipelineCreateInfo", pNext=unchecked, flags=flags, stage=stage[0], layout=layout.handle
        )
        result = device.vk.CreateComputePipelines(device.handle, cache, 1, info, NULL, handle)
        device.destroy("ShaderModule", module)
        device.check(result, "compile a shader")
        if result or not handle[0]:
            # Adreno's drivers report a failure as VK_INCOMPLETE, and crash when the pipeline is bound.
            raise DeviceError("Vulkan could not compile a shader: the driver made no pipeline")
    return device.own("Pipeline", handle[0])
