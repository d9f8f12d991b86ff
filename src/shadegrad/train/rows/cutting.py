"""Cuts examples to a context, and drops those that then have nothing to teach."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import DataError
from shadegrad.train.readers.reading import Say, count
from shadegrad.train.rows.packing import Example, Item, Pair


class Tally(NamedTuple):
    """What became of a file's examples. A pair counts as one."""

    name: str
    lengths: Array
    """The tokens of each sequence before it was cut."""
    examples: int
    empty: int
    """Dropped, as they had nothing to learn."""
    truncated: int
    lost: int
    """The truncated ones that were dropped."""
    identical: int
    """Pairs that were dropped, as their answers are the same."""


def length(item: Item) -> int:
    """The tokens of its longest sequence."""
    return max(len(each.tokens) for each in item.sequences)


def _is_identical(item: Item) -> bool:
    return isinstance(item, Pair) and np.array_equal(item.chosen.tokens, item.rejected.tokens)


def cut(item: Item, context: int) -> Item | None:
    """None if nothing is left to learn, as when a pair has lost an answer or all that differs."""
    kept = [Example(tokens[: context + 1], learned[: context + 1]) for tokens, learned in item.sequences]
    item = Pair(*kept) if isinstance(item, Pair) else kept[0]
    return item if item.teaches and not _is_identical(item) else None


def fitted(
    items: Sequence[Item], name: str, context: int, answers_only: bool, say: Say
) -> tuple[list[Item], Tally]:
    taught = [each for each in items if each.teaches]
    whole = [each for each in taught if not _is_identical(each)]
    if not whole:
        why = "it has too little text"
        if taught:
            why = "chosen and rejected are the same in every pair"
        elif items and answers_only:
            why = "no example has an assistant's answer to learn"
        raise DataError(f"{name} leaves nothing to learn: {why}")
    pairs = isinstance(whole[0], Pair)
    noun, kept = "pair" if pairs else "example", [x for each in whole if (x := cut(each, context))]
    advice = f"a context of {max(map(length, whole)) - 1} would hold them all"
    if not kept:
        why = "every pair's answers start or differ only" if pairs else "every answer starts"
        raise DataError(f"{name} leaves nothing to learn: {why} past token {context + 1}; {advice}")
    if empty := len(items) - len(taught):
        say(f"dropped {count(empty, noun)} with no {'answer' if answers_only else 'text'}")
    if identical := len(taught) - len(whole):
        say(f"dropped {count(identical, noun)} whose chosen and rejected answers are identical")
    lost = len(whole) - len(kept)
    if long := sum(length(each) > context + 1 for each in whole):
        left = "no answers left that differ" if pairs else "nothing left to learn"
        dropped = f", and dropped {lost:,} of them that had {left}" if lost else ""
        say(f"truncated {count(long, noun)}{dropped}; {advice}")
    lengths = np.array([len(x.tokens) for each in items for x in each.sequences])
    return kept, Tally(name, lengths, len(items), empty, long, lost, identical)
