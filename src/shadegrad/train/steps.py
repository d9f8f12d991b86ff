"""The device's side of training: plans for the gradients of some rows, the update, and the loss."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import Array
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.decoder import Decoder
from shadegrad.train.packing import IGNORED, counted, empty_rows
from shadegrad.train.ranks import ALONE, Ranks
from shadegrad.train.settings import Settings


class Steps:
    """Rows are as `packing.pack` gives them. Every rank gets them all, and works on its share.

    Unless they are `packed`, each holds one example, and needs no mask with a byte for each pair of tokens.
    """

    def __init__(
        self, decoder: Decoder, lora: Lora, settings: Settings, ranks: Ranks = ALONE, packed: bool = True
    ) -> None:
        self._packed = packed
        self._decoder, self._settings, self._ranks, self.lora = decoder, settings, ranks, lora
        decoder.adapter = lora
        self.optimiser = sg.optim.AdamW(
            [lora.parameters],
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
        )
        lora.parameters.grad = sg.zeros(lora.parameters.shape, device=decoder.device)
        self._total = sg.zeros((), device=decoder.device)
        self._share = sg.zeros((), device=decoder.device)
        """1 over the tokens that count in the whole step, on all ranks, so that each weighs the same."""
        self.recomputes = settings.recompute == "on"
        try:
            self._accumulate = self._capture(self._add_gradients)
        except sg.OutOfMemoryError:
            if settings.recompute != "auto":
                raise
            self.recomputes = True
        if self.recomputes and settings.recompute == "auto":
            # Outside the handler, whose traceback keeps the first attempt's memory.
            self._accumulate = self._capture(self._add_gradients)
        self._update = sg.capture(self._apply_gradients)

    def train(self, rows: Array, rate: float) -> tuple[float, float]:
        """One step. Gives the mean loss and the gradients' norm. Unless that is finite, nothing changes."""
        self.optimiser.lr = rate
        self._run(self._accumulate, rows)
        if self._ranks.count > 1:
            gradients = self.lora.parameters.grad
            assert gradients is not None
            gradients.copy_(self._ranks.sum(gradients.numpy()))
        self._update()
        assert self.optimiser.grad_norm is not None
        return self._loss(), self.optimiser.grad_norm.item()

    def prepare_evaluation(self) -> None:
        with sg.no_grad():
            self._measure = self._capture(partial(self._add_loss, recompute=False))

    def evaluate(self, rows: Array) -> float:
        self._run(self._measure, rows)
        return self._loss()

    def _loss(self) -> float:
        return float(self._ranks.sum(self._total.numpy().reshape(1))[0])

    def _run(self, plan: Callable[[Array], Any], rows: Array) -> None:
        self._total.zero_()
        self._share.copy_(1 / counted(rows))
        for part in self._parts(rows[self._ranks.rank :: self._ranks.count]):
            plan(part)

    def _parts(self, rows: Array) -> Iterator[Array]:
        size = self._settings.micro_batch
        for first in range(0, len(rows), size):
            part = rows[first : first + size]
            yield np.concatenate([part, empty_rows(size - len(part), rows.shape[-1])])

    def _capture(self, function: Callable[[sg.Tensor], object]) -> Callable[[Array], Any]:
        assert self._settings.context is not None
        example = empty_rows(self._settings.micro_batch, self._settings.context)
        with sg.precision(self._settings.precision):
            return sg.capture(function, sg.tensor(example, device=self._decoder.device))

    def _add_loss(self, rows: sg.Tensor, recompute: bool) -> sg.Tensor:
        decoder = self._decoder
        tokens, targets, positions, examples = rows.transpose(0, 1)
        together = examples[:, None, :, None] == examples[:, None, None, :] if self._packed else None

        def attend(index: int, q: sg.Tensor, k: sg.Tensor, v: sg.Tensor, **options: Any) -> sg.Tensor:
            window = decoder.description.layers[index].window
            mixed: sg.Tensor = sg.attention(q, k, v, mask=together, causal=True, window=window, **options)
            return mixed

        hidden, cap = decoder.hidden(tokens, positions, attend, recompute), decoder.description.logit_softcap
        loss: sg.Tensor = self._share * sg.linear_cross_entropy(
            hidden, decoder.head, targets, softcap=cap, reduction="sum", ignore_index=IGNORED
        )
        self._total += loss.detach()
        return loss

    def _add_gradients(self, rows: sg.Tensor) -> None:
        self._add_loss(rows, self.recomputes).backward()

    def _apply_gradients(self) -> None:
        self.optimiser.step()
        self.optimiser.zero_grad(set_to_none=False)
