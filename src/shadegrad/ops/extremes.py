"""Maxima and minima, their indices, and `any` and `all`, which are the same of truth values."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shadegrad.core.arguments import axis_index, axis_indices
from shadegrad.core.cases import Case, Draw, Input, integers, normal
from shadegrad.core.dtypes import BOOL, I32, PLAIN, Q8_0, Array
from shadegrad.core.errors import ArgumentError
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops.copy import COPY, reshaped
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.axes import Axes, as_option, as_rows, draw_axes, draw_shape, reduced_shape, spread
from shadegrad.ops.frames.rows import Rows
from shadegrad.ops.frames.sums import add_sum
from shadegrad.ops.promotion import common_type
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor


def max(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element over some axes, or all; NaN if any is. Ties share the gradient evenly."""
    return _reduce("max", x, axis, keepdims)


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The i32 index of the first maximum, or the first NaN, along an axis or in the flattened tensor."""
    return _reduce("argmax", x, axis, keepdims)


def min(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element over some axes, or all; NaN if any is. Ties share the gradient evenly."""
    return _reduce("min", x, axis, keepdims)


def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The i32 index of the first minimum, or the first NaN, along an axis or in the flattened tensor."""
    return _reduce("argmin", x, axis, keepdims)


def any(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any element over some axes, or all, is other than zero."""
    return _reduce("any", x, axis, keepdims)


def all(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element over some axes, or all, is other than zero."""
    return _reduce("all", x, axis, keepdims)


def _reduce(name: str, x: Any, axis: Axes, keepdims: bool) -> Tensor:
    result: Tensor = _OPS[name].run({"x": x}, axis=as_option(axis), keepdims=keepdims)
    return result


def _refuse_empty(x: View, axes: Sequence[int], fold: str) -> None:
    if 0 in [x.shape[each] for each in axes]:
        raise ArgumentError(f"x has shape {x.shape}; an empty axis has no {fold}imum")


class _Reduction(Op):
    schedules = SCHEDULES

    def __init__(self, name: str, fold: str) -> None:
        self.name, self._fold = name, fold

    def reference(self, x: Array, axis: Any = None, keepdims: bool = False) -> Array:
        return np.asarray(getattr(x, self.name)(axis, keepdims=keepdims))


class Extreme(_Reduction):
    saves = {"x": ("x", "result")}

    def plan(self, planner: Planner, x: View, axis: Any = None, keepdims: bool = False) -> View:
        axes = axis_indices(axis, x.ndim, "axis")
        _refuse_empty(x, axes, self._fold)
        result = planner.new(reduced_shape(x.shape, axes, keepdims), common_type(x))
        if x.size:
            add_sum(planner, x, axes, result, fold=self._fold)
        return result

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], x: Tensor, result: Tensor, axis: Any = None, **_: Any
    ) -> dict[str, Tensor]:
        # Nothing equals a NaN, so its row gets 0 * inf, which is NaN as in PyTorch.
        ties = x == spread(result, x.shape, axis)
        return {"x": ties * (spread(grad, x.shape, axis) / ties.sum(axis, keepdims=True))}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((33, 127), fill=normal(1, -9 if self._fold == "max" else 9)), axis=-1)
        yield Case(x=Input((3000, 16), "i32", normal(1e8)), axis=0, keepdims=True)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 8)), axis=-1)

    def perf_cases(self) -> Iterator[Case]:
        for axis in (0, 1, None):
            yield Case(x=Input((512, 4096)), axis=axis)

    def draw(self, draw: Draw) -> Case:
        x = draw.tensor("x", draw_shape(draw, least=1), (*PLAIN, Q8_0), normal(9))
        return Case(x=x, axis=draw_axes(draw, x.shape), keepdims=draw.flag("keepdims"))


class Truth(_Reduction):
    def plan(self, planner: Planner, x: View, axis: Any = None, keepdims: bool = False) -> View:
        axes = axis_indices(axis, x.ndim, "axis")
        result = planner.new(reduced_shape(x.shape, axes, keepdims), BOOL)
        if x.size:
            flags = x if x.dtype == BOOL else COPY.plan(planner, x, dtype=BOOL)
            add_sum(planner, flags, axes, result, fold=self._fold)
        else:
            add_fill(planner, result, self.name == "all")
        return result

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((40, 3), "bool", integers(0, 1)), axis=-1)

    def draw(self, draw: Draw) -> Case:
        # So few that both answers come up on long axes too.
        odd = draw.choice("odd", (0.3, 0.001))
        x = draw.tensor(
            "x", draw_shape(draw), PLAIN, lambda rng, shape: (rng.random(shape) < odd) == (self.name == "any")
        )
        return Case(x=x, axis=draw_axes(draw, x.shape), keepdims=draw.flag("keepdims"))


class ArgExtreme(_Reduction):
    def plan(self, planner: Planner, x: View, axis: int | None = None, keepdims: bool = False) -> View:
        axes = list(range(x.ndim)) if axis is None else [axis_index(axis, x.ndim, "axis")]
        _refuse_empty(x, axes, self._fold)
        result = planner.new(reduced_shape(x.shape, axes, keepdims), I32)
        rows = as_rows(planner, x, axes)
        Rows(
            "argmax.wgsl.j2",
            rows.shape,
            {"x": rows},
            row_outputs={"result": reshaped(planner, result, (*rows.shape[:-1], 1))},
            constants={"floats": x.dtype not in (I32, BOOL), "largest": self._fold == "max"},
            needs_column=True,
            flops=3,
            state=I32,
        ).add_to(planner)
        return result

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((33, 128), fill=integers(-9, -1), note="ties"), axis=-1)
        if self._fold == "max":
            yield Case(x=Input((1, 262144)), axis=-1, keepdims=True)
        yield Case(x=Input((7, 5, 3), "i32", normal(1e8)), axis=0)

    def perf_cases(self) -> Iterator[Case]:
        for shape in ((1, 262144), (512, 4096)):
            yield Case(x=Input(shape), axis=-1)

    def draw(self, draw: Draw) -> Case:
        x = draw.tensor("x", draw_shape(draw, least=1), (*PLAIN, Q8_0), normal(9))
        return Case(x=x, axis=draw.choice("axis", (-1, 0, None)), keepdims=draw.flag("keepdims"))


_OPS = {
    name: register(kind(name, fold))
    for kind, names in ((Extreme, "max min"), (ArgExtreme, "argmax argmin"), (Truth, "any all"))
    for name, fold in zip(names.split(), ("max", "min"), strict=True)
}
