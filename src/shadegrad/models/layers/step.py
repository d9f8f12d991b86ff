"""What a layer knows of the tokens that go through it, and what it keeps from one step to the next."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import shadegrad as sg
from shadegrad.core.view import Shape


class Capacity(NamedTuple):
    """What a session must have room for."""

    context: int
    chunk: int
    """The most tokens of one step."""
    cache_type: str


class StateSpec(NamedTuple):
    """A tensor that a mixer keeps for each sequence."""

    shape: Shape
    """Without the leading axis of sequences."""
    dtype: str = "f32"
    kind: Literal["recurrent", "ring", "cache"] = "recurrent"
    """A recurrent state sums up all earlier tokens, so it must be cleared before a new text. A ring or a
    cache has a row for each token, and a cache is never cleared, as nothing reads past its length."""
    initial: float = 0.0
    shared: bool = False
    """Whether all blocks that list this name get the same tensor."""


State = Mapping[str, sg.Tensor]
"""A mixer's tensors in a session, by the names that it listed. It is empty in training."""


@dataclass(frozen=True, eq=False)
class Step:
    """One pass of [batch, tokens] through the model. In training, it has no `start` and no state."""

    positions: sg.Tensor
    """i32 [batch, tokens]: each token's place in its own text."""
    context: int
    """No position reaches it, except those of padding."""
    long: sg.Tensor | None = None
    """bool [batch, 1 or tokens]: whether a token's text is longer than the model's `short_context`."""
    bounds: sg.Tensor | None = None
    """i32 [batch, tokens, 2] for packed examples, as `sg.attention` takes it."""
    start: sg.Tensor | None = None
    """i32 [batch]: how many tokens each sequence held before this step."""
    counts: sg.Tensor | None = None
    """i32 [batch]: how many of the tokens are real, unless all are. A recurrent state must skip the rest."""
    states: tuple[State, ...] = ()
    """Each block's."""
    shared: dict[Hashable, sg.Tensor] = field(default_factory=dict)
    """In a session, what one block computes for the later ones too, such as a mask."""
