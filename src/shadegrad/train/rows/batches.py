"""Which rows each step of a run trains on."""

import reprlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.train.rows.packing import shuffled

Order = Callable[[Array, int, int, int], Iterable[Sequence[int] | Array]]
"""From the rows, the batch's size, the seed and the epoch to the row numbers of each step of that epoch."""


def _shuffled(rows: Array, size: int, seed: int, epoch: int) -> list[Array]:
    return np.split(shuffled(len(rows), seed, epoch), range(size, len(rows), size))


class Batches:
    """A step's rows follow from its number alone, so a checkpoint needs no more, and all ranks agree."""

    def __init__(self, rows: Array, size: int, seed: int, order: Order | None = None) -> None:
        if order is not None and not callable(order):
            raise ArgumentTypeError(f"batches is {reprlib.repr(order)}; give a function")
        self.rows, self._size, self._seed, self._order = rows, size, seed, order or _shuffled
        self.name = None if order is None else getattr(order, "__name__", "own")
        """For a checkpoint, unless the order is the usual one."""
        self._epoch, self._steps = 0, self._steps_of(0)
        self.per_epoch = len(self._steps)

    def __getitem__(self, step: int) -> Array:
        """The rows of a step counted from 0."""
        epoch, place = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            if len(steps := self._steps_of(epoch)) != self.per_epoch:
                raise ArgumentError(
                    f"batches gave {len(steps)} steps for epoch {epoch} and {self.per_epoch} for epoch 0; "
                    "give as many for each"
                )
            self._epoch, self._steps = epoch, steps
        rows: Array = self.rows[self._steps[place]]
        return rows

    def _steps_of(self, epoch: int) -> list[Array]:
        given, count = self._order(self.rows, self._size, self._seed, epoch), len(self.rows)
        steps = [np.asarray(each) for each in given] if isinstance(given, Iterable) else []
        if not steps:
            raise ArgumentError(f"batches gave no steps for epoch {epoch}; give lists of row numbers")
        for each in steps:
            numbers = each.ndim == 1 and each.size and each.dtype.kind in "iu"
            if not (numbers and each.min() >= 0 and each.max() < count):
                raise ArgumentError(
                    f"batches gave {reprlib.repr(each.tolist())} for a step; "
                    f"give a list of one or more row numbers from 0 to {count - 1}"
                )
        return steps
