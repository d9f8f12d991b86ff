"""Sum and mean, with NumPy's axes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.arguments import axis_indices
from shadegrad.core.cases import Case, Draw, Input, integers, normal
from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, PLAIN, Q8_0, Array
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.axes import Axes, as_option, draw_axes, draw_shape, reduced_shape, spread
from shadegrad.ops.frames.sums import add_sum
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over some axes, or all. Floats are added in f32; i32 and bool give i32, which wraps."""
    result: Tensor = SUM.run({"x": x}, axis=as_option(axis), keepdims=keepdims)
    return result


def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over some axes, or all. i32 and bool give f32."""
    result: Tensor = MEAN.run({"x": x}, axis=as_option(axis), keepdims=keepdims)
    return result


class Sum(Op):
    name = "sum"
    aliases: tuple[str, ...] = ("SUM_ROWS", "REPEAT_BACK")
    schedules = SCHEDULES
    saves = {"x": ()}
    averages = False

    def plan(self, planner: Planner, x: View, axis: Any = None, keepdims: bool = False) -> View:
        axes = axis_indices(axis, x.ndim, "axis")
        exact = x.dtype in (I32, BOOL) and not self.averages
        dtype = I32 if exact else x.dtype if x.dtype in FLOATS else F32
        result = planner.new(reduced_shape(x.shape, axes, keepdims), dtype)
        if x.size:
            add_sum(planner, x, axes, result, float(x.size // result.size if self.averages else 1))
        else:
            add_fill(planner, result, math.nan if self.averages else 0)
        return result

    def reference(self, x: Array, axis: Any = None, keepdims: bool = False) -> Array:
        total = np.asarray(x.sum(axis, keepdims=keepdims))
        if self.averages:
            return np.asarray(total / (x.size // max(1, total.size)))
        return total if x.dtype.kind == "f" else total.astype(np.int32)

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], x: View, axis: Any = None, keepdims: bool = False
    ) -> dict[str, Tensor]:
        if self.averages and x.size:
            grad = grad / (x.size // grad.size)
        return {"x": spread(grad, x.shape, axis).broadcast_to(x.shape)}

    def cases(self) -> Iterator[Case]:
        steady = normal(0, 0.1)
        yield Case(x=Input((3, 40, 6, 128)), axis=(1, 3), keepdims=True)
        yield Case(x=Input((20000, 128), fill=steady, note="equal"), axis=0)
        yield Case(x=Input((2, 500_000), fill=steady, note="equal"))
        yield Case(x=Input((70, 33), "i32", normal(1e8), "offset"), axis=0)
        yield Case(x=Input((9, 67), "bool", integers(0, 1)), axis=-1)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 4, 8)), axis=(0, 2))

    def perf_cases(self) -> Iterator[Case]:
        for axis in (0, 1, None):
            yield Case(x=Input((512, 4096)), axis=axis)

    def draw(self, draw: Draw) -> Case:
        shape = draw_shape(draw)
        x = draw.tensor("x", shape, (*PLAIN, Q8_0), normal(2, 1))
        return Case(x=x, axis=draw_axes(draw, shape), keepdims=draw.flag("keepdims"))


class Mean(Sum):
    name = "mean"
    aliases = ()
    averages = True

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 40, 6, 128)), axis=(1, 3))
        yield Case(x=Input((600, 128)), axis=0)
        yield Case(x=Input((0, 8)), axis=0)


SUM = register(Sum())
MEAN = register(Mean())
