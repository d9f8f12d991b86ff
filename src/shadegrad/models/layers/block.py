"""A block is a mixer, through which tokens read earlier ones, and a feed-forward, which takes each alone.

Training sends long rows through a block in stretches. Only `Mixer.mix` sees a whole row.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import shadegrad as sg
from shadegrad.core.view import Shape
from shadegrad.models.layers.parameters import Constant, Parameters
from shadegrad.models.layers.step import Capacity, State, StateSpec, Step


class Prepared(NamedTuple):
    """A stretch, as tensors of [batch, tokens, ...]."""

    inputs: Sequence[sg.Tensor]
    """They are joined along the tokens, for `mix`."""
    gates: Sequence[sg.Tensor] = ()
    """They go straight to `finish`."""


@dataclass(frozen=True, kw_only=True)
class Mixer(ABC):
    reuses: int | None = None
    """An earlier block. `mix` gets that block's state, and its inputs after this one's own."""

    @abstractmethod
    def shapes(self, width: int) -> dict[str, Shape]:
        """Its tensors, by GGUF's names without `blk.N.`."""

    @abstractmethod
    def state(self, capacity: Capacity) -> dict[str, StateSpec]:
        """What it keeps in a session."""

    def constants(self) -> Iterable[Constant]:
        """What it looks up in `Parameters.constants`."""
        return ()

    @abstractmethod
    def prepare(self, parameters: Parameters, step: Step, x: sg.Tensor) -> Prepared:
        """For a stretch, of which `step` has the positions."""

    @abstractmethod
    def mix(self, parameters: Parameters, step: Step, state: State, *inputs: sg.Tensor) -> sg.Tensor:
        """Gives [batch, tokens, ...], and brings the state up to date in place."""

    @abstractmethod
    def finish(self, parameters: Parameters, mixed: sg.Tensor, *gates: sg.Tensor) -> sg.Tensor:
        """For a stretch, what is added to the residual stream."""


class FeedForward(ABC):
    @abstractmethod
    def shapes(self, width: int) -> dict[str, Shape]:
        """Its tensors, by GGUF's names without `blk.N.`."""

    @abstractmethod
    def __call__(self, parameters: Parameters, x: sg.Tensor) -> sg.Tensor:
        """From [batch, tokens, width] to the same."""


@dataclass(frozen=True, kw_only=True)
class Block:
    """Each half has a norm before it and a residual sum after it. A subclass may wire them otherwise."""

    mixer: Mixer
    feed_forward: FeedForward
    biases: frozenset[str] = frozenset()
    """The parts that have one."""
    post_norms: bool = False
    """Whether each half's result has a norm too."""
    residual_scale: float = 1.0
    """Multiplies each half's result."""

    def shapes(self, width: int) -> dict[str, Shape]:
        weights = {"attn_norm.weight": (width,), **self.mixer.shapes(width)}
        weights |= {"ffn_norm.weight": (width,), **self.feed_forward.shapes(width)}
        if self.post_norms:
            weights |= {"post_attention_norm.weight": (width,), "post_ffw_norm.weight": (width,)}
        shapes = {}
        for name, shape in weights.items():
            shapes[name] = shape
            if (part := name.removesuffix(".weight")) in self.biases:
                shapes[part + ".bias"] = shape[:-1]
        return shapes

    def prepare(self, parameters: Parameters, step: Step, x: sg.Tensor) -> Prepared:
        return self.mixer.prepare(parameters, step, parameters.norm("attn_norm", x))

    def finish(
        self, parameters: Parameters, x: sg.Tensor, mixed: sg.Tensor, own_input: sg.Tensor | None
    ) -> sg.Tensor:
        """The block's output for a stretch, from its input `x`, the mixer's result and any `BlockInputs`."""
        x = self.add(parameters, "post_attention_norm", x, mixed)
        update = self.feed_forward(parameters, parameters.norm("ffn_norm", x))
        return self.add(parameters, "post_ffw_norm", x, update)

    def add(self, parameters: Parameters, post_norm: str, x: sg.Tensor, update: sg.Tensor) -> sg.Tensor:
        update = parameters.norm(post_norm, update) if self.post_norms else update
        total: sg.Tensor = x + (update if self.residual_scale == 1 else update * self.residual_scale)
        return total


class BlockInputs(ABC):
    """Gives each block an input of its own, computed from the tokens."""

    @abstractmethod
    def shapes(self, vocabulary: int, width: int) -> dict[str, Shape]:
        """Its tensors, which lie outside the blocks."""

    @abstractmethod
    def __call__(
        self, parameters: Parameters, tokens: sg.Tensor, embedded: sg.Tensor, blocks: slice
    ) -> sg.Tensor:
        """[batch, tokens, those blocks, size] for a stretch. `embedded` is the first block's input."""
