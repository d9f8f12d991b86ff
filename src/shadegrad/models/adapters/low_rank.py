"""Moves low-rank updates between a matrix and its parts, which formats fuse and order differently."""

from collections.abc import Mapping, Sequence
from statistics import mode
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ModelError
from shadegrad.models.adapters.lora import LoraWeights


class Update(NamedTuple):
    """A matrix gains alpha / rank * b @ a, with a [rank, in] and b [out, rank] after any axis of experts."""

    a: Array
    b: Array
    alpha: float

    @property
    def rank(self) -> int:
        return int(self.b.shape[-1])

    def b_at(self, alpha: float, rank: int) -> Array:
        """The b that gives the same update under the scale alpha / rank."""
        with np.errstate(all="ignore"):
            scaled: Array = self.b * np.float32(self.alpha * rank / (alpha * self.rank))
        return scaled


class Place(NamedTuple):
    """A part is whole[..., rows, :][..., cols]. It may lack rows, but has all the columns."""

    rows: Array | slice = slice(None)
    cols: Array | slice = slice(None)


def _in_use(b: Array) -> Array:
    return np.asarray(b.reshape(-1, b.shape[-1]).any(0))


def split(whole: Update, places: Mapping[str, Place]) -> dict[str, Update]:
    """The parts share a, less the ranks that only other parts use. That undoes `join`."""
    parts, untrained = {}, ~_in_use(whole.b)
    for name, (rows, cols) in places.items():
        b = whole.b[..., rows, :]
        kept = np.flatnonzero(_in_use(b) | untrained)
        if len(kept):
            alpha = whole.alpha * (len(kept) / whole.rank)
            parts[name] = Update(whole.a[..., kept, :][..., cols], b[..., kept], alpha)
    return parts


def join(parts: Sequence[tuple[Update, Place]], height: int) -> Update:
    """The a's are stacked and b is block-diagonal, so the ranks add up, unless the parts share their a."""
    first, inputs = parts[0][0], []
    for update, place in parts:
        inputs.append(np.empty_like(update.a))
        inputs[-1][..., place.cols] = update.a
    shared = all(np.array_equal(each, inputs[0]) for each in inputs[1:])
    a = inputs[0] if shared else np.concatenate(inputs, -2)
    b, at = np.zeros((*a.shape[:-2], height, a.shape[-2]), np.float32), 0
    for update, place in parts:
        b[..., place.rows, at : at + update.rank] = update.b_at(first.alpha, first.rank)
        at += 0 if shared else update.rank
    return Update(a, b, first.alpha * (a.shape[-2] / first.rank))


def stack(experts: Mapping[int, Update], count: int) -> Update:
    """Zeros fill what an expert lacks of the highest rank, and stand for experts that have no update."""
    widest = max(experts.values(), key=lambda update: update.rank)
    a, b = (np.zeros((count, *each.shape), np.float32) for each in (widest.a, widest.b))
    for index, update in experts.items():
        a[index, : update.rank] = update.a
        b[index, :, : update.rank] = update.b_at(widest.alpha, widest.rank)
    return Update(a, b, widest.alpha)


def under_one_alpha(updates: Mapping[str, Update]) -> LoraWeights:
    """The most common alpha is kept, and any other is folded into its b."""
    alpha = mode(update.alpha for update in updates.values())
    matrices = {name: (update.a, update.b_at(alpha, update.rank)) for name, update in updates.items()}
    for name, (_, b) in matrices.items():
        if not np.isfinite(b).all():
            raise ModelError(f"the alpha of {name} makes its values too large")
    return LoraWeights(alpha, matrices)
