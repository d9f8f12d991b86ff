"""Checks the tensors of an adapter against its base, whichever file they came from."""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from shadegrad.core.dtypes import FLOATS, Array
from shadegrad.core.errors import ModelError
from shadegrad.core.view import Shape
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.adapters.low_rank import Update, under_one_alpha
from shadegrad.models.formats.tensors import Stored, Tensors
from shadegrad.models.sources.opening import Source
from shadegrad.runtime import host


def _floats(name: str, stored: Stored) -> Array:
    """A copy, so that the file may be replaced."""
    if not (stored.dtype.quantized or stored.dtype in FLOATS):
        raise ModelError(f"{name} does not hold floating-point numbers")
    values = stored.read()
    with np.errstate(all="ignore"):
        values = host.dequantize(values, stored.dtype) if stored.dtype.quantized else values
        values = values.astype(np.float32).reshape(stored.shape)
    if not np.isfinite(values).all():
        raise ModelError(f"{name} holds values that are not finite")
    return values


def _stray(name: str, source: Source) -> ModelError:
    return ModelError(
        f"{name[:200]} is not a low-rank matrix for a projection, the embedding or the head of the base, "
        f"a {source.description.architecture} model of {len(source.description.blocks)} layers"
    )


class Matrices:
    """The tensors of an adapter's file. A reader takes what it has a place for, and none may be left."""

    def __init__(
        self, found: Tensors, names_of: Callable[[str], tuple[str, str]], transposed: Collection[str] = ()
    ) -> None:
        """`names_of` gives the file's names for a module's a and b. It holds the `transposed` ones so."""
        if not found:
            raise ModelError("it holds no tensors for a text model")
        self._left, self._names_of, self._transposed = dict(found), names_of, transposed

    def shape_of_a(self, module: str) -> Shape:
        """Empty if the file has none."""
        stored = self._left.get(self._names_of(module)[0])
        return stored.shape if stored else ()

    def take(self, module: str, shape: Shape, alpha_of: Callable[[int], float]) -> Update | None:
        """The update of a matrix of `shape`, if the file has one. `alpha_of` takes its rank."""
        (a, b), left = self._names_of(module), self._left
        if (a in left) != (b in left):
            raise ModelError("it has {} but lacks {}".format(*((a, b) if a in left else (b, a))))
        if a not in left:
            return None
        *experts, rows, cols = shape
        rank = max((*left[a].shape[:: -1 if a in self._transposed else 1][-2:-1], 1))
        pair = self._pop(a, (*experts, rank, cols)), self._pop(b, (*experts, rows, rank))
        return Update(*pair, alpha_of(rank))

    def _pop(self, name: str, shape: Shape) -> Array:
        stored, transposed = self._left.pop(name), name in self._transposed
        if stored.shape != (wanted := shape[::-1] if transposed else shape):
            raise ModelError(f"{name} has shape {stored.shape}, but the base needs {wanted}")
        values = _floats(name, stored)
        return np.ascontiguousarray(values.T) if transposed else values

    def drop(self, modules: Iterable[str]) -> None:
        for module in modules:
            for name in self._names_of(module):
                self._left.pop(name, None)

    def finish(self, updates: Mapping[str, Update], source: Source) -> LoraWeights:
        if self._left:
            raise _stray(min(self._left), source)
        if not updates:
            raise ModelError("it adapts only projections that the base never uses")
        return under_one_alpha(updates)
