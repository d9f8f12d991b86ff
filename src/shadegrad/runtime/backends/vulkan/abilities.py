"""The SPIR-V capabilities that a device takes. A driver may crash on any other, so users' code is checked."""

from collections.abc import Set

from shadegrad.core.errors import LimitError
from shadegrad.runtime.backends.vulkan.physical import FLOAT_CONTROLS, PhysicalDevice
from shadegrad.runtime.backends.vulkan.spirv import Needs

_HALVES = "VK_KHR_shader_float16_int8", "ShaderFloat16Int8Features"
_STORAGE16 = "", "16BitStorageFeatures"
_STORAGE8 = "VK_KHR_8bit_storage", "8BitStorageFeatures"
_POINTERS = "", "VariablePointersFeatures"
_ATOMIC_FLOAT = "VK_EXT_shader_atomic_float", "ShaderAtomicFloatFeaturesEXT"
_MODEL = "VK_KHR_vulkan_memory_model", "VulkanMemoryModelFeatures"
_SWITCHED = {
    9: (*_HALVES, "shaderFloat16"),
    10: ("", "Features", "shaderFloat64"),
    11: ("", "Features", "shaderInt64"),
    12: ("VK_KHR_shader_atomic_int64", "ShaderAtomicInt64Features", "shaderBufferInt64Atomics"),
    22: ("", "Features", "shaderInt16"),
    39: (*_HALVES, "shaderInt8"),
    4433: (*_STORAGE16, "storageBuffer16BitAccess"),
    4434: (*_STORAGE16, "uniformAndStorageBuffer16BitAccess"),
    4435: (*_STORAGE16, "storagePushConstant16"),
    4441: (*_POINTERS, "variablePointersStorageBuffer"),
    4442: (*_POINTERS, "variablePointers"),
    4448: (*_STORAGE8, "storageBuffer8BitAccess"),
    4449: (*_STORAGE8, "uniformAndStorageBuffer8BitAccess"),
    4450: (*_STORAGE8, "storagePushConstant8"),
    5345: (*_MODEL, "vulkanMemoryModel"),
    5346: (*_MODEL, "vulkanMemoryModelDeviceScope"),
    6033: (*_ATOMIC_FLOAT, "shaderBufferFloat32AtomicAdd"),
}
"""By capability: its extension, if Vulkan 1.1 lacks it, and the struct and the field that switch it on."""
_UNDECLARED = (
    ("VK_EXT_scalar_block_layout", "ScalarBlockLayoutFeatures", "scalarBlockLayout"),
    (
        "VK_KHR_uniform_buffer_standard_layout",
        "UniformBufferStandardLayoutFeatures",
        "uniformBufferStandardLayout",
    ),
    (
        "VK_KHR_shader_subgroup_extended_types",
        "ShaderSubgroupExtendedTypesFeatures",
        "shaderSubgroupExtendedTypes",
    ),
    (
        "VK_KHR_zero_initialize_workgroup_memory",
        "ZeroInitializeWorkgroupMemoryFeatures",
        "shaderZeroInitializeWorkgroupMemory",
    ),
    (*_ATOMIC_FLOAT, "shaderBufferFloat32Atomics"),
    (*_ATOMIC_FLOAT, "shaderSharedFloat32AtomicAdd"),
)
"""What code can use with no capability of its own."""
_MATRIX, _SHADER, _FIRST_SUBGROUP = 0, 1, 61
_SUBGROUP_OPERATIONS = (
    "basic",
    "vote",
    "arithmetic",
    "ballot",
    "shuffle",
    "relative shuffle",
    "clustered",
    "quad",
)
"""In the order of both their capabilities and Vulkan's bits."""
_FLOAT_CONTROLS = range(4464, 4469)
_OF_FEATURE = {"matrices": (6022,), "packed_dots": (6016, 6017, 6018, 6019)}
_NAMES = {
    **{number: field for number, (_, _, field) in _SWITCHED.items()},
    **{
        number: f"{name} subgroup operations"
        for number, name in enumerate(_SUBGROUP_OPERATIONS, _FIRST_SUBGROUP)
    },
    **dict.fromkeys(_FLOAT_CONTROLS, "float controls"),
    **dict.fromkeys(_OF_FEATURE["matrices"], "cooperative matrices"),
    **dict.fromkeys(_OF_FEATURE["packed_dots"], "integer dot products"),
}
_SPIRV_OF_VULKAN = {1: 3, 2: 5, 3: 6}


class Abilities:
    def __init__(self, physical: PhysicalDevice, features: Set[str]) -> None:
        offered = [
            (extension, name, field)
            for extension, name, field in (*_SWITCHED.values(), *_UNDECLARED)
            if (not extension or extension in physical.extensions) and getattr(physical.features(name), field)
        ]
        if (*_MODEL, "vulkanMemoryModelDeviceScope") not in offered:
            # With the model on, every other shader's atomics need the device scope.
            offered = [each for each in offered if each[:2] != _MODEL]
        self.switches: list[tuple[str, tuple[str, ...]]] = [(each[0], each[1:]) for each in offered]
        """What the device must be opened with."""
        operations = physical.subgroup_operations()
        self._capabilities = {
            _MATRIX,
            _SHADER,
            *(number for number, switch in _SWITCHED.items() if switch in offered),
            *(_FIRST_SUBGROUP + bit for bit in range(len(_SUBGROUP_OPERATIONS)) if operations >> bit & 1),
            *(_FLOAT_CONTROLS if FLOAT_CONTROLS in physical.extensions else ()),
            *(number for feature in features & _OF_FEATURE.keys() for number in _OF_FEATURE[feature]),
        }
        self._vulkan = min(physical.properties.apiVersion >> 12 & 0x3FF, max(_SPIRV_OF_VULKAN))

    def check(self, needs: Needs) -> None:
        if needs.version > _SPIRV_OF_VULKAN[self._vulkan]:
            raise LimitError(
                f"SPIR-V 1.{needs.version} is too new for the device; use --target-env vulkan1.{self._vulkan}"
            )
        if lacking := sorted(needs.capabilities - self._capabilities):
            names = dict.fromkeys(_NAMES.get(each, f"the SPIR-V capability {each}") for each in lacking)
            raise LimitError(f"needs {' and '.join(names)}, which the device lacks or has turned off")
