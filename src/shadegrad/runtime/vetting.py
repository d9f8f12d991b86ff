"""Checks known answers when a GPU is first opened, and turns off the features with which they come out wrong.

Drivers may take liberties with infinities and subnormal numbers, and their compilers have bugs. The checks
use ops, which lie above the runtime, so `ops/known_answers.py` adds them to `CHECKS`.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from contextvars import Context
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import DeviceError, LimitError, ShaderError
from shadegrad.core.limits import Limits
from shadegrad.core.planner import ROUNDING_SCHEDULES, SCHEDULE_FEATURES
from shadegrad.runtime import settings, tuning
from shadegrad.runtime.backends.base import Adapter
from shadegrad.shaders import cache, glslang

SWITCH = "SHADEGRAD_CHECKS"
_SUSPECTS = (
    "f16_unpacking",
    "vector_loads",
    "mask_skipping",
    "subgroups",
    "packed_dots",
    "matrices",
    "matrix_attention",
)
"""Each may build on those before it."""
_TOLERANCE = 0.05
"""Of the largest value. It is far above any schedule's rounding, as the faults in question are gross."""


class Check(NamedTuple):
    name: str
    run: Callable[[Any, np.random.Generator], tuple[Array, Array]]
    """Takes a device and a source of inputs, and gives the device's answer and the right one."""
    schedule: str | None = None
    """One to force while the device has it."""


CHECKS: list[Check] = []


def without(limits: Limits, *features: str) -> Limits:
    """Also without what builds on them."""
    if "subgroups" in features:
        limits = replace(limits.without("matrices"), subgroup_size=0)
    attention = limits.matrix_attention and "matrix_attention" not in features
    return replace(limits.without(*features), matrix_attention=attention)


def faults(
    backend: str, adapter: Adapter, limits: Limits, device_for: Callable[[Limits], Any]
) -> dict[str, str]:
    """The features to turn off, each with the check that it failed. Raises if that does not help."""
    choice = os.environ.get(SWITCH, "").strip()
    if choice == "0" or (adapter.kind == "software" and choice != "1"):
        return {}
    compiler = "" if backend == "webgpu" else glslang.find()[1]
    identity = [backend, adapter.name, adapter.device_id, adapter.driver, compiler, vars(limits)]
    key = json.dumps([SWITCH, *identity, tuning.fingerprint()], default=sorted)
    if choice != "1" and (stored := cache.load(key)) is not None:
        return dict(json.loads(stored))
    # A context of its own keeps out the caller's precision, schedule and tape.
    found = Context().run(_find_faults, f"{adapter.name} ({adapter.driver})", limits, device_for)
    for feature, check in found.items():
        print(
            f"shadegrad: {adapter.name} is wrong on {check} with {feature}, so that is off", file=sys.stderr
        )
    cache.store(key, json.dumps(found).encode())
    return found


def _find_faults(name: str, limits: Limits, device_for: Callable[[Limits], Any]) -> dict[str, str]:
    # Each run has other inputs, or a kernel that stores nothing could leave an earlier, right answer.
    rng = np.random.default_rng(0)

    def passes(check: Check, off: Mapping[str, str] | list[str]) -> bool:
        try:
            return _is_right(check, device_for(without(limits, *off)), rng)
        except ShaderError:
            return False

    found: dict[str, str] = {}
    # With a feature off the checks take other kernels, so they all run again.
    while failed := next(
        (check for check in CHECKS if _applies(check, limits) and not passes(check, found)), None
    ):
        try:
            curable = _is_right(failed, device_for(without(limits, *_SUSPECTS)), rng)
        except ShaderError as error:
            raise DeviceError(
                f"{name} cannot compile {failed.name}, even with every feature off. Update its driver or try "
                f"another backend. Its compiler says: {' '.join(str(error).split())}"
            ) from None
        if not curable:
            raise DeviceError(
                f"{name} is wrong on {failed.name}, even with every feature off. Update its driver or try "
                f"another backend; {SWITCH}=0 opens it all the same, and its results cannot be trusted"
            )
        off = list(_SUSPECTS)
        for feature in _SUSPECTS:
            rest = [each for each in off if each != feature]
            if feature not in found and passes(failed, rest):
                off = rest
        # A fault that comes and goes spares no feature.
        blamed = [feature for feature in off if feature not in found] or _SUSPECTS
        if found.keys() >= set(blamed):
            raise DeviceError(f"{name} is only sometimes right on {failed.name}; update its driver")
        found = dict.fromkeys(blamed, failed.name) | found
    return found


def _applies(check: Check, limits: Limits) -> bool:
    return check.schedule is None or SCHEDULE_FEATURES[check.schedule] in limits.features


def _is_right(check: Check, device: Any, rng: np.random.Generator) -> bool:
    schedule = check.schedule if _applies(check, device.limits) else None
    precision = "fast" if schedule in ROUNDING_SCHEDULES else "exact"
    try:
        with settings.precision(precision), settings.schedule(schedule) if schedule else nullcontext():
            answer, right = check.run(device, rng)
    except LimitError:
        # The schedule does not fit this device, so no call takes it.
        return True
    return bool((np.abs(answer - right) <= _TOLERANCE * np.abs(right).max()).all())
