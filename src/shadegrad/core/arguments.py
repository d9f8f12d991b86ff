"""Reads the integers, axes and shapes that users give."""

import operator
from typing import Any

import numpy as np

from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.view import MAX_AXES, Shape


def integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ArgumentTypeError(f"{what} is {value!r}; give an integer")
    return operator.index(value)


def axis_index(axis: Any, ndim: int, what: str) -> int:
    if not -ndim <= integer(axis, what) < ndim:
        raise ArgumentError(f"{what} is {axis}, but the tensor has {ndim} axes")
    return int(axis) % ndim


def as_shape(given: Any, op: str) -> Shape:
    lengths = given if isinstance(given, tuple | list) else (given,)
    if len(lengths) > MAX_AXES:
        raise ArgumentError(f"{op}: got {len(lengths)} axes; the limit is {MAX_AXES}")
    return tuple([integer(length, f"{op}: a length") for length in lengths])
