"""Rows rounded to f16, each with a power of two of its own: the form in which tensor cores take them."""

from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import F16, Array
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops.frames.rows import Rows

TEMPLATE = "matmul/to_halves.wgsl.j2"


class Halves(NamedTuple):
    """It stands for values * units. The largest of a row's values is between 2^14 and 2^15."""

    values: View
    units: View
    """[..., 1]"""


def new_halves(planner: Planner, shape: Shape) -> Halves:
    return Halves(planner.new(shape, F16), planner.new((*shape[:-1], 1)))


def add_halves(planner: Planner, x: View, present: View | None = None) -> Halves:
    """Leaves out the rows for which `present` is negative."""
    halves = new_halves(planner, x.shape)
    outputs, per_row = {"halves": halves.values}, {"units": halves.units}
    Rows(TEMPLATE, x.shape, {"x": x}, outputs, row_outputs=per_row, present=present).add_to(planner)
    return halves


def reference(x: Array, margin: float = 1.0, least: float = 2.0**-112) -> tuple[Array, Array]:
    """The values, not yet rounded, and the units for a row's peak times `margin`, or for `least`."""
    peaks = np.maximum(np.abs(x).max(-1, keepdims=True, initial=0) * margin, least)
    units = np.ldexp(1.0, np.frexp(peaks)[1] - 15)
    return x / units, units
