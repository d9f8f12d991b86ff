"""What the driver says about one physical device."""

import math
from typing import NamedTuple

from shadegrad.core.limits import BASELINE_FEATURES, Limits, MatrixUnit
from shadegrad.runtime.backends.base import AMD, INTEL, Kind
from shadegrad.runtime.backends.vulkan.api import NULL, VK, Handle, Struct, ffi, listed, struct, text
from shadegrad.runtime.backends.vulkan.instance import Instance, extension_names
from shadegrad.runtime.backends.vulkan.spirv import FloatControls

SIZE_CONTROL = "VK_EXT_subgroup_size_control"
FLOAT_CONTROLS = "VK_KHR_shader_float_controls"
NEEDS: dict[str, dict[str, tuple[str, ...]]] = {
    "matrices": {
        "VK_KHR_cooperative_matrix": ("CooperativeMatrixFeaturesKHR", "cooperativeMatrix"),
        "VK_KHR_shader_float16_int8": ("ShaderFloat16Int8Features", "shaderFloat16"),
        # With the model on, every other shader's atomics need the device scope.
        "VK_KHR_vulkan_memory_model": (
            "VulkanMemoryModelFeatures",
            "vulkanMemoryModel",
            "vulkanMemoryModelDeviceScope",
        ),
        SIZE_CONTROL: ("SubgroupSizeControlFeatures", "computeFullSubgroups"),
    },
    "packed_dots": {
        "VK_KHR_shader_integer_dot_product": ("ShaderIntegerDotProductFeatures", "shaderIntegerDotProduct"),
    },
    "pipeline_robustness": {
        "VK_EXT_pipeline_robustness": ("PipelineRobustnessFeaturesEXT", "pipelineRobustness"),
    },
    "executable_info": {
        "VK_KHR_pipeline_executable_properties": (
            "PipelineExecutablePropertiesFeaturesKHR",
            "pipelineExecutableInfo",
        ),
    },
}
"""For each feature, its extensions, each with the struct and the fields that switch it on."""
KINDS: dict[int, Kind] = {
    VK.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    VK.PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    VK.PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    VK.PHYSICAL_DEVICE_TYPE_CPU: "software",
}
SUBGROUP_OPERATIONS = (
    VK.SUBGROUP_FEATURE_BASIC_BIT
    | VK.SUBGROUP_FEATURE_ARITHMETIC_BIT
    | VK.SUBGROUP_FEATURE_BALLOT_BIT
    | VK.SUBGROUP_FEATURE_SHUFFLE_BIT
)


class Subgroups(NamedTuple):
    """How far a pipeline can decide on its subgroups."""

    size: int = 0
    pinnable: int = 0
    """The largest workgroup that can be held to that size."""
    fillable: bool = False
    """It can ask that no lane of a subgroup is left out."""

    def demands(self, x: int, y: int = 1, z: int = 1) -> tuple[int, bool]:
        """For a workgroup, the size to ask for, or 0, and whether to ask for full subgroups."""
        pinned = x * y * z <= self.pinnable
        # Unpinned, full subgroups have the size that the device reports, which may not be the one chosen.
        full = self.fillable and (pinned or not self.pinnable) and x % self.size == 0
        return self.size * pinned, full


