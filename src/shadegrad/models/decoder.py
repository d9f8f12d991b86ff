"""One decoder for every family. It holds the weights, which nothing changes, and runs the blocks in turn."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np

import shadegrad as sg
from shadegrad.models.adapters.lora import HEAD, Lora
from shadegrad.models.description import Description
from shadegrad.models.layers.parameters import Parameters
from shadegrad.models.layers.step import Step

Tensors = Sequence[sg.Tensor]


def _split(tensor: sg.Tensor, length: int | None) -> list[sg.Tensor]:
    """Views of at most `length` tokens."""
    if length is None or tensor.shape[1] <= length:
        return [tensor]
    return [tensor[:, at : at + length] for at in range(0, tensor.shape[1], length)]


def _join(parts: Tensors) -> sg.Tensor:
    return sg.concatenate(parts, 1) if len(parts) > 1 else parts[0]


def _split_step(step: Step, length: int | None) -> list[Step]:
    steps = [replace(step, positions=each) for each in _split(step.positions, length)]
    if step.long is None or step.long.shape[1] == 1:
        return steps
    return [replace(each, long=long) for each, long in zip(steps, _split(step.long, length), strict=True)]


class Decoder:
    def __init__(self, description: Description, weights: Mapping[str, sg.Tensor]) -> None:
        self.description, self.weights = description, weights
        self.adapter: Lora | None = None
        self.table = weights["token_embd.weight"]
        self.head = weights.get("output.weight", self.table)
        self.device = self.table.device
        constants = {each for block in description.blocks for each in block.mixer.constants()}
        self._constants = {each: sg.tensor(np.array(each), device=self.device) for each in constants}

    def first_blocks(self, count: int | None) -> "Decoder":
        """The same weights and adapter, in a model that ends after so many blocks."""
        short = copy(self)
        short.description = replace(self.description, blocks=self.description.blocks[:count])
        return short

    def without_adapter(self) -> "Decoder":
        """The base model, on the same weights."""
        base = copy(self)
        base.adapter = None
        return base

    def hidden(
        self,
        tokens: sg.Tensor,
        step: Step,
        recompute: bool = False,
        *,
        stretch: int | None = None,
        recompute_stretches: bool = False,
    ) -> sg.Tensor:
        """What the head reads, [batch, tokens, width]. With `recompute`, only each block's input is kept.

        All but the mixing takes `stretch` tokens of each row at a time. With `recompute_stretches`, the
        backward pass holds the feed-forward's intermediates for only one stretch at a time.
        """
        described = self.description
        parameters = Parameters(self.weights, self._constants, described.norm_eps, self.adapter)
        ids, steps = _split(tokens, stretch), _split_step(step, stretch)
        stretches: Tensors = [self._embed(each) for each in ids]
        own_input = self._block_inputs(parameters, tokens, at_once=step.start is not None)
        reused: dict[int | None, Tensors] = {block.mixer.reuses: () for block in described.blocks}

        def finish(
            index: int, ids: sg.Tensor, x: sg.Tensor, mixed: sg.Tensor, *gates: sg.Tensor
        ) -> sg.Tensor:
            """The rest of a block after `mix`, in which no token reads another."""
            block, own = described.blocks[index], parameters.of_block(index)
            return block.finish(own, x, block.mixer.finish(own, mixed, *gates), own_input(index, ids))

        def run(index: int, *stretches: sg.Tensor) -> tuple[Tensors, Tensors]:
            block, own = described.blocks[index], parameters.of_block(index)
            prepared = [block.prepare(own, *each) for each in zip(steps, stretches, strict=True)]
            inputs = [_join(parts) for parts in zip(*(each.inputs for each in prepared), strict=True)]
            source = block.mixer.reuses
            state = step.states[index if source is None else source] if step.states else {}
            mixed = _split(block.mixer.mix(own, step, state, *inputs, *reused[source]), stretch)
            rest: Callable[..., sg.Tensor] = partial(finish, index)
            each_stretch = zip(ids, stretches, mixed, prepared, strict=True)
            given = [(own_ids, x, part, *gates) for own_ids, x, part, (_, gates) in each_stretch]
            outputs = [sg.recompute(rest, *each) if recompute_stretches else rest(*each) for each in given]
            return outputs, inputs if index in reused else ()

        for index in range(len(described.blocks)):
            stretches, kept = sg.recompute(run, index, *stretches) if recompute else run(index, *stretches)
            if kept:
                reused[index] = kept
        # The logits' scale is applied here, so that the fused loss has it too.
        return _join([_scaled(parameters.norm("output_norm", x), described.logit_scale) for x in stretches])

    def logits(self, hidden: sg.Tensor) -> sg.Tensor:
        logits, cap = sg.linear(hidden, self.head), self.description.logit_softcap
        logits = self.adapter.apply(HEAD, hidden, logits) if self.adapter else logits
        capped: sg.Tensor = sg.tanh(logits / cap) * cap if cap else logits
        return capped

    def cross_entropy(
        self, hidden: sg.Tensor, targets: sg.Tensor, *, reduction: str = "mean", ignore_index: int = -100
    ) -> sg.Tensor:
        """Of `logits(hidden)`, which are never held. Every loss reaches the head through this."""
        return sg.linear_cross_entropy(
            hidden,
            self.head,
            targets,
            low_rank=self.adapter.head_term(hidden) if self.adapter else None,
            softcap=self.description.logit_softcap,
            reduction=reduction,
            ignore_index=ignore_index,
        )

    def _embed(self, tokens: sg.Tensor) -> sg.Tensor:
        rows = sg.embedding(tokens, self.table)
        rows = self.adapter.embed(tokens, rows) if self.adapter else rows
        return _scaled(rows, self.description.embedding_scale)

    def _block_inputs(
        self, parameters: Parameters, tokens: sg.Tensor, at_once: bool
    ) -> Callable[[int, sg.Tensor], sg.Tensor | None]:
        """For a block and a stretch's tokens. All at once takes fewer dispatches, but more memory."""
        if (make := self.description.block_inputs) is None:
            return lambda *_: None
        if at_once:
            whole = make(parameters, tokens, self._embed(tokens), slice(None))
            return lambda index, _: whole[:, :, index]
        return lambda index, ids: make(parameters, ids, self._embed(ids), slice(index, index + 1))[:, :, 0]


def _scaled(x: sg.Tensor, scale: float) -> sg.Tensor:
    return x if scale == 1 else x * scale
