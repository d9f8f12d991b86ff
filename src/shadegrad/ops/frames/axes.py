"""What the reductions share: NumPy's `axis` and `keepdims`, and the shapes that the fuzzer tries."""

import math
from collections.abc import Sequence
from typing import Any

from shadegrad.core.arguments import axis_indices
from shadegrad.core.cases import Draw
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.runtime.tensor import Tensor

Axes = int | Sequence[int] | None


def as_option(axis: Axes) -> Axes:
    return tuple(axis) if isinstance(axis, list | range) else axis


def reduced_shape(shape: Shape, axes: Sequence[int], keepdims: bool) -> Shape:
    if checks.flag("keepdims", keepdims):
        return tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


def spread(reduced: Tensor, shape: Shape, axis: Any) -> Tensor:
    """A reduction's result, or its gradient, as `keepdims` gives it for an input of `shape`."""
    return reduced.reshape(reduced_shape(shape, axis_indices(axis, len(shape), "axis"), keepdims=True))


def row_layout(shape: Shape, axes: Sequence[int]) -> tuple[list[int], Shape]:
    """The permutation that puts `axes` last, and the shape in which they are then one."""
    others = [axis for axis in range(len(shape)) if axis not in axes]
    return [*others, *sorted(axes)], (*[shape[i] for i in others], math.prod(shape[i] for i in axes))


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def as_rows(planner: Planner, x: View, axes: Sequence[int]) -> View:
    """With `axes` as one last axis. It takes a copy if their strides do not merge."""
    order, shape = row_layout(x.shape, axes)
    return reshaped(planner, x.permute(order), shape)


def draw_shape(draw: Draw, least: int = 0) -> Shape:
    if draw.flag("long"):
        short = draw.length("short", 12, huge=1 << 8, least=least)
        long = draw.length("length", 20000, huge=1 << 26, least=least)
        return (long, short) if draw.flag("tall") else (short, long)
    return tuple(max(least, n) for n in draw.shape())


def draw_axes(draw: Draw, shape: Shape) -> Axes:
    axes = tuple(axis for axis in range(len(shape)) if draw.flag(f"over{axis}"))
    return draw.choice("axis", (-1, 0, axes, axes, None))
