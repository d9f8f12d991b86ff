"""Lets temporaries whose lives do not overlap share memory."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)

_MOST_WASTE = 4
"""A temporary takes over memory of at most this many times its size, which leaves the large for the large."""


class Life(NamedTuple):
    first: int
    last: int
    """The first and the last step that uses it."""
    sizes: Sequence[int]
    """Of its buffers."""


def share_memory(lives: Mapping[Key, Life]) -> dict[Key, Key]:
    """For each temporary that can do without memory of its own, the earlier one whose memory it takes."""
    events = [(life.first, False, key) for key, life in lives.items()]
    events += [(life.last, True, key) for key, life in lives.items()]
    owners: dict[Key, Key] = {}
    idle: dict[tuple[int, ...], list[Key]] = {}
    for _, ends, key in sorted(events, key=lambda event: event[:2]):
        if ends:
            owner = owners.get(key, key)
            idle.setdefault(tuple(lives[owner].sizes), []).append(owner)
            continue
        sizes = lives[key].sizes
        fitting = [room for room, keys in idle.items() if keys and _fits(sizes, room)]
        if fitting:
            owners[key] = idle[min(fitting, key=sum)].pop()
    return owners


def _fits(sizes: Sequence[int], room: Sequence[int]) -> bool:
    holds = len(sizes) <= len(room) and all(size <= each for size, each in zip(sizes, room, strict=False))
    return holds and sum(room) <= _MOST_WASTE * sum(sizes)
