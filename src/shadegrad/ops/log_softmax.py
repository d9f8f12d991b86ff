"""The logarithms of a softmax and of its denominator."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shadegrad.core.arguments import axis_indices
from shadegrad.core.cases import Case, Draw, Input, normal
from shadegrad.core.dtypes import F32, FLOATS, PLAIN, Q8_0, Array, DType
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.ops.frames.axes import (
    Axes,
    as_option,
    as_rows,
    draw_axes,
    draw_shape,
    inverse,
    reduced_shape,
    row_layout,
    spread,
)
from shadegrad.ops.frames.rows import Rows
from shadegrad.ops.softmax import softmax
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_TEMPLATE = "log_softmax.wgsl.j2"


def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) over some axes, or all, without overflow."""
    result: Tensor = LOGSUMEXP.run({"x": x}, axis=as_option(axis), keepdims=keepdims)
    return result


def log_softmax(x: Any, axis: Axes = -1) -> Tensor:
    """x - logsumexp(x). A row of nothing but -inf, whose softmax is zeros, stays -inf."""
    result: Tensor = LOG_SOFTMAX.run({"x": x}, axis=as_option(axis))
    return result


def _float_type(x: View) -> DType:
    return x.dtype if x.dtype in FLOATS else F32


def _new_with_rows(planner: Planner, like: View, axes: Sequence[int]) -> tuple[View, View]:
    """A result, and its `as_rows`. Several axes are stored last, so that they merge."""
    order, shape = row_layout(like.shape, axes)
    if len(axes) > 1:
        result = planner.new(like.permute(order).shape, _float_type(like)).permute(inverse(order))
    else:
        result = planner.new(like.shape, _float_type(like))
    return result, reshaped(planner, result.permute(order), shape)


def _from_peak(x: Array, axis: Any) -> tuple[Array, Array]:
    """The largest finite element, and the logsumexp of the distances from it."""
    peak = np.where(np.isfinite(x), x, -np.inf).max(axis, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    return peak, np.log(np.exp(x - peak).sum(axis, keepdims=True))


def _masked(rng: np.random.Generator, shape: Shape) -> Array:
    """Logits of which some are -inf, among them the whole first row."""
    logits = np.where(rng.random(shape) < 0.2, -math.inf, rng.normal(0, 3, shape))
    logits[:1] = -math.inf
    return logits


def _draw_logits(draw: Draw) -> dict[str, Any]:
    x = draw.tensor("x", draw_shape(draw), (*PLAIN, Q8_0), normal(3))
    masked = draw.flag("masked") and x.dtype in FLOATS
    return {"x": x._replace(fill=_masked, note="masked") if masked else x, "axis": draw_axes(draw, x.shape)}


class LogSumExp(Op):
    name = "logsumexp"
    schedules = SCHEDULES
    saves = {"x": ("x",)}

    def plan(self, planner: Planner, x: View, axis: Any = None, keepdims: bool = False) -> View:
        axes = axis_indices(axis, x.ndim, "axis")
        result = planner.new(reduced_shape(x.shape, axes, keepdims), _float_type(x))
        rows = as_rows(planner, x, axes)
        per_row = {"result": reshaped(planner, result, (*rows.shape[:-1], 1))}
        Rows(_TEMPLATE, rows.shape, {"x": rows}, row_outputs=per_row, flops=5).add_to(planner)
        return result

    def reference(self, x: Array, axis: Any = None, keepdims: bool = False) -> Array:
        total = np.asarray(np.add(*_from_peak(x, axis)))
        return total if keepdims else total.squeeze(tuple(axis_indices(axis, x.ndim, "axis")))

    def gradient(self, grad: Tensor, x: Tensor, axis: Any = None, **_: Any) -> dict[str, Tensor]:
        # exp(x - result) would carry the rounding of a large result into every weight.
        order, shape = row_layout(x.shape, axis_indices(axis, x.ndim, "axis"))
        moved = x.to(F32).permute(order)
        weights = softmax(moved.reshape(shape)).reshape(moved.shape).permute(inverse(order))
        return {"x": weights * spread(grad, x.shape, axis)}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((33, 127), fill=_masked, note="masked"), axis=-1)
        yield Case(x=Input((9, 127), fill=normal(1e4), note="large"), axis=-1, keepdims=True)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 2, 4)), axis=(0, 2))

    def perf_cases(self) -> Iterator[Case]:
        for shape in ((512, 4096), (4, 262144)):
            yield Case(x=Input(shape), axis=-1)

    def draw(self, draw: Draw) -> Case:
        return Case(**_draw_logits(draw), keepdims=draw.flag("keepdims"))


class LogSoftmax(Op):
    name = "log_softmax"
    schedules = SCHEDULES
    saves = {"x": ("result",)}

    def plan(self, planner: Planner, x: View, axis: Any = None) -> View:
        axes = axis_indices(axis, x.ndim, "axis")
        y, rows = _new_with_rows(planner, x, axes)
        Rows(_TEMPLATE, rows.shape, {"x": as_rows(planner, x, axes)}, {"y": rows}, flops=5).add_to(planner)
        return y

    def reference(self, x: Array, axis: Any = None) -> Array:
        peak, rest = _from_peak(x, axis)
        return np.where(rest == -math.inf, rest, np.where(rest == math.inf, math.nan, x - peak - rest))

    def gradient(self, grad: Tensor, result: Tensor, axis: Any = None, **_: Any) -> dict[str, Tensor]:
        return {"x": BACKWARD.run({"grad": grad, "y": result}, axis=axis)}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((33, 127), fill=_masked, note="masked"), axis=-1)
        yield Case(x=Input((2, 100_000), fill=normal(3, 1e6), note="large"), axis=-1)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 2, 4)), axis=(0, 2))

    perf_cases = LogSumExp.perf_cases

    def draw(self, draw: Draw) -> Case:
        return Case(**_draw_logits(draw))


class LogSoftmaxBackward(Op):
    name = "log_softmax_backward"
    backward_of = ("log_softmax",)
    schedules = SCHEDULES

    def plan(self, planner: Planner, grad: View, y: View, axis: Any = None) -> View:
        checks.typed("grad", grad)
        checks.typed("y", y)
        checks.shaped("grad", grad, y.shape, "the shape of y")
        axes = axis_indices(axis, y.ndim, "axis")
        dx, rows = _new_with_rows(planner, y, axes)
        inputs = {"grad": as_rows(planner, grad, axes), "y": as_rows(planner, y, axes)}
        Rows("log_softmax_backward.wgsl.j2", rows.shape, inputs, {"dx": rows}, flops=5).add_to(planner)
        return dx

    def reference(self, grad: Array, y: Array, axis: Any = None) -> Array:
        return np.asarray(grad - np.exp(y) * grad.sum(axis, keepdims=True))

    def cases(self) -> Iterator[Case]:
        yield Case(grad=Input((5, 12)), y=Input((5, 12), fill=normal(1, -3)), axis=-1)

    def draw(self, draw: Draw) -> Case:
        shape = draw_shape(draw)
        y = draw.tensor("y", shape, FLOATS, normal(1, -5))
        return Case(grad=draw.tensor("grad", shape), y=y, axis=draw_axes(draw, shape))


LOGSUMEXP = register(LogSumExp())
LOG_SOFTMAX = register(LogSoftmax())
BACKWARD = register(LogSoftmaxBackward())
