"""Core counts of the GPUs whose drivers do not report one."""

import re

from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.backends.base import INTEL, NVIDIA, Adapter

_XE_CORES = {
    6: (0x56A6,),
    8: (0x5693, 0x56A5, 0x56B1),
    12: (0x5697, 0xB080),
    16: (0x5692, 0x56B3, 0xE212),
    18: (0xE20C,),
    20: (0xE20B, 0xE211, 0xE222),
    24: (0x56A2,),
    28: (0x5691, 0x56A1),
    32: (0x5690, 0x56A0, 0xE223),
}
"""The PCI device ids of Intel's Arc GPUs, by their number of Xe cores."""
_INTEGRATED_XE_CORES = 8
"""Most of Intel's integrated GPUs have at most this many."""
_APPLE_CORES = {"": 10, "Pro": 20, "Max": 40, "Ultra": 80}
_ADRENO_CORES = {"5": 2, "6": 3, "7": 6, "8": 12}
"""Both have the largest chip of a family, as too many workgroups cost less than idle cores do."""


def core_count(adapter: Adapter) -> int:
    """What the driver reports, else an estimate, else 0."""
    if (
        (adapter.vendor_id, adapter.kind) == (NVIDIA, "discrete")
        and adapter.has_matrix_units
        and adapter.limits.cores < 8
    ):
        # No such card exists. Mesa's mock device reports two SMs whichever chip it stands for.
        return PROFILES["nvidia"].cores
    if adapter.limits.cores or adapter.kind == "software":
        return adapter.limits.cores
    if adapter.vendor_id == INTEL:
        unlisted = _INTEGRATED_XE_CORES if adapter.kind == "integrated" else 0
        return next((cores for cores, ids in _XE_CORES.items() if adapter.device_id in ids), unlisted)
    if apple := re.match(r"Apple M\d+ ?(Pro|Max|Ultra|)", adapter.name):
        return _APPLE_CORES[apple[1]]
    if adreno := re.search(r"Adreno\D*(\d)\d\d", adapter.name):
        return _ADRENO_CORES.get(adreno[1], 0)
    return 0
