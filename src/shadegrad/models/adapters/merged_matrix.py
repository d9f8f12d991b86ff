"""A matrix with its update added, a few rows at a time, and what rounding leaves of the update."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shadegrad.core.dtypes import F16, F32, Array, DType
from shadegrad.core.errors import ModelError
from shadegrad.models.adapters.low_rank import Update
from shadegrad.models.formats.conversion import decode_rows, encode_rows, row_runs
from shadegrad.models.formats.tensors import Stored

_F16_ERROR = 0.25
"""The most rounding error, as a share of the update's norm, at which f16 counts as keeping it."""


@dataclass
class Fidelity:
    """Compares the change that a file holds with the adapter's, over all the weights that are added."""

    wanted_squares: float = 0.0
    error_squares: float = 0.0
    overlap: float = 0.0

    def add(self, wanted: Array, held: Array) -> None:
        error = held - wanted
        self.wanted_squares += float(np.vdot(wanted, wanted))
        self.error_squares += float(np.vdot(error, error))
        self.overlap += float(np.vdot(held, wanted))

    @property
    def kept(self) -> float:
        """The share that is left in the adapter's direction. Rounding to the base's own grid lowers it."""
        return self.overlap / self.wanted_squares if self.wanted_squares else 1.0

    @property
    def error(self) -> float:
        """The norm of the rounding error, as a multiple of the adapter's."""
        return float(np.sqrt(self.error_squares / self.wanted_squares)) if self.wanted_squares else 0.0


@dataclass(frozen=True)
class MergedMatrix:
    what: str
    """Its name in messages."""
    base: Stored
    rounding: DType
    """The type in which the adapter saw the base."""
    scales: Stored | None
    """NVFP4's factor for the matrix or for each expert, which is multiplied in."""
    update: Update | None

    def _runs(self) -> Iterator[tuple[Array, Array | None]]:
        """The base's rows, and what they gain."""
        scales = self.scales and self.scales.read().astype(np.float32)
        for expert, rows, data in row_runs(self.base):
            values = decode_rows(data, self.base.dtype)
            if self.rounding not in (self.base.dtype, F32):
                values = decode_rows(encode_rows(values, self.rounding, self.what), self.rounding)
            yield values if scales is None else values * scales[expert], self._change(expert, rows)

    def _change(self, expert: int, rows: slice) -> Array | None:
        if self.update is None:
            return None
        a, b = (each[expert] if each.ndim == 3 else each for each in (self.update.a, self.update.b))
        change: Array = (b[rows] * np.float32(self.update.alpha / self.update.rank)) @ a
        return change

    def fits_f16(self) -> bool:
        """Whether f16 has the range for the sum, and steps that are fine enough for the update."""
        fidelity = Fidelity()
        for values, change in self._runs():
            assert change is not None
            held = (values + change).astype(F16.numpy).astype(np.float32)
            if not np.isfinite(held).all():
                return False
            fidelity.add(change, held - values)
        return fidelity.error <= _F16_ERROR

    def pieces(self, dtype: DType, fidelity: Fidelity | None) -> Iterator[Array]:
        for values, change in self._runs():
            total = values if change is None else values + change
            if not np.isfinite(total).all():
                raise ModelError(f"{self.what} would hold values that are not finite")
            data = encode_rows(total, dtype, self.what)
            if fidelity and change is not None:
                fidelity.add(change, decode_rows(data, dtype) - values)
            yield data
