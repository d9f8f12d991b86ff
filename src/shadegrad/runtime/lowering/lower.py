"""Gives each storage of a graph its allocation, or its offset in an arena, and writes the commands."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence, Set
from itertools import compress
from typing import NamedTuple

from shadegrad.core.arenas import Arena, Lifetime, place
from shadegrad.core.executable import Allocation, Command, Executable
from shadegrad.core.launch import Window
from shadegrad.core.view import BUFFER_GRAIN
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.graph import Graph, Virtual
from shadegrad.runtime.lowering.barriers import accesses_of, barriers, placed_accesses, reorder
from shadegrad.runtime.lowering.launches import BoundLaunch, Place, expand

_SMALL_BYTES = 1 << 20
_LINGER = 8
"""A small temporary lives up to this many dispatches longer, if reusing it sooner would add a barrier."""


class Lowered(NamedTuple):
    executable: Executable
    indices: Mapping[Storage, int]
    """The allocation of each storage that has one to itself."""


def lower(graph: Graph) -> Lowered:
    launches, error_flags = expand(graph)
    if "fusion" in graph.limits.features:
        launches = reorder(launches)
    layout = _Layout(graph, launches, error_flags)
    windows = [layout.windows(bound) for bound in launches]
    waits = barriers(placed_accesses(own, bound.shader) for own, bound in zip(windows, launches, strict=True))
    commands = [
        Command(shader, own, launch.params, launch.groups, barrier, launch.work, label, launch.yz)
        for (shader, launch, _, label), own, barrier in zip(launches, windows, waits, strict=True)
    ]
    return Lowered(Executable(tuple(layout.allocations), tuple(commands)), layout.indices)


class _Layout:
    def __init__(
        self, graph: Graph, launches: Sequence[BoundLaunch], error_flags: Mapping[str, Storage]
    ) -> None:
        self.allocations: list[Allocation] = []
        self.indices: dict[Storage, int] = {}
        self._by_identity: dict[Hashable, int] = {}
        self._offsets: dict[Place, tuple[int, int, int]] = {}
        """For each buffer of a temporary: an allocation, one of its buffers, and the offset there."""
        uses: defaultdict[Place, list[int]] = defaultdict(list)
        for index, bound in enumerate(launches):
            for each in bound.places:
                uses[each].append(index)

        for message, storage in error_flags.items():
            self._own(storage, Allocation("error flag", tuple(storage.sizes), message=message))
        for storage in (*graph.inputs, *graph.results):
            self._own(storage, Allocation("kept", tuple(storage.sizes), storage.host))
        for storage, _ in uses:
            if storage in graph.constants:
                constant = Allocation("constant", tuple(storage.sizes), data=graph.constants[storage])
                # Equal arrays share one.
                self.indices[storage] = self._index(constant, constant)
            elif type(storage) is not Virtual:
                self._own(storage, Allocation("external", tuple(storage.sizes), storage.host))
        self._place_temporaries(graph, uses, barriers(map(accesses_of, launches)), _exposed(launches))

    def _index(self, identity: Hashable, allocation: Allocation) -> int:
        if identity not in self._by_identity:
            self._by_identity[identity] = len(self.allocations)
            self.allocations.append(allocation)
        return self._by_identity[identity]

    def _own(self, storage: Storage, allocation: Allocation) -> None:
        self.indices[storage] = self._index(storage, allocation)

    def _place_temporaries(
        self, graph: Graph, uses: Mapping[Place, list[int]], waits: Sequence[bool], exposed: Set[Place]
    ) -> None:
        lifetimes = {
            each: _lifetime(each, own, waits) for each, own in uses.items() if type(each[0]) is Virtual
        }
        inputs, results = set(graph.inputs), set(graph.results)
        # Before a result is written, and after an input is read, its memory serves as an arena.
        lent: dict[Arena, tuple[int, int]] = {}
        for storage in dict.fromkeys((*graph.inputs, *graph.results)):
            for buffer, size in enumerate(storage.sizes):
                own = uses.get((storage, buffer), [])
                first = own[0] if own and storage not in inputs else 0
                stop = (
                    len(waits) if storage in results else lifetimes[storage, buffer].alive.stop if own else 0
                )
                lent[Arena(size, storage.host, range(first, stop))] = self.indices[storage], buffer
        temporaries = {each: life for each, life in lifetimes.items() if each[0] not in self.indices}
        for each in exposed & temporaries.keys():
            # Temporaries of one size leave no gaps, so these have an arena to themselves while they live.
            temporaries[each] = temporaries[each]._replace(kind=("alone", temporaries[each].size))
        alignment = max(BUFFER_GRAIN, graph.limits.binding_alignment)
        for each, (arena, offset) in place(temporaries, lent, alignment).items():
            if arena not in lent:
                lent[arena] = self._index(arena, Allocation("arena", (arena.size,), each[0].host)), 0
            self._offsets[each] = *lent[arena], offset

    def windows(self, bound: BoundLaunch) -> tuple[Window, ...]:
        windows = []
        for each, window in zip(bound.places, bound.launch.windows, strict=True):
            index, buffer, base = self._offsets.get(each) or (self.indices[each[0]], each[1], 0)
            windows.append(Window(index, buffer, base + window.offset, window.size))
        return tuple(windows)


def _exposed(launches: Sequence[BoundLaunch]) -> set[Place]:
    """What users' own shaders write. A store out of range may land anywhere in the same buffer."""
    return {
        each
        for bound in launches
        if bound.shader.module
        for each in compress(bound.places, bound.shader.writable)
    }


def _lifetime(where: Place, uses: Sequence[int], waits: Sequence[bool]) -> Lifetime:
    storage, buffer = where
    size, last = storage.sizes[buffer], uses[-1]
    if size <= _SMALL_BYTES:
        last += [*waits[last + 1 : last + 1 + _LINGER], True].index(True)
    return Lifetime(size, range(uses[0], last + 1), frozenset(uses), storage.host)
