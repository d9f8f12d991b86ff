"""Named choices: drawn at random, written as text, replayed and shrunk."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import hypothesis
from hypothesis import strategies
from hypothesis.database import InMemoryExampleDatabase

from shadegrad.core.cases import Draw
from shadegrad.core.errors import ArgumentError

T = TypeVar("T")
Choices = Mapping[str, int]
"""A choice that is left out is 0, the simplest."""

_ROUND_LENGTHS = sorted(
    {*range(1, 10), *((1 << bits) + step for bits in range(4, 31) for step in (-1, 0, 1))}
)
_SMALL = 9
_PRIMES = (2, 3, 5, 7, 13, 31, 37, 61, 67, 127, 131, 257, 509, 1021, 4099, 8191, 32771, 65537, 1000003)


class Chooser(Draw):
    """Draws from `rng` if there is one, else replays `given`; either way `made` is the record.

    No length is below `least`, unless its own range ends there.
    """

    def __init__(self, rng: random.Random | None = None, given: Choices | None = None, least: int = 0):
        self._rng, self._given, self.least = rng, given or {}, least
        self.made: dict[str, int] = {}
        self.huge = False

    def _record(self, name: str, value: int) -> int:
        if value:
            self.made[name] = value
        return value

    def choice(self, name: str, values: Sequence[T]) -> T:
        index = int(self._rng.random() * len(values)) if self._rng else self._given.get(name, 0)
        return values[self._record(name, min(index, len(values) - 1))]

    def length(self, name: str, most: int, *, huge: int = 0, least: int = 0) -> int:
        ceiling = max(most, huge if self.huge else 0)
        wanted = _awkward(self._rng, most, ceiling) if self._rng else self._given.get(name, 0)
        least = max(least, min(most, self.least))
        return self._record(name, max(least, min(wanted, ceiling)))


def _awkward(rng: random.Random, most: int, ceiling: int) -> int:
    if ceiling > most and rng.random() < 0.7:
        return (ceiling >> rng.randrange(6)) + rng.choice((-1, 0, 0, 1))
    kind = rng.random()
    if kind < 0.03:
        return 0
    if kind < 0.13:
        return 1
    if kind < 0.3:
        return rng.choice([prime for prime in _PRIMES if prime <= most] or [1])
    if kind < 0.75 and most >= 4:
        tile = 1 << rng.randrange(2, most.bit_length())
        return tile * rng.randint(1, most // tile) + rng.choice((-1, 0, 0, 0, 1))
    return rng.randint(1, max(1, most))


def to_text(choices: Choices) -> str:
    return ",".join(f"{name}={value}" for name, value in choices.items())


def from_text(text: str) -> Choices:
    pairs = [item.strip().partition("=") for item in text.split(",") if item.strip()]
    if not all(name and value.isdecimal() for name, _, value in pairs):
        raise ArgumentError(f"--replay: cannot read {text!r}; copy the command that the fuzzer printed")
    return {name: int(value) for name, _, value in pairs}


class _StillFails(Exception):
    pass


def shrink(choices: Choices, fails: Callable[[Choices], bool]) -> Choices:
    """The simplest choices that Hypothesis finds to fail still."""
    verdicts: dict[tuple[int, ...], bool] = {tuple(choices.values()): True}
    simplest = dict(choices)
    ranges = [strategies.integers(0, (1 << value.bit_length()) - 1) for value in choices.values()]

    @hypothesis.settings(
        database=InMemoryExampleDatabase(),
        phases=(hypothesis.Phase.reuse, hypothesis.Phase.shrink),
        deadline=None,
        verbosity=hypothesis.Verbosity.quiet,
        # Under CI=true Hypothesis would derandomise, which turns its database off.
        derandomize=False,
    )
    @hypothesis.given(strategies.tuples(*ranges))
    def attempt(drawn: tuple[int, ...]) -> None:
        values = tuple(map(min, drawn, choices.values()))
        candidate = dict(zip(choices, values, strict=True))
        if values not in verdicts:
            verdicts[values] = fails(candidate)
        if verdicts[values]:
            # Hypothesis ends by running its simplest failure again.
            simplest.update(candidate)
            raise _StillFails

    # Hypothesis shrinks only what it has drawn itself. Bytes of all ones make it draw the top of every
    # range, which `min` turns into the known failure, and it keeps that in its database.
    with suppress(_StillFails):
        attempt.hypothesis.fuzz_one_input(b"\xff" * 16 * (len(choices) + 1))  # type: ignore[attr-defined]
    with suppress(_StillFails):
        attempt()
    # Hypothesis searches by halving, which passes over a mistake that shows only at the edge of a tile.
    for name, value in simplest.items():
        shorter = (length for length in _ROUND_LENGTHS if length < value > _SMALL)
        simplest[name] = next((length for length in shorter if fails({**simplest, name: length})), value)
    return {name: value for name, value in simplest.items() if value}
