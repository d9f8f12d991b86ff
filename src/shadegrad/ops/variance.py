"""Variance and standard deviation, in one pass."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.arguments import axis_indices
from shadegrad.core.cases import Case, Draw, Input, normal
from shadegrad.core.dtypes import F32, FLOATS, PLAIN, Q8_0, Array
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.axes import Axes, as_option, as_rows, draw_axes, draw_shape, reduced_shape, spread
from shadegrad.ops.frames.rows import Rows
from shadegrad.ops.select import where
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor


def var(x: Any, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    """The squared deviations from the mean over some axes, or all, summed and divided by `n - ddof`."""
    result: Tensor = VAR.run({"x": x}, axis=as_option(axis), keepdims=keepdims, ddof=ddof)
    return result


def std(x: Any, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    """The square root of `var`."""
    result: Tensor = STD.run({"x": x}, axis=as_option(axis), keepdims=keepdims, ddof=ddof)
    return result


def _divisor(shape: Shape, axis: Any, ddof: float) -> float:
    count = math.prod(shape[each] for each in axis_indices(axis, len(shape), "axis"))
    return max(0.0, count - checks.number("ddof", ddof))


class Variance(Op):
    schedules = SCHEDULES

    def __init__(self, name: str) -> None:
        self.name, self._root = name, name == "std"
        self.saves = {"x": ("x", "result") if self._root else ("x",)}

    def plan(
        self, planner: Planner, x: View, axis: Any = None, keepdims: bool = False, ddof: float = 0
    ) -> View:
        axes, divisor = axis_indices(axis, x.ndim, "axis"), _divisor(x.shape, axis, ddof)
        result = planner.new(reduced_shape(x.shape, axes, keepdims), x.dtype if x.dtype in FLOATS else F32)
        if not x.size:
            add_fill(planner, result, 0 if divisor else math.nan)
            return result
        rows = as_rows(planner, x, axes)
        Rows(
            "variance.wgsl.j2",
            rows.shape,
            {"x": rows},
            row_inputs={"pivot": rows.index((..., slice(1)))},
            row_outputs={"result": reshaped(planner, result, (*rows.shape[:-1], 1))},
            params={"divisor": divisor, "root": self._root},
            flops=8,
        ).add_to(planner)
        return result

    def reference(self, x: Array, axis: Any = None, keepdims: bool = False, ddof: float = 0) -> Array:
        mean = x.sum(axis, keepdims=True) / np.float64(_divisor(x.shape, axis, 0))
        variance = np.square(x - mean).sum(axis, keepdims=keepdims) / _divisor(x.shape, axis, ddof)
        return np.asarray(np.sqrt(variance) if self._root else variance)

    def gradient(
        self, grad: Tensor, x: Tensor, result: Any = None, axis: Any = None, ddof: float = 0, **_: Any
    ) -> dict[str, Tensor]:
        # From the first element, since the mean itself would be rounded by more than small deviations are.
        axes = axis_indices(axis, x.ndim, "axis")
        pivot = x[tuple([slice(1 if each in axes else None) for each in range(x.ndim)])]
        shifted, grad = x - pivot.to(F32), grad.to(F32)
        # As in PyTorch, the standard deviation has the gradient 0 where it is 0.
        factor = where(result == 0, 0, grad / result) if self._root else grad * 2
        factor = spread(factor / _divisor(x.shape, axis, ddof), x.shape, axis)
        return {"x": (shifted - shifted.mean(axis, keepdims=True)) * factor}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((33, 127), fill=normal(1, 1e6), note="offset"), axis=-1, ddof=1)
        if not self._root:
            yield Case(x=Input((2, 100_000), "i32", normal(3, 2e9), note="offset"))

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 8)), axis=-1, ddof=1)

    def perf_cases(self) -> Iterator[Case]:
        for axis in (0, 1, None):
            yield Case(x=Input((512, 4096)), axis=axis)

    def draw(self, draw: Draw) -> Case:
        x = draw.tensor("x", draw_shape(draw), (*PLAIN, Q8_0), normal(2, 1))
        axis, ddof = draw_axes(draw, x.shape), draw.choice("ddof", (0, 1))
        return Case(x=x, axis=axis, keepdims=draw.flag("keepdims"), ddof=ddof)


VAR = register(Variance("var"))
STD = register(Variance("std"))
