"""Lets temporaries whose lives do not overlap share memory."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)

_MOST_WASTE = 4
"""A temporary takes over memory of at most this many times its size, which leaves the large for the large."""
_MOST_BORROWED_WASTE = 16
"""Borrowing keeps a room from being freed, which is not worth it for a small share of its size."""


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
    """The life of one buffer."""

    first: int
    last: int
    size: int


class Room(NamedTuple):
    """A buffer that is there already."""

    size: int
    taken: range = range(0)
    borrowed: bool = False


def assign_rooms(spans: Mapping[Key, Span], rooms: Mapping[Key, Room]) -> dict[Key, Key]:
    """For each temporary, the room that it takes: a given one, an earlier entry's, or its own.

    Unlike in `share_memory`, the largest choose first, whenever they live, and the rest fill their gaps.
    """
    keys, known = list(rooms), list(rooms.values())
    # A bit for each step in which a room is in use.
    busy = [((1 << len(room.taken)) - 1) << room.taken.start for room in known]
    by_size = sorted((room.size, index) for index, room in enumerate(known))
    chosen = {}
    for key, (first, last, size) in sorted(spans.items(), key=lambda item: -item[1].size):
        steps = (1 << last + 1) - (1 << first)
        for room, index in by_size[bisect_left(by_size, (size, 0)) :]:
            if not (busy[index] & steps or (known[index].borrowed and room > _MOST_BORROWED_WASTE * size)):
                break
        else:
            index = len(keys)
            keys.append(key)
            known.append(Room(size))
            busy.append(0)
            insort(by_size, (size, index))
        busy[index] |= steps
        chosen[key] = keys[index]
    return chosen
