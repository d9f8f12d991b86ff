"""The device's side of training: plans for the gradients of some rows, the update, and the loss."""

from collections.abc import Callable, Iterator

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import Array
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.decoder import Decoder
from shadegrad.train.loss import Loss
from shadegrad.train.memory import bind_step, free_memory
from shadegrad.train.packing import empty_rows
from shadegrad.train.ranks import ALONE, Ranks
from shadegrad.train.settings import Settings


class Steps:
    """Rows are as `packing.pack` gives them. Every rank gets them all, and works on its share.

    Unless they are `packed`, each holds one example. With `evaluates` there is a plan for `evaluate` too.
    """

    def __init__(
        self,
        decoder: Decoder,
        lora: Lora,
        settings: Settings,
        ranks: Ranks = ALONE,
        packed: bool = True,
        evaluates: bool = False,
    ) -> None:
        self._decoder, self._settings, self._ranks, self.lora = decoder, settings, ranks, lora
        decoder.adapter = lora
        self.optimiser = sg.optim.AdamW(
            [lora.parameters],
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
        )
        lora.parameters.grad = sg.zeros(lora.parameters.shape, device=decoder.device)
        self._loss = Loss(decoder, settings, packed)
        self._update = sg.capture(self._apply_gradients)
        # The ranks' summed gradients and a checkpoint's moments are uploaded through a tensor of this size.
        room = sg.zeros(lora.parameters.shape, device=decoder.device)
        # Last, so that all else is counted out of the free memory.
        free = free_memory(decoder.device, ranks.local_count)
        self.plans = bind_step(self._loss, settings.recompute, evaluates, free)
        del room

    def train(self, rows: Array, rate: float) -> tuple[float, float]:
        """One step. Gives the mean loss and the gradients' norm. Unless that is finite, nothing changes."""
        self.optimiser.lr = rate
        self._run(self.plans.gradients, rows)
        if self._ranks.count > 1:
            gradients = self.lora.parameters.grad
            assert gradients is not None
            gradients.copy_(self._ranks.sum(gradients.numpy()))
        self._update()
        assert self.optimiser.grad_norm is not None
        return self._mean(), self.optimiser.grad_norm.item()

    def evaluate(self, rows: Array) -> float:
        assert self.plans.evaluation
        self._run(self.plans.evaluation, rows)
        return self._mean()

    def _mean(self) -> float:
        return float(self._ranks.sum(self._loss.total.numpy().reshape(1))[0])

    def _run(self, plan: Callable[..., object], rows: Array) -> None:
        self._loss.begin(rows)
        for part in self._parts(rows[self._ranks.rank :: self._ranks.count]):
            plan(*self._loss.inputs(part))

    def _parts(self, rows: Array) -> Iterator[Array]:
        size = self._settings.micro_batch
        for first in range(0, len(rows), size):
            part = rows[first : first + size]
            yield np.concatenate([part, empty_rows(size - len(part), rows.shape[-1])])

    def _apply_gradients(self) -> None:
        self.optimiser.step()
        self.optimiser.zero_grad(set_to_none=False)
