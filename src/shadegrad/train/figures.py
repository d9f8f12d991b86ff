"""What a step of training gave, for `on_step`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields

from shadegrad.core.errors import ArgumentError

HELD_OUT = "held_out_"


@dataclass(frozen=True, eq=False)
class StepFigures(dict[str, float]):
    """Each figure that was measured is both an attribute and a key, those of `extra` included."""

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

    def __post_init__(self) -> None:
        named = {name: value for name, value in vars(self).items() if name != "extra" and value is not None}
        self.update({**named, **self.extra})

    def __getattr__(self, name: str) -> float:
        if name not in self:
            raise AttributeError(f"this step has no figure {name!r}; it has {', '.join(self)}")
        return self[name]


OnStep = Callable[[StepFigures], object]


def check_own_names(names: Sequence[str]) -> None:
    """A loss's own figures share the log and the mapping with the usual ones."""
    taken = {each.name for each in fields(StepFigures)}
    for name in names:
        if name in taken or name.startswith(HELD_OUT):
            raise ArgumentError(f"the loss has a figure named {name!r}, a name that is taken; rename it")
        taken.add(name)
