"""Reads the integers, axes and shapes that users give."""

import operator
from typing import Any

import numpy as np

from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.view import MAX_AXES, Shape


def integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        shown = f"an array of shape {shape}" if (shape := getattr(value, "shape", ())) else repr(value)
        raise ArgumentTypeError(f"{what} is {shown}; give an integer")
    return operator.index(value)


def axis_index(axis: Any, ndim: int, what: str, of: str = "the tensor") -> int:
    if not -ndim <= integer(axis, what) < ndim:
        raise ArgumentError(f"{what} is {axis}, but {of} has {ndim} axes")
    return int(axis) % ndim


def axis_indices(axis: Any, ndim: int, what: str) -> list[int]:
    """For one axis, several, or None for all."""
    if axis is None:
        return list(range(ndim))
    axes = [axis_index(each, ndim, what) for each in (axis if isinstance(axis, tuple | list) else (axis,))]
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"{what} is {axis}; name each axis once")
    return axes


def as_shape(given: Any, op: str) -> Shape:
    lengths = given if isinstance(given, tuple | list) else (given,)
    if len(lengths) > MAX_AXES:
        raise ArgumentError(f"{op}: got {len(lengths)} axes; the limit is {MAX_AXES}")
    return tuple([integer(length, f"{op}: a length") for length in lengths])
