"""The losses that a run can minimise, each a function of a micro-batch."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import shadegrad as sg
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.ops import checks
from shadegrad.train.batch import Batch

LOSSES = ("sft", "dpo")


@dataclass(frozen=True)
class Objective:
    """A loss for `finetune`, which minimises its mean over a step's learned tokens, or over its pairs.

    `function` gives a value for each token of a `Batch` or, with `pairs`, for each entry of `Batch.answers`.
    It may give their sum instead. With `figures`, it gives a tuple of the loss and of those.
    """

    function: Callable[[Batch], sg.Tensor | Sequence[sg.Tensor]]
    _: KW_ONLY
    pairs: bool = False
    figures: Sequence[str] = ()
    """The names of further values, whose means are reported."""
    name: str = ""
    """A checkpoint resumes only under the same. By default it is the function's."""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ArgumentTypeError(f"Objective: function is {reprlib.repr(self.function)}; give a function")
        checks.flag("pairs", self.pairs)
        if isinstance(self.figures, str) or not all(isinstance(each, str) for each in self.figures):
            raise ArgumentTypeError(f"Objective: figures is {self.figures!r}; give a list of names")
        object.__setattr__(self, "figures", tuple(self.figures))
        object.__setattr__(self, "name", self.name or getattr(self.function, "__name__", "own"))

    def sums(self, batch: Batch) -> list[sg.Tensor]:
        """Of the loss and of each figure, over the tokens or pairs that count."""
        result = self.function(batch)
        values: list[Any] = list(result) if isinstance(result, tuple | list) else [result]
        if len(values) != 1 + len(self.figures) or not all(isinstance(x, sg.Tensor) for x in values):
            raise ArgumentTypeError(
                f"the loss {self.name} returned {reprlib.repr([type(x).__name__ for x in values])}; "
                f"return a tensor for each of {', '.join(['loss', *self.figures])}"
            )
        return [self._sum(each, batch) if each.shape else each for each in values]

    def _sum(self, values: sg.Tensor, batch: Batch) -> sg.Tensor:
        counts = batch.paired if self.pairs else batch.learned
        if values.shape != counts.shape:
            raise ArgumentError(
                f"the loss {self.name} returned the shape {values.shape}; return {counts.shape}, with a "
                f"value for each {'pair' if self.pairs else 'token'}, or their sum"
            )
        return sg.sum(sg.where(counts, values.astype("f32"), 0.0))


def sft(batch: Batch) -> sg.Tensor:
    return batch.cross_entropy("sum")


def dpo(batch: Batch, beta: float) -> tuple[sg.Tensor, ...]:
    # The base goes first, so that its temporaries are gone before the tape fills.
    gains = batch.base.cross_entropy() - batch.cross_entropy()
    # Differences are summed, as the log-probability of a long answer is too large for f32 to keep them.
    chosen, rejected = batch.answers(gains)
    margin = beta * (chosen - rejected)
    return sg.softplus(-margin), margin > 0, margin


def objective_for(loss: str | Objective, dpo_beta: float) -> Objective:
    """From the settings of those names."""
    if isinstance(loss, Objective):
        return loss
    if loss == "sft":
        return Objective(sft)
    figures = ("reward_accuracy", "reward_margin")
    return Objective(partial(dpo, beta=dpo_beta), pairs=True, figures=figures, name="dpo")
