"""Cumulative sums, by reduce-then-scan.

A long axis is cut into blocks. Their totals are scanned likewise, and each block is then scanned from
the total of those before it. No workgroup waits for another, which neither API would promise to allow.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.arguments import axis_index
from shadegrad.core.cases import Case, Draw, Input, normal
from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, PLAIN, Q8_0, Array
from shadegrad.core.kernel import Kernel, Tiling, read, write
from shadegrad.core.planner import Planner
from shadegrad.core.splitting import LayoutError
from shadegrad.core.view import View, merge_axes
from shadegrad.ops import checks
from shadegrad.ops.copy import COPY, add_copy, reshaped
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.axes import draw_shape
from shadegrad.ops.frames.sums import FEWEST_COLUMNS, add_sum
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_WORKGROUP = 128
_RUN = 16
"""Along memory, a lane scans this many elements by itself, so that a team's barriers come seldom."""
_COLUMN_BLOCK = 64
"""Across memory, a lane walks down this many elements of four columns."""


def cumsum(x: Any, axis: int | None = None) -> Tensor:
    """The running sums along an axis, or of the flattened tensor. i32 and bool give i32, which wraps."""
    result: Tensor = CUMSUM.run({"x": x}, axis=axis)
    return result


def _along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def _scan(planner: Planner, x: View, result: View, axis: int) -> None:
    """`x` is not empty. `axis` is the last, or the one before columns."""
    length, block = x.shape[axis], _WORKGROUP * _RUN if axis == x.ndim - 1 else _COLUMN_BLOCK
    if length <= block:
        _scan_blocks(planner, x, result, None, axis)
        return
    count, state = length // block, I32 if result.dtype == I32 else F32
    body, tail = _along(axis, slice(count * block)), _along(axis, slice(count * block, None))
    blocks, scanned = (view.index(body).unflatten(axis, count, block) for view in (x, result))
    totals, carries = (
        planner.new((*x.shape[:axis], n, *x.shape[axis + 1 :]), state) for n in (count, count + 1)
    )
    add_sum(planner, blocks, [axis + 1], totals)
    add_fill(planner, carries.index(_along(axis, 0)), 0)
    _scan(planner, totals, carries.index(_along(axis, slice(1, None))), axis)
    _scan_blocks(
        planner, blocks, scanned, carries.index(_along(axis, slice(count))).insert(axis + 1), axis + 1
    )
    if length % block:
        _scan_blocks(
            planner, x.index(tail), result.index(tail), carries.index(_along(axis, slice(count, None))), axis
        )


def _scan_blocks(planner: Planner, x: View, result: View, carry: View | None, axis: int) -> None:
    """`carry` has the length 1 on `axis`."""
    try:
        planner.add(_kernel(x, result, carry, axis))
    except LayoutError:
        # A block is never cut, so one that no binding holds passes through storage in which it is contiguous.
        x, result = x.transpose(axis, -1), result.transpose(axis, -1)
        source = COPY.plan(planner, x, dtype=F32 if x.dtype.quantized else None)
        scanned = planner.new(result.shape, result.dtype)
        planner.add(_kernel(source, scanned, carry.transpose(axis, -1) if carry else None, x.ndim - 1))
        add_copy(planner, scanned, result)


def _kernel(x: View, result: View, carry: View | None, axis: int) -> Kernel:
    named, inner = {"x": x, "result": result, **({"carry": carry} if carry else {})}, x.ndim - axis
    views = dict(
        zip(named, (view.pad(inner + 1) for view in merge_axes(list(named.values()), inner)), strict=True)
    )
    axes = "... rows terms" if inner == 1 else "... rows terms cols"
    operands = {
        name: (write if name == "result" else read)(view, axes, vector=name != "carry" or inner == 2)
        for name, view in views.items()
    }
    if inner == 1:
        team = next(lanes for lanes in (2, 16, _WORKGROUP) if x.shape[-1] <= lanes * _RUN)
        kind = I32 if result.dtype == I32 else F32
        tiling = Tiling(_WORKGROUP, {"rows": _WORKGROUP // team}, {"totals": (str(kind), 2 * _WORKGROUP)})
        return Kernel(
            "cumsum/rows.wgsl.j2", tiling, operands, None, {"TEAM": team, "RUN": _RUN}, flops=4 * x.size
        )
    across = _WORKGROUP if x.shape[-1] >= 2 * _WORKGROUP else 8
    tiling = Tiling(_WORKGROUP, {"rows": _WORKGROUP // across, "cols": 4 * across})
    return Kernel("cumsum/columns.wgsl.j2", tiling, operands, None, {"ACROSS": across}, flops=x.size)


class Cumsum(Op):
    name = "cumsum"
    saves = {"x": ()}

    def plan(self, planner: Planner, x: View, axis: int | None = None, reverse: bool = False) -> View:
        """With `reverse` the sums run from the end."""
        if axis is None or not x.ndim:
            x = reshaped(planner, x, (x.size,))
        axis = axis_index(0 if axis is None else axis, x.ndim, "axis")
        result = planner.new(
            x.shape, I32 if x.dtype in (I32, BOOL) else x.dtype if x.dtype in FLOATS else F32
        )
        if x.size:
            order = [*range(axis), *range(axis + 1, x.ndim), axis]
            direction = ..., slice(None, None, -1 if checks.flag("reverse", reverse) else 1)
            source, target = merge_axes(
                [view.permute(order).index(direction) for view in (x, result)], keep=1
            )
            if source.ndim > 1 and target.strides[-2] == 1 and source.shape[-2] >= FEWEST_COLUMNS:
                _scan(planner, source.transpose(-2, -1), target.transpose(-2, -1), source.ndim - 2)
            else:
                _scan(planner, source, target, source.ndim - 1)
        return result

    def reference(self, x: Array, axis: int | None = None, reverse: bool = False) -> Array:
        x, axis = (x.reshape(-1), 0) if axis is None or not x.ndim else (x, axis)
        sums = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
        return sums if x.dtype.kind == "f" else sums.astype(np.int32)

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], x: View, axis: int | None = None, reverse: bool = False
    ) -> dict[str, Tensor]:
        return {"x": self.run({"x": grad}, axis=axis, reverse=not reverse).reshape(x.shape)}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 5001), fill=normal(1, 1)), axis=-1)
        yield Case(x=Input((150, 12), "i32", normal(1e8)), axis=0)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 7)), axis=-1)

    def perf_cases(self) -> Iterator[Case]:
        for axis in (0, 1, None):
            yield Case(x=Input((512, 4096)), axis=axis)

    def draw(self, draw: Draw) -> Case:
        # With a mean of 1, the longest sums would pass the range of f16.
        x = draw.tensor("x", draw_shape(draw), (*PLAIN, Q8_0), normal(2, 0.1))
        return Case(x=x, axis=draw.choice("axis", (-1, 0, -2, None)), reverse=draw.flag("reverse"))


CUMSUM = register(Cumsum())
