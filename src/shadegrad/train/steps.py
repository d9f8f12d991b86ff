"""The device's side of training: plans for the gradients of some rows, the update, and the loss."""

from collections.abc import Callable

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import Array
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.decoder import Decoder
from shadegrad.runtime.capture.plan import CapturedPlan
from shadegrad.runtime.capture.tracing import trace
from shadegrad.train.loss import Loss
from shadegrad.train.memory import bind_step, free_memory
from shadegrad.train.ranks import ALONE, Ranks
from shadegrad.train.rows.packing import empty_rows
from shadegrad.train.settings import Settings


class Learner:
    """All that training keeps on the device beside its plans. It compiles none, so a dry run can make one."""

    def __init__(self, decoder: Decoder, lora: Lora, settings: Settings, packed: bool) -> None:
        decoder.adapter = lora
        self.optimiser = sg.optim.AdamW(
            [lora.parameters],
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
        )
        lora.parameters.grad = sg.zeros(lora.parameters.shape, device=decoder.device)
        self.loss = Loss(decoder, settings, packed)
        self.update = trace(self._apply_gradients)
        self.room = sg.zeros(lora.parameters.shape, device=decoder.device)
        """The ranks' summed gradients and a checkpoint's moments are uploaded through a tensor like it."""

    def _apply_gradients(self) -> None:
        self.optimiser.step()
        self.optimiser.zero_grad(set_to_none=False)


def _run(plan: Callable[..., object], loss: Loss, rows: Array, ranks: Ranks) -> None:
    """This rank's share of the rows, a micro-batch at a time."""
    loss.begin(rows)
    own, (size, context) = rows[ranks.rank :: ranks.count], loss.shape
    for first in range(0, len(own), size):
        part = own[first : first + size]
        plan(*loss.inputs(np.concatenate([part, empty_rows(size - len(part), context)])))


def _means(loss: Loss, ranks: Ranks) -> tuple[float, dict[str, float]]:
    """Of the loss, and of the objective's figures."""
    mean, *others = ranks.sum(loss.totals.numpy()).tolist()
    return mean, dict(zip(loss.objective.figures, others, strict=True))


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
        self._decoder, self._ranks, self.lora = decoder, ranks, lora
        learner = Learner(decoder, lora, settings, packed)
        self.optimiser, self._loss = learner.optimiser, learner.loss
        self._update = CapturedPlan(learner.update)
        self.figures: dict[str, float] = {}
        """The means of the objective's figures in the last `train` or `evaluate`."""
        # Last, so that all else is counted out of the free memory.
        free = free_memory(decoder.device, ranks.local_count)
        self.plans = bind_step(self._loss, settings.recompute, evaluates, free)
        del learner.room

    def train(self, rows: Array, rate: float) -> tuple[float, float]:
        """One step. Gives the mean loss and the gradients' norm. Unless that is finite, nothing changes."""
        self.optimiser.lr = rate
        _run(self.plans.gradients, self._loss, rows, self._ranks)
        if self._ranks.count > 1:
            gradients = self.lora.parameters.grad
            assert gradients is not None
            gradients.copy_(self._ranks.sum(gradients.numpy()))
        self._update()
        assert self.optimiser.grad_norm is not None
        mean, self.figures = _means(self._loss, self._ranks)
        return mean, self.optimiser.grad_norm.item()

    def evaluate(self, rows: Array) -> float:
        assert self.plans.evaluation
        _run(self.plans.evaluation, self._loss, rows, self._ranks)
        mean, self.figures = _means(self._loss, self._ranks)
        return mean


class MeanLoss:
    """The mean loss of rows where nothing is trained."""

    def __init__(self, decoder: Decoder, settings: Settings, packed: bool = True) -> None:
        self._loss = Loss(decoder, settings, packed)
        self._plan = CapturedPlan(self._loss.trace_evaluation())
        self.figures: dict[str, float] = {}

    def __call__(self, rows: Array) -> float:
        _run(self._plan, self._loss, rows, ALONE)
        mean, self.figures = _means(self._loss, ALONE)
        return mean
