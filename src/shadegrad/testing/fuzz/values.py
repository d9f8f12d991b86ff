"""Layer 3: the uninstrumented kernels' values against the reference, with poison and guard bands."""

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.planner import OpPlan
from shadegrad.runtime.device import Device
from shadegrad.testing.arguments import Arguments, as_stored
from shadegrad.testing.compare import Deviation, complaint, error_energy, nmse
from shadegrad.testing.fuzz.picture import coverage
from shadegrad.testing.guarded import Fault, Output, run_beside_reference

_ROUNDINGS = 32
"""How many f32 roundings of its inputs a sound kernel's own may add up to."""


def check_values(device: Device, plan: OpPlan, arguments: Arguments, rounding: float = 0.0) -> None:
    """`rounding` is the NMSE that the schedule may add by rounding its operands."""
    for index, got, want in run_beside_reference(device, plan, arguments):
        error, signal = error_energy(got.values, want)
        tolerance = arguments.op.tolerance(got.dtype) + rounding
        if error > tolerance * signal and error > tolerance * signal + _unavoidable(
            arguments, index, got, want, rounding
        ):
            stored = ~np.isnan(got.values.astype(np.float64)) | np.isnan(want)
            axes = [f"axis {axis}" for axis in range(stored.ndim)]
            picture = "" if stored.all() else coverage(stored.astype(np.int8), axes, [1] * stored.ndim)
            raise Fault(complaint([Deviation(f"result {index}", nmse(got.values, want), tolerance)]), picture)


def _unavoidable(arguments: Arguments, index: int, got: Output, want: Array, rounding: float) -> float:
    """The error that no f32 kernel escapes, which NMSE blows up when a drawn result is next to zero.

    It is what storing the result loses, plus how far the reference moves when its inputs are rounded.
    """
    if got.dtype.numpy.kind in "ib" or got.dtype.quantized:
        return 0.0
    rng = np.random.default_rng(0)
    floats = {name: values for name, values in arguments.arrays.items() if values.dtype.kind == "f"}
    # A rounding of this size, made as often as is allowed below, has the schedule's NMSE.
    step, moves = max(2.0**-24, (3 * rounding) ** 0.5 / _ROUNDINGS), []
    for _ in range(4):
        nudged = {
            name: values * (1 + step * rng.uniform(-1, 1, values.shape)) for name, values in floats.items()
        }
        # The lowest float stands for "hidden", not for a rounded number.
        nudged = {
            name: np.where(np.abs(floats[name]) < 1e30, values, floats[name])
            for name, values in nudged.items()
        }
        moves.append(error_energy(arguments.expected(nudged)[index], want)[0])
    lost = 2 * error_energy(as_stored(np.asarray(want), got.dtype), want)[0] + _ROUNDINGS**2 * max(moves)
    return lost if np.isfinite(lost) else 0.0
