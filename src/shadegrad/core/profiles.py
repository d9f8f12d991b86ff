"""Named limits of real devices and of the standards' minimums. docs/devices.md credits the sources."""

from dataclasses import replace

from shadegrad.core.errors import ArgumentError
from shadegrad.core.limits import FEATURES, FEW_REGISTERS, MANY_REGISTERS, UNLIMITED, Limits, MatrixUnit

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

ADRENO_DISPATCH_BYTES = 128 * MIB
"""Adreno 830 reports a 2 GiB range, and loses the device when one dispatch binds more than this."""
OLD_LAVAPIPE_LOOP_STEPS = 65535
"""Lavapipe 22.3 silently leaves every loop once a lane has run this many iterations."""


def launch_work(cores: int) -> int:
    """The FLOPs of the largest launch. It follows from the chip alone, since cuts decide the order of sums.

    A core of any GPU peaks above 100 GFLOP/s, so a kernel that reaches 2% of that still ends within a quarter
    of a two-second watchdog. Only large GPUs have 48 cores, and those are several times faster.
    """
    if not cores:
        return 20 * 10**9
    return (200 if cores >= 48 else max(cores, 4)) * 10**9


def _profile(
    invocations: int,
    shared_kib: int,
    groups: int,
    binding_bytes: int,
    alignment: int,
    buffer_bytes: int,
    storage_buffers: int,
    subgroup_size: int,
    *,
    cores: int = 0,
    registers: int = FEW_REGISTERS,
    dispatch_bytes: int = UNLIMITED,
    matrices: MatrixUnit | None = None,
    discrete: bool = False,
    groups_yz: int | None = None,
    invocations_z: int | None = None,
    push_bytes: int = 256,
) -> Limits:
    optional = {"matrices": matrices, "host_memory": discrete}
    return Limits(
        invocations=invocations,
        shared_bytes=shared_kib * KIB,
        groups=groups,
        binding_bytes=binding_bytes,
        binding_alignment=alignment,
        buffer_bytes=buffer_bytes,
        storage_buffers=storage_buffers,
        dispatch_bytes=dispatch_bytes,
        work=launch_work(cores),
        subgroup_size=subgroup_size,
        features=frozenset(name for name in FEATURES if optional.get(name, True)),
        matrix_unit=matrices,
        cores=cores,
        registers=registers,
        groups_yz=groups_yz or groups,
        invocations_z=invocations_z or invocations,
        push_bytes=push_bytes,
    )


_U32_MAX = (1 << 32) - 1
_LAVAPIPE = replace(
    _profile(1024, 32, 65535, 128 * MIB, 16, 2 * GIB, 1000000, 8, matrices=MatrixUnit(8, 8, 8, 8)),
    software=True,
)

PROFILES = {
    "webgpu-default": _profile(
        256, 16, 65535, 128 * MIB, 256, 256 * MIB, 8, 0, invocations_z=64, push_bytes=64
    ),
    "webgpu-compat": _profile(
        128, 16, 65535, 128 * MIB, 256, 256 * MIB, 8, 0, invocations_z=64, push_bytes=64
    ),
    "vulkan-minimum": _profile(128, 16, 65535, 128 * MIB, 256, GIB, 8, 0, invocations_z=64, push_bytes=128),
    "adreno-750": _profile(1024, 32, 65535, 128 * MIB, 64, GIB, 524288, 32, cores=6),
    "adreno-830": _profile(
        1024, 32, 65535, 2 * GIB - 1, 64, GIB, 16777216, 32, cores=12, dispatch_bytes=ADRENO_DISPATCH_BYTES
    ).without("vector_loads"),
    "adreno-turnip": _profile(2048, 32, 65535, 128 * MIB, 4, _U32_MAX, 16777216, 32, cores=6),
    "mali-g715": _profile(1024, 32, _U32_MAX, 256 * MIB, 64, 7_400_000_000, 500000, 16, cores=11),
    "mali-g78": _profile(512, 32, _U32_MAX, 256 * MIB, 64, 5_800_000_000, 500000, 16, cores=20),
    "mali-g76": _profile(384, 32, _U32_MAX, 256 * MIB, 64, 5_200_000_000, 35, 8, cores=12),
    "mali-g72": _profile(384, 32, _U32_MAX, 256 * MIB, 64, 5_200_000_000, 35, 4, cores=12),
    "apple-m": _profile(1024, 32, GIB, _U32_MAX, 16, 4 * GIB, 31, 32, cores=20, push_bytes=4096),
    "intel-arc": _profile(1024, 48, 65536, 1073741820, 64, 4294901760, 33554432, 8, cores=32, discrete=True),
    "intel-uhd": _profile(1024, 32, 65536, 1073741820, 64, 4294901760, 200, 8, cores=2),
    "amd-rdna": replace(
        _profile(
            1024,
            32,
            65535,
            _U32_MAX,
            4,
            2 * GIB,
            8388606,
            32,
            cores=64,
            registers=MANY_REGISTERS,
            matrices=MatrixUnit(16, 16, 16, 64),
            discrete=True,
            push_bytes=128,
        ),
        matrix_transposes=False,
    ),
    "nvidia": _profile(
        1024,
        48,
        2 * GIB - 1,
        _U32_MAX,
        16,
        4292870144,
        1048576,
        32,
        cores=64,
        registers=MANY_REGISTERS,
        matrices=MatrixUnit(16, 16, 16, 32),
        discrete=True,
        groups_yz=65535,
        invocations_z=64,
    ),
    "lavapipe": _LAVAPIPE,
    "lavapipe-22": replace(_LAVAPIPE, loop_steps=OLD_LAVAPIPE_LOOP_STEPS, push_bytes=128).without("matrices"),
    "swiftshader": replace(_profile(256, 32, 65535, GIB, 256, GIB, 30, 4, push_bytes=128), software=True),
}


def profile(name: str) -> Limits:
    if not isinstance(name, str) or name.lower() not in PROFILES:
        raise ArgumentError(f"limits: there is no profile {name!r}; choose from {', '.join(PROFILES)}")
    return PROFILES[name.lower()]
