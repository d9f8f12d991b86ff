"""Measures how far results are from their references."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array

HUGE = 1e30
"""From here on a float stands for an infinity, as in a mask."""
ROUNDING_TOLERANCE = {"matrix": 2e-5, "packed": 5e-4}
"""The NMSE that a schedule may add by rounding its operands, under fast precision."""


class Deviation(NamedTuple):
    subject: str
    nmse: float
    tolerance: float


def complaint(deviations: Iterable[Deviation]) -> str:
    """Names those that pass their tolerance; empty if none does."""
    wrong = [each for each in deviations if not each.nmse <= each.tolerance]
    return "; ".join(f"{subject} has NMSE {error:.1e}, above {most:.0e}" for subject, error, most in wrong)


def error_energy(got: Array, want: Array) -> tuple[float, float]:
    """The sums of squares of the error and of the reference.

    Infinities, NaN and values near the ends of f32 would drown the rest, so they must simply agree.
    """
    got, want = np.asarray(got), np.asarray(want, np.float64)
    # As bytes, since NumPy would take poison for True.
    got = (got.view(np.uint8) if got.dtype == np.bool_ else got).astype(np.float64)
    if got.shape != want.shape:
        return math.inf, 1.0
    usual = np.abs(want) < HUGE
    if (
        not np.allclose(got[~usual], want[~usual], rtol=1e-6, equal_nan=True)
        or not np.isfinite(got[usual]).all()
    ):
        return math.inf, 1.0
    return float(np.square(got[usual] - want[usual]).sum()), float(np.square(want[usual]).sum())


def nmse(got: Array, want: Array) -> float:
    """sum((got - want)^2) / sum(want^2). Against all zeros, anything but zeros is infinitely wrong."""
    error, signal = error_energy(got, want)
    return error / signal if signal else math.inf if error else 0.0
