"""What drivers do that their reported limits do not show."""

import re
from dataclasses import replace

from shadegrad.core.limits import MANY_REGISTERS, Limits
from shadegrad.core.profiles import (
    ADRENO_DISPATCH_BYTES,
    OLD_LAVAPIPE_LOOP_STEPS,
    launch_work,
)
from shadegrad.runtime.backends.base import AMD, INTEL, NVIDIA, QUALCOMM, Adapter
from shadegrad.runtime.chips import core_count


def mesa_version(adapter: Adapter) -> tuple[int, ...]:
    """Major and minor, or () for another driver."""
    found = re.search(r"Mesa (\d+)\.(\d+)", adapter.driver)
    return tuple(map(int, found.groups())) if found else ()


def with_known_faults(adapter: Adapter) -> Limits:
    cores = core_count(adapter)
    limits = replace(adapter.limits, work=launch_work(cores), cores=cores)
    if adapter.vendor_id in (AMD, NVIDIA):
        limits = replace(limits, registers=MANY_REGISTERS)
    # 22.3 has the loop limit and 26.2 does not; assuming it in between only costs a few launches.
    if "llvmpipe" in adapter.name and mesa_version(adapter) < (26, 2):
        limits = replace(limits, loop_steps=OLD_LAVAPIPE_LOOP_STEPS)
    if adapter.vendor_id == QUALCOMM and not mesa_version(adapter):
        limits = replace(limits, dispatch_bytes=ADRENO_DISPATCH_BYTES)
        if "830" in adapter.name:
            limits = limits.without("vector_loads")
    # ggml found both subgroup arithmetic and shuffles wrong there.
    if adapter.vendor_id == AMD and "moltenvk" in adapter.driver.lower():
        limits = limits.without("subgroups")
    return limits


def surest_subgroup(adapter: Adapter, measured: int) -> int:
    """Intel's compiler picks 8, 16 or 32 lanes shader by shader, so a probe proves only the least.

    AMD's and Adreno's pick too, but never below 32.
    """
    # Metal reports no vendor.
    return min(measured, 8 if adapter.vendor_id == INTEL or "intel" in adapter.name.lower() else 32)
