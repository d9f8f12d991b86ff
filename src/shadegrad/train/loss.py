"""The loss of some rows and its gradient, traced with each way of saving memory."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial

import shadegrad as sg
from shadegrad.core.dtypes import Array
from shadegrad.core.integers import ceil_div, round_up
from shadegrad.models.decoder import Decoder
from shadegrad.models.layers.step import Step
from shadegrad.ops.linear_cross_entropy import FORWARD
from shadegrad.runtime.capture.tracing import Trace, trace
from shadegrad.runtime.passes.offload import offload
from shadegrad.train.packing import IGNORED, counted, empty_rows, example_bounds
from shadegrad.train.settings import Settings

_STRETCH_TOKENS = 4096
"""Enough to occupy a large GPU."""
_MOST_STRETCHES = 8
"""With this many, the feed-forward takes less memory than attention does. More would only lengthen plans."""
_STRETCH_GRAIN = 32


class Saving(IntEnum):
    """How a step saves memory. Each includes those before it."""

    NOTHING = 0
    LAYERS = 1
    """Layers are computed again in the backward pass."""
    STRETCHES = 2
    """So is each stretch of a feed-forward, just before its own gradient."""
    HOST = 3
    """The layers' inputs wait in host memory."""


def stretch_length(rows: int, context: int) -> int:
    """The tokens of each row that go through the feed-forward together.

    It sets the order of the gradients' sums, so it does not depend on the saving or on the free memory.
    """
    count = min(ceil_div(rows * context, _STRETCH_TOKENS), _MOST_STRETCHES)
    return min(round_up(ceil_div(context, count), _STRETCH_GRAIN), context)


def _long_examples(short: int | None, positions: sg.Tensor, bounds: sg.Tensor | None) -> sg.Tensor | None:
    """`Step.long`. An example has one token more than it takes places, and padding has the position 0."""
    if short is None or short > positions.shape[1]:
        return None
    places = positions[:, short - 1 : short] + 1 if bounds is None else bounds[..., 1] - bounds[..., 0]
    long: sg.Tensor = places >= short
    return long


class Loss:
    """Rows are as `packing.pack` gives them. Unless they are `packed`, each holds one example."""

    def __init__(self, decoder: Decoder, settings: Settings, packed: bool) -> None:
        assert settings.context is not None
        self.decoder, self._precision, self._packed = decoder, settings.precision, packed
        self.shape = settings.micro_batch, settings.context
        """Of the tokens that go through the model together."""
        self.stretch = stretch_length(*self.shape)
        self.total = sg.zeros((), device=decoder.device)
        self._share = sg.zeros((), device=decoder.device)

    def begin(self, rows: Array) -> None:
        """Starts a mean over these rows. They are those of all ranks, so that each token weighs the same."""
        self.total.zero_()
        self._share.copy_(1 / counted(rows))

    def inputs(self, rows: Array) -> list[Array]:
        """What the traced functions take."""
        return [rows, example_bounds(rows)] if self._packed else [rows]

    def trace_gradients(self, saving: Saving, layers: int | None = None) -> Trace:
        """It adds to `total` and to the adapter's gradient. `layers` cuts the model short, for estimates."""
        decoder = self.decoder if layers is None else self.decoder.first_blocks(layers)
        traced = self._trace(lambda *inputs: self._add(decoder, saving, *inputs).backward())
        if saving == Saving.HOST:
            offload(traced.graph, across=next(call for call in traced.graph.calls if call.op is FORWARD))
        return traced

    def trace_evaluation(self) -> Trace:
        """It adds to `total`."""
        with sg.no_grad():
            return self._trace(partial(self._add, self.decoder, Saving.NOTHING))

    def _trace(self, function: Callable[..., object]) -> Trace:
        examples = [
            sg.tensor(each, device=self.decoder.device) for each in self.inputs(empty_rows(*self.shape))
        ]
        with sg.precision(self._precision):
            return trace(function, *examples)

    def _add(
        self, decoder: Decoder, saving: Saving, rows: sg.Tensor, bounds: sg.Tensor | None = None
    ) -> sg.Tensor:
        tokens, targets, positions, _ = rows.transpose(0, 1)
        long = _long_examples(decoder.description.short_context, positions, bounds)
        hidden = decoder.hidden(
            tokens,
            Step(positions, tokens.shape[1], long, bounds),
            recompute=saving >= Saving.LAYERS,
            stretch=self.stretch,
            recompute_stretches=saving >= Saving.STRETCHES,
        )
        cap = decoder.description.logit_softcap
        loss: sg.Tensor = self._share * sg.linear_cross_entropy(
            hidden, decoder.head, targets, softcap=cap, reduction="sum", ignore_index=IGNORED
        )
        self.total += loss.detach()
        return loss
