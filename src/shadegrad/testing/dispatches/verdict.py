"""Checks a plan's dispatches for stray stores, missed elements, wrong values and surplus workgroups."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import Error
from shadegrad.core.launch import Stage
from shadegrad.core.module import Grid
from shadegrad.core.planner import OpPlan
from shadegrad.runtime.device import Device
from shadegrad.testing.arguments import Arguments
from shadegrad.testing.dispatches.runs import Runs, dispatches, grid_text, same_bits, with_count
from shadegrad.testing.dispatches.surplus import check_surplus
from shadegrad.testing.fuzz.picture import coverage, workgroups
from shadegrad.testing.guarded import POISON, Fault

_FINITE_POISON = 0x3C
"""A small number in every float type. Unlike NaN, it changes when a shader adds to it."""
_MOST_TRIED_GROUPS = 65535

ValueCheck = Callable[[OpPlan], object]
"""Runs a plan, and raises `Fault` if its results are wrong."""


def judge(device: Device, plan: OpPlan, arguments: Arguments, check_values: ValueCheck) -> None:
    """Raises `Fault` for the first thing that is wrong. For a plan of kernels it only checks the values."""
    runs = Runs(device, arguments)
    watchable = [at for at, each in dispatches(plan).items() if each.launches and runs.can_watch(each)]

    def check_range(plan: OpPlan) -> None:
        for at in watchable:
            _check_strays(runs, plan, at)

    try:
        check_range(plan)
    except Fault as fault:
        raise _blame_grid(plan, fault, check_range, check_values) or fault from None
    try:
        check_values(plan)
    except Fault as fault:
        if not dispatches(plan):
            raise
        found = _never_stored(runs, plan) or _left_unchanged(runs, plan)
        raise found or _blame_grid(plan, fault, check_values) or fault from None
    for at in () if arguments.op.may_idle else watchable:
        check_surplus(runs, plan, at)


def _name(stage: Stage) -> str:
    return stage.shader.module.name if stage.shader.module else ""


def _check_strays(runs: Runs, plan: OpPlan, at: int) -> None:
    stage = plan.stages[at]
    header = runs.record(plan, at, "strays")[0].tolist()
    for binding, (complement, beyond) in zip(stage.shader.bindings, header, strict=True):
        if beyond:
            index = ~complement & 0xFFFFFFFF
            signed = f", which is {index - (1 << 32)}," if index >> 31 else ""
            raise Fault(
                f"{_name(stage)}: a store to {binding.name} is out of range: "
                f"index {index}{signed} in an array of {beyond - 1}"
            )


def _missed(subject: str, missed: Array, how: str, stages: list[Stage]) -> Fault:
    grids = ", ".join(grid_text(each.launches[0].grid) if each.launches else "0" for each in stages)
    first = [int(index) for index in np.argwhere(missed)[0]]
    return Fault(
        f"{', '.join(dict.fromkeys(map(_name, stages)))}: a grid of {grids} missed {missed.sum()} of "
        f"{missed.size} elements of {subject}, the first at {first}: {how}",
        coverage((~missed).astype(np.int8), [f"axis {i}" for i in range(missed.ndim)], [1] * missed.ndim),
    )


def _never_stored(runs: Runs, plan: OpPlan) -> Fault | None:
    """What new storage held before shows in the results."""
    poisons, results = (POISON, _FINITE_POISON), [view for view in plan.outputs if view]
    first, second = (runs.values(plan, results, poison) for poison in poisons)
    if all(same_bits(*pair).all() for pair in zip(first, second, strict=True)):
        return None
    unset = []
    for at, stage in dispatches(plan).items():
        for binding, view in zip(stage.shader.bindings, stage.views, strict=True):
            if binding.access == "read" or view.slot < len(runs.arguments.inputs):
                continue
            blank, before, after = (
                [runs.values(plan._replace(stages=plan.stages[:end]), [view], each)[0] for each in poisons]
                for end in (0, at, len(plan.stages))
            )
            if (missed := np.all(list(map(same_bits, blank, after)), 0)).any():
                return _missed(binding.name, missed, "they are never stored", [stage])
            if binding.access == "update" and np.all(list(map(same_bits, blank, before)), 0).any():
                unset.append(f"{_name(stage)}: {binding.name} is read before it is stored")
    return Fault(f"{unset[0]}, and planner.new does not fill it with zeros") if unset else None


def _left_unchanged(runs: Runs, plan: OpPlan) -> Fault | None:
    """Every wrong element of a result is as it would be with no dispatch at all."""
    expected = [want for want in runs.arguments.expected() if want is not None]
    results = [view for view in plan.outputs if view]
    stages = [each._replace(launches=()) if each.shader.module else each for each in plan.stages]
    done, undone = (
        runs.values(x, results, _FINITE_POISON) for x in (plan, plan._replace(stages=tuple(stages)))
    )
    for index, (view, got, idle, want) in enumerate(zip(results, done, undone, expected, strict=False)):
        if got.shape == np.shape(want) and got.size:
            close = 10 * math.sqrt(runs.arguments.op.tolerance(view.dtype))
            typical = np.median(np.abs(np.nan_to_num(np.asarray(want, np.float64))))
            wrong = ~np.isclose(got, want, close, close * typical, equal_nan=True)
            if wrong.any() and same_bits(got, idle)[wrong].all():
                how = "they keep the values that they had"
                return _missed(f"result {index}", wrong, how, list(dispatches(plan).values()))
    return None


def _other_grids(plan: OpPlan) -> Iterator[tuple[Stage, Grid, OpPlan]]:
    """The likely mistakes: a count that is off by one, or by a factor of the workgroup's size."""
    for at, stage in dispatches(plan).items():
        for launch in stage.launches:
            lanes = stage.shader.workgroup
            for axis, count in enumerate(launch.grid):
                for other in dict.fromkeys(
                    (count + 1, count - 1, -(-count // lanes), 2 * count, count * lanes)
                ):
                    if 0 < other != count and math.prod(launch.grid) // count * other <= _MOST_TRIED_GROUPS:
                        changed = with_count(plan, at, axis, other)
                        yield stage, changed.stages[at].launches[0].grid, changed


def _blame_grid(plan: OpPlan, fault: Fault, *checks: ValueCheck) -> Fault | None:
    """A sum that lacks terms, or has some twice, shows no single element to be missed or doubled."""
    for stage, better, changed in _other_grids(plan):
        try:
            for check in checks:
                check(changed)
        except (Fault, Error):
            continue
        grid = stage.launches[0].grid
        verdict = "missed some of the work" if better > grid else "has surplus workgroups"
        return Fault(
            f"{fault}; the grid of {grid_text(grid)} {verdict}, since {grid_text(better)} is right",
            workgroups(grid, better),
        )
    return None
