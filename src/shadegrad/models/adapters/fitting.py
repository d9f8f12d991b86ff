"""Checks the tensors of an adapter against its base, whichever file they came from."""

from collections.abc import Callable, Iterable, Mapping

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
    if any(each in name for each in ("token_embd", "embed_tokens", "lm_head")) or name.startswith("output."):
        return ModelError(f"{name} changes the embedding or the head, which shadegrad does not adapt")
    return ModelError(
        f"{name[:200]} is not a low-rank matrix for a projection in a layer of the base, "
        f"a {source.description.architecture} model of {len(source.description.blocks)} layers"
    )


class Matrices:
    """The tensors of an adapter's file. A reader takes what it has a place for, and none may be left."""

    def __init__(self, found: Tensors, names_of: Callable[[str], tuple[str, str]]) -> None:
        """`names_of` gives the file's names for a module's a and b."""
        if not found:
            raise ModelError("it holds no tensors for a text model")
        self._left, self._names_of = dict(found), names_of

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
        rank = max((*left[a].shape[-2:-1], 1))
        for name, wanted in ((a, (*experts, rank, cols)), (b, (*experts, rows, rank))):
            if left[name].shape != wanted:
                raise ModelError(f"{name} has shape {left[name].shape}, but the base needs {wanted}")
        return Update(_floats(a, left.pop(a)), _floats(b, left.pop(b)), alpha_of(rank))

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
