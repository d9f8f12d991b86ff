"""Sum, mean and argmax, with NumPy's axes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shadegrad.core.arguments import axis_index
from shadegrad.core.cases import Case, Draw, Input, integers, normal
from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, PLAIN, Q8_0, Array
from shadegrad.core.errors import ArgumentError
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.rows import Rows
from shadegrad.ops.frames.sums import add_sum
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

Axes = int | Sequence[int] | None


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over some axes, or all. Floats are added in f32; i32 and bool give i32, which wraps."""
    result: Tensor = SUM.run({"x": x}, axis=_as_option(axis), keepdims=keepdims)
    return result


def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over some axes, or all. i32 and bool give f32."""
    result: Tensor = MEAN.run({"x": x}, axis=_as_option(axis), keepdims=keepdims)
    return result


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The i32 index of the first maximum along an axis, or in the flattened tensor. NaN counts as largest."""
    result: Tensor = ARGMAX.run({"x": x}, axis=axis, keepdims=keepdims)
    return result


def _as_option(axis: Axes) -> Axes:
    return tuple(axis) if isinstance(axis, list | range) else axis


def _axes(axis: Any, ndim: int) -> list[int]:
    if axis is None:
        return list(range(ndim))
    axes = [axis_index(each, ndim, "axis") for each in (axis if isinstance(axis, tuple) else (axis,))]
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"axis is {axis}; name each axis once")
    return axes


def _reduced_shape(shape: Shape, axes: Sequence[int], keepdims: bool) -> Shape:
    if checks.flag("keepdims", keepdims):
        return tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


def _draw_shape(draw: Draw, least: int = 0) -> Shape:
    if draw.flag("long"):
        short = draw.length("short", 12, huge=1 << 8, least=least)
        long = draw.length("length", 20000, huge=1 << 26, least=least)
        return (long, short) if draw.flag("tall") else (short, long)
    return tuple(max(least, n) for n in draw.shape())


class Sum(Op):
    name = "sum"
    aliases: tuple[str, ...] = ("SUM_ROWS", "REPEAT_BACK")
    schedules = SCHEDULES
    saves = {"x": ()}
    averages = False

    def plan(self, planner: Planner, x: View, axis: Any = None, keepdims: bool = False) -> View:
        axes = _axes(axis, x.ndim)
        exact = x.dtype in (I32, BOOL) and not self.averages
        dtype = I32 if exact else x.dtype if x.dtype in FLOATS else F32
        result = planner.new(_reduced_shape(x.shape, axes, keepdims), dtype)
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
        grad = grad.reshape(_reduced_shape(x.shape, _axes(axis, x.ndim), keepdims=True))
        return {"x": grad.broadcast_to(x.shape)}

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
        shape = _draw_shape(draw)
        x = draw.tensor("x", shape, (*PLAIN, Q8_0), normal(2, 1))
        axes = tuple(axis for axis in range(len(shape)) if draw.flag(f"over{axis}"))
        return Case(x=x, axis=draw.choice("axis", (-1, 0, axes, axes, None)), keepdims=draw.flag("keepdims"))


class Mean(Sum):
    name = "mean"
    aliases = ()
    averages = True

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 40, 6, 128)), axis=(1, 3))
        yield Case(x=Input((600, 128)), axis=0)
        yield Case(x=Input((0, 8)), axis=0)


class Argmax(Op):
    name = "argmax"
    schedules = SCHEDULES

    def plan(self, planner: Planner, x: View, axis: int | None = None, keepdims: bool = False) -> View:
        axes = _axes(None if axis is None else axis_index(axis, x.ndim, "axis"), x.ndim)
        if any(x.shape[each] == 0 for each in axes):
            raise ArgumentError(f"x has shape {x.shape}; an empty axis has no maximum")
        result = planner.new(_reduced_shape(x.shape, axes, keepdims), I32)
        others = [each for each in range(x.ndim) if each not in axes]
        rows = reshaped(planner, x, (x.size,)) if axis is None else x.permute([*others, *axes])
        Rows(
            "argmax.wgsl.j2",
            rows.shape,
            {"x": rows},
            row_outputs={"result": reshaped(planner, result, (*rows.shape[:-1], 1))},
            constants={"floats": x.dtype not in (I32, BOOL)},
            needs_column=True,
            flops=3,
            state=I32,
        ).add_to(planner)
        return result

    def reference(self, x: Array, axis: Any = None, keepdims: bool = False) -> Array:
        return np.asarray(x.argmax(axis, keepdims=keepdims))

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((33, 128), fill=integers(-9, -1), note="ties"), axis=-1)
        yield Case(x=Input((1, 262144)), axis=-1, keepdims=True)
        yield Case(x=Input((7, 5, 3), "i32", normal(1e8)), axis=0)

    def perf_cases(self) -> Iterator[Case]:
        for shape in ((1, 262144), (512, 4096)):
            yield Case(x=Input(shape), axis=-1)

    def draw(self, draw: Draw) -> Case:
        x = draw.tensor("x", _draw_shape(draw, least=1), (*PLAIN, Q8_0), normal(9))
        return Case(x=x, axis=draw.choice("axis", (-1, 0, None)), keepdims=draw.flag("keepdims"))


SUM = register(Sum())
MEAN = register(Mean())
ARGMAX = register(Argmax())
