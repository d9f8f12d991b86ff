"""What a step of training gave, for `on_step`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

from shadegrad.core.errors import ArgumentError

HELD_OUT = "held_out_"


@dataclass(frozen=True)
class StepFigures(Mapping[str, float]):
    """It is also a flat mapping of the figures that were measured, as loggers take it."""

    step: int
    """Steps done, from 1 to `total`."""
    total: int
    epoch: float
    """Passes over the data so far."""
    loss: float
    learning_rate: float
    grad_norm: float
    """Before clipping."""
    tokens: int
    """In the step's rows on all ranks, without padding."""
    seconds: float
    held_out_loss: float | None
    """None unless it was measured after this step."""
    extra: Mapping[str, float]
    """The loss's own figures. The names of those on the held-out data start with `held_out_`."""

    def _flat(self) -> dict[str, float]:
        named = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "extra"}
        return {**self.extra, **{name: value for name, value in named.items() if value is not None}}

    def __getitem__(self, name: str) -> float:
        return self._flat()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._flat())

    def __len__(self) -> int:
        return len(self._flat())


OnStep = Callable[[StepFigures], object]


def check_own_names(names: Sequence[str]) -> None:
    """A loss's own figures share the log and the mapping with the usual ones."""
    taken = {each.name for each in fields(StepFigures)}
    for name in names:
        if name in taken or name.startswith(HELD_OUT):
            raise ArgumentError(f"the loss has a figure named {name!r}, a name that is taken; rename it")
        taken.add(name)
