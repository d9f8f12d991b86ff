"""What a device can do, as plain data."""

from dataclasses import dataclass, replace
from typing import NamedTuple

UNLIMITED = 1 << 62
STORAGE_BUFFER_FLOOR = 8
FEW_REGISTERS, MANY_REGISTERS = 128, 256
GROUPS_PER_CORE = 4
"""A core hides the latency of memory by switching among several workgroups."""
_USUAL_CORES = 64
_FEWEST_CORES = 8
"""A smaller GPU is planned for as if it had this many, since a phone's few cores are wide ones."""

FEATURES = {
    "subgroups": "subgroup shuffles and broadcasts",
    "matrices": "cooperative matrices of f16 with f32 sums",
    "packed_dots": "dot products of four 8-bit integers",
    "vector_loads": "loads and stores of four elements at once",
    "f16_unpacking": "the driver's own conversion of f16 values, which may flush subnormals",
    "mask_skipping": "attention passes over hidden tiles",
    "fusion": "captured calls are fused, shared and reordered",
    "host_memory": "buffers in the system's memory that kernels can bind",
    "timestamps": "timing on the device",
    "unbounded_loops": "WebGPU shaders without wgpu's forced loop counter",
}
# These need nothing from a driver, but can be switched off like the others.
BASELINE_FEATURES = frozenset({"vector_loads", "f16_unpacking", "mask_skipping", "fusion"})

CEILINGS = (
    "invocations",
    "shared_bytes",
    "groups",
    "groups_yz",
    "invocations_z",
    "push_bytes",
    "binding_bytes",
    "buffer_bytes",
    "storage_buffers",
    "dispatch_bytes",
    "loop_steps",
    "work",
)


class MatrixUnit(NamedTuple):
    """One multiply-add of [rows, inner] by [inner, cols], which a subgroup of exactly `lanes` does."""

    rows: int
    cols: int
    inner: int
    lanes: int


@dataclass(frozen=True)
class Limits:
    """The limits and features that plans are made for."""

    invocations: int
    """Lanes in one workgroup."""
    shared_bytes: int
    groups: int
    """Workgroups on the X axis of one dispatch, which is the only one that the planner uses."""
    binding_bytes: int
    binding_alignment: int
    buffer_bytes: int
    storage_buffers: int
    dispatch_bytes: int = UNLIMITED
    """The sum of all bindings of one dispatch."""
    loop_steps: int = UNLIMITED
    """Loop iterations of one lane, over all its loops."""
    work: int = UNLIMITED
    """FLOPs in one launch, with memory traffic counted as the FLOPs that take as long."""
    launches: int = 1 << 16
    """Launches of one kernel. More would take long to plan, so it is refused."""
    subgroup_size: int = 0
    """How many consecutive lanes are sure to share a subgroup."""
    features: frozenset[str] = BASELINE_FEATURES
    software: bool = False
    """The driver runs on the CPU: few groups fill it, and barriers are dear."""
    matrix_unit: MatrixUnit | None = None
    """Set where `features` has "matrices"."""
    cores: int = 0
    """AMD's compute units, NVIDIA's SMs, Intel's Xe cores or the like; 0 if unknown."""
    registers: int = FEW_REGISTERS
    """About how many 32-bit registers a lane can have before the compiler spills."""
    matrix_transposes: bool = True
    """A matrix whose lines lie across the inner axis is cheap to load from shared memory."""
    matrix_attention: bool = True
    """False where the matrix units may serve matmuls only."""
    groups_yz: int = 65535
    """Workgroups on each other axis. Only a user's own shader meets this limit and the next two."""
    invocations_z: int = 64
    """Lanes on the Z axis of a workgroup."""
    push_bytes: int = 128
    """Vulkan's push constants."""
    cuts_every_axis: bool = False
    """For the fuzzer: each kernel is cut once on every axis that can be cut, as larger tensors would be."""

    @property
    def busy_groups(self) -> int:
        """About how many workgroups it takes to occupy the device."""
        if self.software:
            return 8
        return GROUPS_PER_CORE * max(self.cores or _USUAL_CORES, _FEWEST_CORES)

    @property
    def is_tight(self) -> bool:
        """Whether kernels must spare registers. A CPU spills to its cache cheaply."""
        return self.registers < MANY_REGISTERS and not self.software

    @property
    def offloads(self) -> bool:
        """Whether moving a tensor to host memory makes room on the device. Callers decide by this.

        A software driver has the feature too, so that it can be tested under a discrete card's profile. By
        itself it gains nothing, since all its memory is the system's.
        """
        return "host_memory" in self.features and not self.software

    @property
    def binds_whole_buffers(self) -> bool:
        return self.binding_alignment >= self.buffer_bytes

    @property
    def storage_cut_bytes(self) -> int:
        """The most of a tensor that goes into one buffer."""
        if not self.binds_whole_buffers:
            return self.buffer_bytes
        return min(self.buffer_bytes, self.binding_bytes, self.dispatch_bytes // STORAGE_BUFFER_FLOOR)

    def within(self, profile: "Limits") -> "Limits":
        """The stricter of each limit. The subgroup size stays real, since kernels run on it.

        A software driver held to a GPU's profile gets that GPU's cores and tilings, to test them.
        """
        return replace(
            self,
            **{name: min(getattr(self, name), getattr(profile, name)) for name in CEILINGS},
            binding_alignment=max(self.binding_alignment, profile.binding_alignment),
            features=self.features & profile.features,
            software=self.software and profile.software,
            matrix_attention=self.matrix_attention and profile.matrix_attention,
            matrix_transposes=self.matrix_transposes and profile.matrix_transposes,
            cuts_every_axis=profile.cuts_every_axis,
            cores=profile.cores if self.software else self.cores,
            registers=profile.registers if self.software else min(self.registers, profile.registers),
        )

    def without(self, *features: str) -> "Limits":
        return replace(self, features=self.features.difference(features))
