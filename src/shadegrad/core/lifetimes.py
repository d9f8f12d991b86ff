"""Lets temporaries whose lives do not overlap share memory."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

from shadegrad.core.integers import round_up

Key = TypeVar("Key", bound=Hashable)

_MOST_WASTE = 4
"""A temporary takes over memory of at most this many times its size, which leaves the large for the large."""
_MOST_BORROWED_WASTE = 16
"""Borrowing keeps a room from being freed, which is not worth it for a small share of its size."""
_size = attrgetter("size")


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


class Span(NamedTuple):
    """The life of one buffer. A set of steps is an integer with a bit for each."""

    size: int
    alive: int
    used: int


class Room:
    """A buffer that temporaries lie in."""

    def __init__(self, size: int, reserved: int = 0, borrowed: bool = False) -> None:
        """In the `reserved` steps all of it is taken."""
        self.size, self._borrowed = size, borrowed
        self._busy, self._used = reserved, 0
        self._residents = [(0, size, reserved)]

    def _suits(self, span: Span) -> bool:
        return not self._borrowed or self.size <= _MOST_BORROWED_WASTE * span.size

    def is_empty_for(self, span: Span) -> bool:
        return not self._busy & span.alive and self._suits(span)

    def gap_for(self, span: Span, alignment: int) -> int | None:
        # WebGPU does not let a dispatch read one part of a buffer and write another.
        if self._used & span.used or not self._suits(span):
            return None
        offset = 0
        for start, end, alive in self._residents:
            if start >= offset + span.size:
                break
            if end > offset and alive & span.alive:
                offset = round_up(end, alignment)
                if offset + span.size > self.size:
                    return None
        return offset

    def add(self, span: Span, offset: int) -> None:
        self._busy |= span.alive
        self._used |= span.used
        insort(self._residents, (offset, offset + span.size, span.alive))


def assign_rooms(
    spans: Mapping[Key, Span], rooms: Iterable[Room], alignment: int
) -> dict[Key, tuple[Room, int]]:
    """For each temporary a room, given or new, and its offset there.

    Unlike in `share_memory`, the largest choose first, whenever they live, and the rest fill their gaps.
    """
    by_size = sorted(rooms, key=_size)
    chosen = {}
    for key, span in sorted(spans.items(), key=lambda item: -item[1].size):
        large = by_size[bisect_left(by_size, span.size, key=_size) :]
        empty = ((room, 0) for room in large if room.is_empty_for(span))
        gaps = ((room, at) for room in large if (at := room.gap_for(span, alignment)) is not None)
        found = next(empty, None) or next(gaps, None)
        if found is None:
            found = Room(span.size), 0
            insort(by_size, found[0], key=_size)
        found[0].add(span, found[1])
        chosen[key] = found
    return chosen
