"""Plans memory: temporaries whose lifetimes do not overlap get the same bytes of an arena."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple, TypeVar

from shadegrad.core.integers import round_up

Key = TypeVar("Key", bound=Hashable)

_size = attrgetter("size")


def steps_from(first: int, last: int) -> int:
    """A set of steps, as an integer with a bit for each."""
    return (1 << last + 1) - (1 << first)


class Lifetime(NamedTuple):
    size: int
    alive: int
    """The steps from its first use to its last."""
    used: int
    """The steps that bind it. No two temporaries that one step binds share an arena."""
    kind: Hashable = None
    """It lies only in an arena of this kind."""


class Arena:
    """A buffer that temporaries lie in."""

    def __init__(self, size: int, kind: Hashable = None, reserved: int = 0) -> None:
        """In the `reserved` steps all of it is taken."""
        self.size, self.kind = size, kind
        self._busy, self._used = reserved, 0
        self._residents = [(0, size, reserved)]

    def is_empty_for(self, lifetime: Lifetime) -> bool:
        return not self._busy & lifetime.alive

    def gap_for(self, lifetime: Lifetime, alignment: int) -> int | None:
        # WebGPU does not let a dispatch read one part of a buffer and write another.
        if self._used & lifetime.used:
            return None
        offset = 0
        for start, end, alive in self._residents:
            if start >= offset + lifetime.size:
                break
            if end > offset and alive & lifetime.alive:
                offset = round_up(end, alignment)
                if offset + lifetime.size > self.size:
                    return None
        return offset

    def add(self, lifetime: Lifetime, offset: int) -> None:
        self._busy |= lifetime.alive
        self._used |= lifetime.used
        # Temporaries that follow each other in the same bytes share an entry, which keeps the search short.
        extent = offset, offset + lifetime.size
        at = bisect_left(self._residents, extent)
        if at < len(self._residents) and self._residents[at][:2] == extent:
            self._residents[at] = *extent, self._residents[at][2] | lifetime.alive
        else:
            self._residents.insert(at, (*extent, lifetime.alive))


def place(
    lifetimes: Mapping[Key, Lifetime], arenas: Iterable[Arena] = (), alignment: int = 1
) -> dict[Key, tuple[Arena, int]]:
    """For each temporary an arena, given or new, and its offset there.

    The largest choose first, whenever they live, and the rest fill their gaps.
    """
    by_kind: defaultdict[Hashable, list[Arena]] = defaultdict(list)
    for arena in sorted(arenas, key=_size):
        by_kind[arena.kind].append(arena)
    chosen = {}
    for key, lifetime in sorted(lifetimes.items(), key=lambda item: -item[1].size):
        by_size = by_kind[lifetime.kind]
        large = by_size[bisect_left(by_size, lifetime.size, key=_size) :]
        empty = ((arena, 0) for arena in large if arena.is_empty_for(lifetime))
        # Whatever is in its way is at least as large as it is.
        roomy = by_size[bisect_left(by_size, 2 * lifetime.size, key=_size) :]
        gaps = ((arena, at) for arena in roomy if (at := arena.gap_for(lifetime, alignment)) is not None)
        found = next(empty, None) or next(gaps, None)
        if found is None:
            found = Arena(lifetime.size, lifetime.kind), 0
            insort(by_size, found[0], key=_size)
        found[0].add(lifetime, found[1])
        chosen[key] = found
    return chosen
