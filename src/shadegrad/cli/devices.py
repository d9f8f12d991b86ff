"""List the usable devices with their limits, and say what each missing backend needs."""

import argparse
import os

from shadegrad.core.errors import Error
from shadegrad.core.limits import UNLIMITED, Limits
from shadegrad.runtime import discovery, tuning
from shadegrad.runtime.device import Device
from shadegrad.runtime.inspection import Inspector


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no options."""


def _size(nbytes: int) -> str:
    unit, name = next(
        (unit, name)
        for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B"))
        if nbytes >= unit
    )
    return f"{nbytes / unit:.4g} {name}"


def _describe(limits: Limits) -> dict[str, str]:
    aligned = "whole buffers" if limits.binds_whole_buffers else f"aligned to {limits.binding_alignment}"
    rows = {
        "workgroup": f"{limits.invocations} invocations, {_size(limits.shared_bytes)} of shared memory",
        "dispatch": f"{limits.groups} workgroups, {limits.storage_buffers} storage buffers",
        "binding": f"{_size(limits.binding_bytes)}, {aligned}",
        "buffer": _size(limits.buffer_bytes),
        "subgroup": f"{limits.subgroup_size} lanes" if limits.subgroup_size else "none",
        "cores": str(limits.cores or "unknown"),
        "matrix unit": "none",
        "features": ", ".join(sorted(limits.features)) or "none",
    }
    if "matrices" in limits.features and (unit := limits.matrix_unit):
        rows["matrix unit"] = f"{unit.rows} x {unit.cols} x {unit.inner}, f16 into f32, on {unit.lanes} lanes"
        rows["matrix unit"] += "" if limits.matrix_attention else "; not for attention"
    if limits.dispatch_bytes < UNLIMITED:
        rows["binding"] += f"; at most {_size(limits.dispatch_bytes)} in one dispatch"
    if limits.loop_steps < UNLIMITED:
        rows["loops"] = f"end after {limits.loop_steps} iterations, so long ones are split"
    return rows


def _tuned(device: Device) -> str:
    file = Inspector(device).tuning_file
    if (winners := file.read()) is None:
        ignored = f", as {file.path} is stale or damaged" if os.path.exists(file.path) else ""
        return f"no{ignored}; run `shadegrad tune -b {device.spec}`"
    state = "yes" if tuning.enabled() else f"ignored because of {tuning.SWITCH}"
    return f"{state}; defaults replaced: {len(winners)}, in {file.path}"


def _findings(device: Device) -> dict[str, str]:
    inspector = Inspector(device)
    capacity = inspector.capacity
    rows = {
        "memory": f"{_size(capacity)} for tensors" if 0 < capacity < UNLIMITED else None,
        "turned off": "; ".join(f"{name}, wrong on {check}" for name, check in inspector.faults.items()),
        "advice": inspector.advice,
    }
    return {label: text for label, text in rows.items() if text}


def run(arguments: argparse.Namespace) -> bool:
    found, missing = discovery.survey()
    opened = False
    for device in found:
        print(f"{device.spec}  {device.name} ({device.kind}, {device.driver})")
        try:
            rows = _describe(device.limits) | {"tuned": _tuned(device)} | _findings(device)
            opened = True
        except Error as error:
            rows = {"cannot open": str(error)}
        for label, text in rows.items():
            print(f"  {label:<12} {text}")
    for backend, reason in missing.items():
        # Kompute lacks whatever Vulkan lacks.
        first = next(name for name in missing if missing[name] == reason)
        print(f"{backend}  not available: {reason if first == backend else f'see {first}'}")
    return opened
