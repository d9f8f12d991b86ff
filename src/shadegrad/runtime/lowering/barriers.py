"""Finds the dispatches that must wait for earlier ones, and orders launches so that few do."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from shadegrad.core.launch import Shader, Window
from shadegrad.runtime.graph import Virtual
from shadegrad.runtime.lowering.launches import BoundLaunch, Place

Access = tuple[Hashable, int, int, bool]
"""A buffer, the start and the end of a range of its bytes, and whether they are written."""

_MOST_RANGES = 64
"""Of one buffer between two barriers. More count as one range that spans them all."""
_MOST_PASSED = 8
"""A launch moves up past at most this many barriers."""
_MOST_HELD_BYTES = 1 << 20
"""Results that are made early live longer, so they pass only levels whose temporaries take this little.

A level with more takes far longer than a barrier anyway.
"""


class Level:
    """The dispatches between two barriers, which may all run at once."""

    def __init__(self) -> None:
        self.members: list[BoundLaunch] = []
        self.held = 0
        """Bytes of the temporaries that they use."""
        self._ranges: defaultdict[Hashable, list[tuple[int, int, bool]]] = defaultdict(list)

    def conflicts(self, accesses: Sequence[Access]) -> bool:
        return any(
            (writes or wrote) and start < high and low < end
            for buffer, start, end, writes in accesses
            for low, high, wrote in self._ranges.get(buffer, ())
        )

    def uses(self, buffer: Hashable) -> bool:
        return buffer in self._ranges

    def add(self, accesses: Sequence[Access]) -> None:
        for buffer, start, end, writes in accesses:
            ranges = self._ranges[buffer]
            ranges.append((start, end, writes))
            if len(ranges) > _MOST_RANGES:
                lows, highs, written = zip(*ranges, strict=True)
                ranges[:] = [(min(lows), max(highs), any(written))]


def _accesses(buffers: Iterable[Hashable], windows: Sequence[Window], shader: Shader) -> list[Access]:
    triples = zip(buffers, windows, shader.writable, strict=True)
    return [(buffer, each.offset, each.offset + each.size, writes) for buffer, each, writes in triples]


def accesses_of(bound: BoundLaunch) -> list[Access]:
    return _accesses(bound.places, bound.launch.windows, bound.shader)


def placed_accesses(windows: Sequence[Window], shader: Shader) -> list[Access]:
    """Those of a dispatch whose windows look at an executable's allocations."""
    return _accesses([(each.slot, each.buffer) for each in windows], windows, shader)


def barriers(dispatches: Iterable[Sequence[Access]]) -> list[bool]:
    """For each, whether it reads bytes written since the last barrier, or writes bytes used since."""
    level, flags = Level(), []
    for accesses in dispatches:
        flags.append(level.conflicts(accesses))
        if flags[-1]:
            level = Level()
        level.add(accesses)
    return flags


def reorder(launches: Sequence[BoundLaunch]) -> list[BoundLaunch]:
    """Moves each launch up beside earlier ones that it does not depend on, so that they share a barrier."""
    largest = max((_bytes(place) for bound in launches for place in bound.places), default=0)
    budget = min(_MOST_HELD_BYTES, 8 * largest)
    levels, seen = [Level()], set[Place]()
    for bound in launches:
        accesses, made = accesses_of(bound), sum(map(_bytes, set(bound.places) - seen))
        seen.update(bound.places)
        chosen = None
        for level in reversed(levels[-1 - _MOST_PASSED :]):
            if level.conflicts(accesses) or (chosen and made and level.held + made > budget):
                break
            chosen = level
        if chosen is None:
            levels.append(chosen := Level())
        chosen.held += sum(_bytes(place) for place in set(bound.places) if not chosen.uses(place))
        chosen.members.append(bound)
        chosen.add(accesses)
    return [bound for level in levels for bound in level.members]


def _bytes(place: Place) -> int:
    """Those that a plan needs for it."""
    storage, buffer = place
    return storage.sizes[buffer] if type(storage) is Virtual else 0
