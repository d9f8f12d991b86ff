"""What reading an interface comes to in every language."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

from shadegrad.core.errors import ArgumentError, ShaderError
from shadegrad.core.module import Buffer, Grid, Type

ONLY_BUFFERS = "only storage buffers, uniform blocks and push constants can be bound"


class Use(Flag):
    LOAD = auto()
    STORE = auto()
    LENGTH = auto()
    SWAP = auto()


class Declared(NamedTuple):
    """One declaration of a storage buffer."""

    place: tuple[int, int]
    """Its set or group, and its binding."""
    name: str
    type: Type
    use: Use


def buffers_of(declarations: Iterable[Declared]) -> tuple[list[tuple[int, int]], tuple[Buffer, ...]]:
    """The places in order, and a buffer for each. Declarations with one place are aliases."""
    by_place: defaultdict[tuple[int, int], list[Declared]] = defaultdict(list)
    for each in declarations:
        by_place[each.place].append(each)
    places, buffers = sorted(by_place), list[Buffer]()
    for place in places:
        aliases = [each for each in by_place[place] if each.use] or by_place[place]
        loads, stores, measures, swaps = (any(use in each.use for each in aliases) for use in Use)
        name = aliases[0].name
        if any(buffer.name == name for buffer in buffers):
            name = f"{name}_{len(buffers)}"
        types = tuple(each.type for each in by_place[place])
        buffers.append(
            Buffer(name, "read" if not stores else "update" if loads else "write", types, measures, swaps)
        )
    return places, tuple(buffers)


def choose_entry(names: Sequence[str], wanted: str | None) -> str:
    if not names:
        raise ShaderError("it has no compute entry point")
    chosen = wanted or (names[0] if len(names) == 1 else "main")
    if chosen not in names:
        raise ArgumentError(f"there is no entry point {chosen}; give entry= one of {', '.join(names)}")
    return chosen


def workgroup_of(sizes: Sequence[Any]) -> Grid:
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int) and size >= 1 for size in sizes):
        raise ShaderError(
            f"its workgroup has the size {tuple(sizes)}; each of up to three axes needs at least 1"
        )
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z
