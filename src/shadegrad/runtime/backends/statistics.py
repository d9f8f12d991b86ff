"""What a driver's compiler says of a pipeline, under one set of names."""

from collections.abc import Mapping
from dataclasses import dataclass

_NAMES = {
    "registers": (
        "vgprs",
        "number of gprs",
        "max live registers",
        "registers used",
        "gprs",
        "register count",
    ),
    "spills": ("spilled vgprs", "spills to memory", "spill count", "stp count", "spills"),
    "scratch": ("scratch size", "slm size", "scratch memory size", "scratch"),
    "occupancy": ("subgroups per simd", "max warps/sm", "max waves per core", "threads"),
    "instructions": ("instructions", "instruction count"),
}
"""What RADV, NVK, ANV, Turnip, Honeykrisp and NVIDIA's driver call each figure, in lower case."""


@dataclass(frozen=True)
class Statistics:
    """Units are the driver's own, and a figure that it does not report is None."""

    registers: int | None
    spills: int | None
    scratch: int | None
    """Private memory, which holds spilled registers and arrays that are indexed at run time."""
    occupancy: int | None
    """How much of the kernel fits on a core at once; higher is better."""
    instructions: int | None
    lanes: int
    """The subgroup size that it was compiled for."""
    reported: Mapping[str, float]
    """Every figure, under the driver's name for it."""


def normalised(reported: Mapping[str, float], lanes: int) -> Statistics:
    found = {name.lower(): value for name, value in reported.items()}
    figures = {
        figure: next((int(found[name]) for name in names if name in found), None)
        for figure, names in _NAMES.items()
    }
    return Statistics(**figures, lanes=lanes, reported=reported)
