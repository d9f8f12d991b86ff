"""The rotation of a layer's queries and keys."""

from dataclasses import dataclass

import shadegrad as sg
from shadegrad.models.layers.parameters import Constant, Parameters
from shadegrad.models.layers.step import Step


@dataclass(frozen=True)
class Rope:
    frequencies: Constant
    """One for each pair that rotates. They may be fewer than half a head."""
    gain: float = 1.0
    interleaved: bool = False
    """Whether a pair is two neighbours. Otherwise the rotated part's two halves are paired."""
    long_frequencies: Constant = ()
    """LongRoPE's, for every token of a text that is longer than the model's `short_context`."""

    def constants(self) -> list[Constant]:
        return [each for each in (self.frequencies, self.long_frequencies) if each]

    def __call__(self, parameters: Parameters, step: Step, x: sg.Tensor) -> sg.Tensor:
        """For [batch, tokens, heads, head size]."""

        def rotated(table: sg.Tensor) -> sg.Tensor:
            return sg.rope(x, step.positions, table, interleaved=self.interleaved, gain=self.gain)

        short = parameters.constants[self.frequencies]
        if step.long is None or not self.long_frequencies:
            return rotated(short)
        long = parameters.constants[self.long_frequencies]
        if step.long.size == 1:
            # One rotation, which still fuses with the cache's writes.
            return rotated(sg.where(step.long[0], long, short))
        return sg.where(step.long[..., None, None], rotated(long), rotated(short))
