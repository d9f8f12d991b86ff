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
from shadegrad.runtime.graph import Call, Graph
from shadegrad.runtime.passes.offload import offload
from shadegrad.train.batch import Batch
from shadegrad.train.objectives import objective_for
from shadegrad.train.rows.packing import counted, empty_rows, example_bounds, pair_count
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


def _turning_point(graph: Graph) -> Call:
    """Where the forward pass ends: at the last fused loss, or without one where the totals are added to."""
    fused = [call for call in graph.calls if call.op is FORWARD]
    return fused[-1] if fused else next(call for call in graph.calls if call.changed and not call.made)


class Loss:
    """The settings' objective. Unless rows are `packed`, each holds one example."""

    def __init__(self, decoder: Decoder, settings: Settings, packed: bool) -> None:
        assert settings.context is not None
        self.decoder, self._precision, self._packed = decoder, settings.precision, packed
        self.shape = settings.micro_batch, settings.context
        """Of the tokens that go through the model together."""
        self.stretch = stretch_length(*self.shape)
        self.objective = objective_for(settings.loss, settings.dpo_beta)
        self.totals = sg.zeros((1 + len(self.objective.figures),), device=decoder.device)
        """Of the loss, and of each of the objective's figures."""
        self.total = self.totals[0]
        self._share = sg.zeros((), device=decoder.device)

    def begin(self, rows: Array) -> None:
        """Starts a mean over these rows, those of all ranks, so that each token or pair weighs the same."""
        self.totals.zero_()
        self._share.copy_(1 / (pair_count(rows) if self.objective.pairs else counted(rows)))

    def inputs(self, rows: Array) -> list[Array]:
        """What the traced functions take."""
        return [rows, example_bounds(rows)] if self._packed else [rows]

    def trace_gradients(self, saving: Saving, layers: int | None = None) -> Trace:
        """It adds to `totals` and to the adapter's gradient. `layers` cuts the model short, for estimates."""
        decoder = self.decoder if layers is None else self.decoder.first_blocks(layers)
        traced = self._trace(lambda *inputs: self._add(decoder, saving, *inputs).backward())
        if saving == Saving.HOST:
            offload(traced.graph, across=_turning_point(traced.graph))
        return traced

    def trace_evaluation(self) -> Trace:
        """It adds to `totals`."""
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
        tokens, _, positions, _ = rows.transpose(0, 1)
        long = _long_examples(decoder.description.short_context, positions, bounds)

        def hidden(model: Decoder) -> sg.Tensor:
            learns = model.adapter is not None
            return model.hidden(
                tokens,
                Step(positions, tokens.shape[1], long, bounds),
                recompute=learns and saving >= Saving.LAYERS,
                stretch=self.stretch,
                recompute_stretches=learns and saving >= Saving.STRETCHES,
            )

        batch = Batch(decoder, rows, hidden, self.objective.pairs)
        means: list[sg.Tensor] = [self._share * each for each in self.objective.sums(batch)]
        for total, mean in zip(self.totals, means, strict=True):
            total += mean.detach()
        return means[0]
