"""Packs examples into rows, and puts things in a seeded order.

Rows are int32 [rows, 4, context]: tokens, targets, positions, and the example's number in its row, from 1.
A checkpoint keeps only their digest and a step number, so no result here may ever change.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError

IGNORED = -100
_SPLIT_EPOCH = 2**32 - 1
"""No run reaches it."""


class Example(NamedTuple):
    tokens: Array
    learned: Array
    """For each token, whether predicting it counts."""

    @property
    def teaches(self) -> bool:
        """Nothing predicts the first token."""
        return bool(self.learned[1:].any())

    @property
    def sequences(self) -> tuple["Example", ...]:
        return (self,)


class Pair(NamedTuple):
    """A prompt with each of two answers. They lie side by side in a row, so no step or rank parts them."""

    chosen: Example
    rejected: Example

    @property
    def teaches(self) -> bool:
        return self.chosen.teaches and self.rejected.teaches

    @property
    def sequences(self) -> tuple[Example, ...]:
        return self


Item = Example | Pair


def places(item: Item) -> int:
    """A sequence of n tokens takes n - 1."""
    return sum(len(each.tokens) - 1 for each in item.sequences)


def empty_rows(count: int, context: int) -> Array:
    rows = np.zeros((count, 4, context), np.int32)
    rows[:, 1] = IGNORED
    return rows


def counted(rows: Array) -> int:
    """The targets that are not ignored."""
    return int(np.count_nonzero(rows[:, 1] != IGNORED))


def used(rows: Array) -> int:
    """The places that are not padding."""
    return int(np.count_nonzero(rows[:, 3]))


def pair_count(rows: Array) -> int:
    """Of rows that hold pairs."""
    return int(rows[:, 3].max(1).sum()) // 2


def is_packed(rows: Array) -> bool:
    """Whether any of them holds several examples."""
    return bool(rows[:, 3].max(initial=0) > 1)


def example_bounds(rows: Array) -> Array:
    """[rows, context, 2]: the first place of each token's example, and one past its last.

    Each place of the padding is an example of its own, so attention spends nothing on it.
    """
    numbers, context = rows[:, 3], rows.shape[-1]
    at = np.arange(context, dtype=np.int32)
    opens = (np.diff(numbers, prepend=0) != 0) | (numbers == 0)
    closes = np.roll(opens, -1, 1)
    starts = np.maximum.accumulate(np.where(opens, at, 0), 1)
    ends = np.minimum.accumulate(np.where(closes, at + 1, context)[:, ::-1], 1)[:, ::-1]
    return np.stack([starts, ends], -1)


def pack(examples: Sequence[Item], context: int) -> Array:
    """Those with nothing to learn are left out."""
    examples = [each for each in examples if each.teaches]
    members = _best_fit([places(each) for each in examples], context)
    rows, positions = empty_rows(len(members), context), np.arange(context)
    for row, indices in zip(rows, members, strict=True):
        stop = 0
        sequences = (each for index in indices for each in examples[index].sequences)
        for number, (tokens, learned) in enumerate(sequences, 1):
            start, stop = stop, stop + len(tokens) - 1
            row[0, start:stop] = tokens[:-1]
            row[1, start:stop] = np.where(learned[1:], tokens[1:], IGNORED)
            row[2, start:stop] = positions[: stop - start]
            row[3, start:stop] = number
    return rows


def _best_fit(sizes: Sequence[int], context: int) -> list[list[int]]:
    """Each row's indices. Longest first, each goes to the fullest row with room, the latest among equals."""
    if (longest := max(sizes, default=0)) > context:
        raise ArgumentError(f"an example has {longest + 1} tokens; a row takes at most {context + 1}")
    rows: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []
    for index in sorted(range(len(sizes)), key=lambda each: -sizes[each]):
        at = bisect.bisect_left(rooms, sizes[index])
        if at < len(rooms):
            room = rooms[at]
            row = by_room[room].pop()
            if not by_room[room]:
                del rooms[at]
        else:
            room, row = context, []
            rows.append(row)
        row.append(index)
        room -= sizes[index]
        if not by_room[room]:
            bisect.insort(rooms, room)
        by_room[room].append(row)
    return rows


def shuffled(count: int, seed: int, epoch: int) -> Array:
    """A permutation. NumPy keeps RandomState's streams the same for good, but not Generator's."""
    return np.random.RandomState([seed % 2**32, seed >> 32, epoch]).permutation(count)


def split(examples: Sequence[Item], share: float, seed: int) -> tuple[list[Item], list[Item]]:
    """Those to train on, and `share` of them, rounded down, to hold out."""
    # As floats, 0.29 of 100 is less than 29.
    count = int(Fraction(str(share)) * len(examples))
    order = shuffled(len(examples), seed, _SPLIT_EPOCH).tolist()
    return [examples[at] for at in sorted(order[count:])], [examples[at] for at in sorted(order[:count])]
