"""Finds workgroups that a dispatch did not need.

A grid has a surplus if a smaller one gives the same bits, and touches the same elements. The second condition
spares a workgroup that had work and happened to change nothing, as in a ReLU in place or an atomic maximum.
"""

import math
from bisect import bisect_left
from functools import cached_property

import numpy as np

from shadegrad.core.dtypes import BOOL, I32, Array
from shadegrad.core.errors import Error
from shadegrad.core.limits import UNLIMITED
from shadegrad.core.planner import OpPlan
from shadegrad.testing.arguments import Arguments, plan_case
from shadegrad.testing.dispatches.runs import Runs, dispatches, grid_text, same_bits, with_count
from shadegrad.testing.fuzz.choices import Chooser
from shadegrad.testing.fuzz.picture import workgroups
from shadegrad.testing.guarded import Fault


class _Dispatch:
    """One dispatch of one case."""

    def __init__(self, runs: Runs, plan: OpPlan, at: int) -> None:
        self.runs, self._plan, self._at, self.stage = runs, plan, at, plan.stages[at]
        assert self.stage.shader.module
        self.module, self.grid = self.stage.shader.module, self.stage.launches[0].grid
        self._steering = [
            view.dtype in (I32, BOOL) and buffer.access != "write"
            for view, buffer in zip(self.stage.views, self.module.buffers, strict=True)
        ]

    def _stored(self, plan: OpPlan) -> list[Array]:
        pairs = zip(self.stage.views, self.stage.shader.writable, strict=True)
        written = [view for view, writable in pairs if writable]
        return self.runs.values(plan._replace(stages=plan.stages[: self._at + 1]), written)

    def _touched(self, plan: OpPlan) -> Array:
        """With how often integers were read: they may be ids or counts that tell a workgroup to stop."""
        header, bits = self.runs.record(plan, self._at, "touches")
        return np.concatenate([header[self._steering, 0], bits])

    @cached_property
    def _all_stored(self) -> list[Array]:
        return self._stored(self._plan)

    @cached_property
    def _all_touched(self) -> Array:
        return self._touched(self._plan)

    def _suffices(self, axis: int, count: int) -> bool:
        smaller = with_count(self._plan, self._at, axis, count)
        pairs = zip(self._stored(smaller), self._all_stored, strict=True)
        return all(same_bits(*pair).all() for pair in pairs) and np.array_equal(
            self._touched(smaller), self._all_touched
        )

    def needed(self, axis: int) -> int:
        """The fewest workgroups on an axis that do as well. No host is blamed for launching one."""
        count = self.grid[axis]
        if count == 1 or not self._suffices(axis, count - 1):
            return count
        return 1 + bisect_left(range(1, count - 1), True, key=lambda fewer: self._suffices(axis, fewer))

    @property
    def may_be_told_to_stop(self) -> bool:
        """It reads an integer outside the arrays that are watched, such as a count of rows."""
        pairs = zip(self.module.buffers, self._steering, strict=True)
        return any(
            steers and buffer.access == "read" and any(not x.tail or x.tail[0] for x in buffer.types)
            for buffer, steers in pairs
        )

    def at_other_sizes(self) -> list["_Dispatch"]:
        """In the smallest and the largest case that the op draws."""
        op, device, found = self.runs.arguments.op, self.runs.device, []
        rank = sum(each.shader.module == self.module for each in self._plan.stages[: self._at])
        for least in (1, UNLIMITED):
            case = op.draw(Chooser(least=least))
            try:
                plan = plan_case(op, case, device.limits, None)
            except Error:
                continue
            alike = [at for at, each in dispatches(plan).items() if each.shader.module == self.module]
            runs = Runs(device, Arguments(op, case))
            found += [_Dispatch(runs, plan, at) for at in alike[rank : rank + 1] if plan.stages[at].launches]
        return found


def _is_fixed(dispatch: _Dispatch, axis: int, needed: int) -> bool:
    """Whether the host launches a fixed count that the work fills more or less, like a folded grid's rows."""
    others = dispatch.at_other_sizes()
    return all(each.grid[axis] == dispatch.grid[axis] for each in others) and any(
        each.needed(axis) != needed for each in others
    )


def check_surplus(runs: Runs, plan: OpPlan, at: int) -> None:
    dispatch = _Dispatch(runs, plan, at)
    if dispatch.may_be_told_to_stop or any(view.size == 0 for view in dispatch.stage.views):
        return
    grid, adapts = dispatch.grid, dispatch.module.reads_grid
    axes = [axis for axis, count in enumerate(grid) if count > 1]
    # A shader that reads the grid may fold it, and then only whole rows can be surplus.
    for axis in axes[-1:] if adapts else axes:
        needed = dispatch.needed(axis)
        # One workgroup can do all the work of a grid-stride loop.
        if needed == grid[axis] or (adapts and needed == 1) or _is_fixed(dispatch, axis, needed):
            continue
        smaller = with_count(plan, at, axis, needed).stages[at].launches[0].grid
        raise Fault(
            f"{dispatch.module.name}: {math.prod(grid) - math.prod(smaller)} of {math.prod(grid)} workgroups "
            f"are surplus: a grid of {grid_text(smaller)} gives the same bits as {grid_text(grid)}",
            workgroups(grid, smaller),
        )