class PhysicalDevice:
    def __init__(self, instance: Instance, handle: Handle) -> None:
        self.instance = instance
        self.handle = handle
        self.properties = struct("PhysicalDeviceProperties")
        instance.vk.GetPhysicalDeviceProperties(handle, self.properties)
        self.memory = struct("PhysicalDeviceMemoryProperties")
        instance.vk.GetPhysicalDeviceMemoryProperties(handle, self.memory)
        self.extensions = extension_names(instance.vk.EnumerateDeviceExtensionProperties, handle, NULL)
        self.kind = KINDS.get(self.properties.deviceType, "other")

        families = listed(
            "VkQueueFamilyProperties", instance.vk.GetPhysicalDeviceQueueFamilyProperties, handle
        )
        # A queue without graphics leaves the desktop responsive during long work.
        self.queue_family = min(
            (index for index, family in enumerate(families) if family.queueFlags & VK.QUEUE_COMPUTE_BIT),
            key=lambda index: (
                not families[index].timestampValidBits,
                families[index].queueFlags & VK.QUEUE_GRAPHICS_BIT,
            ),
            default=None,
        )
        self.timestamp_bits: int = (
            0 if self.queue_family is None else families[self.queue_family].timestampValidBits
        )

    def limits(self) -> Limits:
        reported = self.properties.limits
        subgroups, lanes = self._query("PhysicalDeviceSubgroupProperties"), self.subgroups().size
        features = set(BASELINE_FEATURES)
        if (
            subgroups.supportedStages & VK.SHADER_STAGE_COMPUTE_BIT
            and subgroups.supportedOperations & SUBGROUP_OPERATIONS == SUBGROUP_OPERATIONS
        ):
            features.add("subgroups")
        if self.timestamp_bits and reported.timestampPeriod > 0:
            features.add("timestamps")
        if self.kind == "software" or (self.kind == "discrete" and self._has_host_memory()):
            features.add("host_memory")
        unit = self._matrix_unit(lanes) if "subgroups" in features else None
        if unit:
            features.add("matrices")
        if self.offers("packed_dots"):
            dots = self._query("PhysicalDeviceShaderIntegerDotProductProperties")
            # A GPU that only emulates them is faster with floats. A software driver lets them be tested.
            if dots.integerDotProduct4x8BitPackedSignedAccelerated or self.kind == "software":
                features.add("packed_dots")
        return Limits(
            invocations=min(reported.maxComputeWorkGroupInvocations, *reported.maxComputeWorkGroupSize[0:2]),
            invocations_z=reported.maxComputeWorkGroupSize[2],
            groups_yz=min(reported.maxComputeWorkGroupCount[1:3]),
            push_bytes=reported.maxPushConstantsSize,
            shared_bytes=reported.maxComputeSharedMemorySize,
            groups=reported.maxComputeWorkGroupCount[0],
            binding_bytes=reported.maxStorageBufferRange,
            binding_alignment=reported.minStorageBufferOffsetAlignment,
            buffer_bytes=self.largest_buffer(),
            storage_buffers=min(
                reported.maxPerStageDescriptorStorageBuffers,
                reported.maxDescriptorSetStorageBuffers,
                reported.maxPerStageResources - 1,
            ),
            subgroup_size=lanes,
            features=frozenset(features),
            software=self.kind == "software",
            matrix_unit=unit,
            matrix_transposes=self._transposes_matrices(),
            cores=self._cores(),
            matrix_attention=not self._miscompiles_attention(),
        )

    def _has_host_memory(self) -> bool:
        visible, local = VK.MEMORY_PROPERTY_HOST_VISIBLE_BIT, VK.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
        types = self.memory.memoryTypes[0 : self.memory.memoryTypeCount]
        return any(item.propertyFlags & (visible | local) == visible for item in types)

    def _miscompiles_attention(self) -> bool:
        """ggml met a bug of NVIDIA's compiler on Turing, which alone has matrix units and 32 warps an SM."""
        return (
            self.driver_id() == VK.DRIVER_ID_NVIDIA_PROPRIETARY
            and "VK_NV_shader_sm_builtins" in self.extensions
            and self._query("PhysicalDeviceShaderSMBuiltinsPropertiesNV").shaderWarpsPerSM == 32
        )

    def _cores(self) -> int:
        if "VK_NV_shader_sm_builtins" in self.extensions:
            return int(self._query("PhysicalDeviceShaderSMBuiltinsPropertiesNV").shaderSMCount)
        if "VK_AMD_shader_core_properties2" in self.extensions:
            return int(self._query("PhysicalDeviceShaderCoreProperties2AMD").activeComputeUnitCount)
        if "VK_AMD_shader_core_properties" in self.extensions:
            # This also counts the units that are fused off.
            amd = self._query("PhysicalDeviceShaderCorePropertiesAMD")
            return int(
                amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray
            )
        if "VK_ARM_shader_core_builtins" in self.extensions:
            return int(self._query("PhysicalDeviceShaderCoreBuiltinsPropertiesARM").shaderCoreCount)
        return 0

    def offers(self, feature: str) -> bool:
        return all(
            extension in self.extensions and getattr(self.features(name), field)
            for extension, (name, *fields) in NEEDS[feature].items()
            for field in fields
        )

    def _imitates_matrices(self) -> bool:
        """AMD's own drivers report them on every GPU, and Intel's are slower than floats before Xe2."""
        if self.properties.vendorID == INTEL:
            # Xe2 is the first without subgroups of 8.
            return bool(self._query("PhysicalDeviceSubgroupSizeControlProperties").minSubgroupSize < 16)
        if self.properties.vendorID != AMD or self.driver().startswith("Mesa"):
            return False
        # Dot products of mixed signedness came with RDNA 3, as its matrix units did.
        dots = self.offers("packed_dots") and self._query("PhysicalDeviceShaderIntegerDotProductProperties")
        return not (dots and dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated)

    def _transposes_matrices(self) -> bool:
        """RDNA 3 and Intel load such a matrix in many 16-bit pieces. RDNA 4, the first with f8, needs few."""
        vendor = self.properties.vendorID
        return vendor != INTEL and (vendor != AMD or "VK_EXT_shader_float8" in self.extensions)

    def _matrix_unit(self, lanes: int) -> MatrixUnit | None:
        """The largest multiply-add of f16 into f32 from which matrices of 16 x 16 can be put together."""
        if not self.offers("matrices") or not 8 <= lanes <= 64 or self._imitates_matrices():
            return None
        stages = self._query("PhysicalDeviceCooperativeMatrixPropertiesKHR").cooperativeMatrixSupportedStages
        offered = listed(
            "VkCooperativeMatrixPropertiesKHR",
            self.instance.vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR,
            self.handle,
        )
        half, single = VK.COMPONENT_TYPE_FLOAT16_KHR, VK.COMPONENT_TYPE_FLOAT32_KHR
        units = [
            MatrixUnit(each.MSize, each.NSize, each.KSize, lanes)
            for each in offered
            if (each.AType, each.BType, each.CType, each.ResultType) == (half, half, single, single)
            and each.scope == VK.SCOPE_SUBGROUP_KHR
            and not each.saturatingAccumulation
            and {each.MSize, each.NSize, each.KSize} <= {8, 16}
        ]
        return max(units, key=math.prod, default=None) if stages & VK.SHADER_STAGE_COMPUTE_BIT else None

    def largest_buffer(self) -> int:
        nbytes: int = self._query("PhysicalDeviceMaintenance3Properties").maxMemoryAllocationSize
        if "VK_KHR_maintenance4" in self.extensions:
            nbytes = min(nbytes, self._query("PhysicalDeviceMaintenance4Properties").maxBufferSize)
        return nbytes

    def largest_heap(self) -> int:
        heaps = self.memory.memoryHeaps[0 : self.memory.memoryHeapCount]
        return max(int(heap.size) for heap in heaps if heap.flags & VK.MEMORY_HEAP_DEVICE_LOCAL_BIT)

    def memory_budget(self) -> Struct | None:
        if "VK_EXT_memory_budget" not in self.extensions:
            return None
        budget = struct("PhysicalDeviceMemoryBudgetPropertiesEXT")
        self.instance.vk.GetPhysicalDeviceMemoryProperties2(
            self.handle, struct("PhysicalDeviceMemoryProperties2", pNext=budget)
        )
        return budget

    def float_controls(self) -> FloatControls:
        if FLOAT_CONTROLS not in self.extensions:
            return FloatControls()
        offered = self._query("PhysicalDeviceFloatControlsProperties")
        # Keeping f32's subnormals too would slow some GPUs, and no kernel needs them.
        apart = offered.denormBehaviorIndependence != VK.SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE
        return FloatControls(
            infinities32=bool(offered.shaderSignedZeroInfNanPreserveFloat32),
            infinities16=bool(offered.shaderSignedZeroInfNanPreserveFloat16),
            subnormals16=bool(offered.shaderDenormPreserveFloat16 and apart),
        )

    def gpu_ids(self) -> frozenset[bytes]:
        # MoltenVK gives both GPUs of a dual card one UUID, and software drivers share no hardware.
        if self.kind == "software" or self.driver_id() == VK.DRIVER_ID_MOLTENVK:
            return frozenset()
        ids = self._query("PhysicalDeviceIDProperties")
        # Windows' drivers may disagree on the UUID, but not on the LUID.
        found = [ids.deviceUUID, *[ids.deviceLUID] * bool(ids.deviceLUIDValid)]
        return frozenset(ffi.buffer(each)[:] for each in found if any(each))

    def driver_id(self) -> int:
        known = "VK_KHR_driver_properties" in self.extensions
        return int(self._query("PhysicalDeviceDriverProperties").driverID) if known else 0

    def driver(self) -> str:
        if "VK_KHR_driver_properties" not in self.extensions:
            version = self.properties.driverVersion
            return f"{version >> 22}.{version >> 12 & 0x3FF}.{version & 0xFFF}"
        driver = self._query("PhysicalDeviceDriverProperties")
        details = text(driver.driverInfo)
        return details if details.startswith("Mesa") else f"{text(driver.driverName)} {details}".strip()

    def subgroups(self) -> Subgroups:
        """Left alone, a driver may pick a size for each shader, and then a probe says nothing of the next."""
        size: int = self._query("PhysicalDeviceSubgroupProperties").subgroupSize
        if SIZE_CONTROL not in self.extensions:
            return Subgroups(size)
        offered = self.features("SubgroupSizeControlFeatures")
        control = self._query("PhysicalDeviceSubgroupSizeControlProperties")
        fillable = bool(offered.computeFullSubgroups)
        if not (
            offered.subgroupSizeControl
            and control.requiredSubgroupSizeStages & VK.SHADER_STAGE_COMPUTE_BIT
            and control.minSubgroupSize <= size <= control.maxSubgroupSize
        ):
            return Subgroups(size, 0, fillable)
        if self.properties.vendorID == INTEL:
            # It reports 32, but lanes share a thread's registers, and a tile of sums fits only at the least.
            size = control.minSubgroupSize
        return Subgroups(size, size * control.maxComputeWorkgroupSubgroups, fillable)

    def subgroup_operations(self) -> int:
        """Vulkan's bits for those that compute shaders have."""
        subgroups = self._query("PhysicalDeviceSubgroupProperties")
        return (
            int(subgroups.supportedOperations)
            if subgroups.supportedStages & VK.SHADER_STAGE_COMPUTE_BIT
            else 0
        )

    def features(self, name: str) -> Struct:
        features = struct(f"PhysicalDevice{name}")
        if name == "Features":
            self.instance.vk.GetPhysicalDeviceFeatures(self.handle, features)
        else:
            chain = struct("PhysicalDeviceFeatures2", pNext=features)
            self.instance.vk.GetPhysicalDeviceFeatures2(self.handle, chain)
        return features

    def _query(self, name: str) -> Struct:
        properties = struct(name)
        self.instance.vk.GetPhysicalDeviceProperties2(
            self.handle, struct("PhysicalDeviceProperties2", pNext=properties)
        )
        return properties
