"""Plans memory: temporaries whose lifetimes do not overlap get the same bytes of an arena."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple, TypeVar

from shadegrad.core.integers import round_up

Key = TypeVar("Key", bound=Hashable)

_size = attrgetter("size")


class Lifetime(NamedTuple):
    size: int
    alive: range
    """The steps from its first use to its last."""
    used: Collection[int]
    """The steps that bind it. No two temporaries that one step binds share an arena."""
    kind: Hashable = None
    """It lies only in an arena of this kind."""


class _Steps:
    """A set of steps, as sorted ranges that do not meet."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []

    def meets(self, steps: range) -> bool:
        at = bisect_right(self._stops, steps.start)
        return at < len(self._starts) and self._starts[at] < steps.stop

    def add(self, steps: range) -> None:
        if steps:
            met = slice(bisect_right(self._stops, steps.start), bisect_left(self._starts, steps.stop))
            self._starts[met] = [min([steps.start, *self._starts[met]])]
            self._stops[met] = [max([steps.stop, *self._stops[met]])]


class Arena:
    """A buffer that temporaries lie in."""

    def __init__(self, size: int, kind: Hashable = None, reserved: range = range(0)) -> None:
        """In the `reserved` steps all of it is taken."""
        self.size, self.kind = size, kind
        self._busy, self._used = _Steps(), set[int]()
        self._extents: list[tuple[int, int]] = []
        self._taken: dict[tuple[int, int], _Steps] = {}
        """By range of bytes. Temporaries that follow each other in the same bytes share an entry."""
        self.add(Lifetime(size, reserved, ()), 0)

    def is_empty_for(self, lifetime: Lifetime) -> bool:
        return not self._busy.meets(lifetime.alive)

    def gap_for(self, lifetime: Lifetime, alignment: int) -> int | None:
        # WebGPU does not let a dispatch read one part of a buffer and write another.
        if not self._used.isdisjoint(lifetime.used):
            return None
        offset = 0
        for start, end in self._extents:
            if start >= offset + lifetime.size:
                break
            if end > offset and self._taken[start, end].meets(lifetime.alive):
                offset = round_up(end, alignment)
                if offset + lifetime.size > self.size:
                    return None
        return offset

    def add(self, lifetime: Lifetime, offset: int) -> None:
        self._busy.add(lifetime.alive)
        self._used.update(lifetime.used)
        if (extent := (offset, offset + lifetime.size)) not in self._taken:
            self._taken[extent] = _Steps()
            insort(self._extents, extent)
        self._taken[extent].add(lifetime.alive)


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
