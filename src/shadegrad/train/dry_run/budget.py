"""The memory that a run would take, from the plans that it would make, on tensors that have no memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from rich.filesize import decimal

import shadegrad as sg
from shadegrad.core.dtypes import Q4_0, Array
from shadegrad.core.limits import UNLIMITED
from shadegrad.models.adapters.lora import Lora, LoraWeights
from shadegrad.models.decoder import Decoder
from shadegrad.models.formats.conversion import byte_sizes, choose_types
from shadegrad.models.weights import quantized_type, unwritten_weights
from shadegrad.runtime.capture.tracing import Trace
from shadegrad.runtime.executors.dry import dry_run
from shadegrad.runtime.inspection import Inspector
from shadegrad.train.identity import Identity
from shadegrad.train.loss import Loss
from shadegrad.train.memory import MEANS, Bytes, StepTooLarge, fitting, free_memory
from shadegrad.train.rows.packing import is_packed
from shadegrad.train.settings import Settings
from shadegrad.train.steps import Learner


@dataclass(frozen=True)
class Budget:
    """Bytes at a run's peak, with buffers rounded up as the device's pool rounds them."""

    weights: int
    adapter: int
    """With its gradient and AdamW's state."""
    step: int
    """The plans for the gradients and for the held-out loss."""
    at_least: bool
    """Whether `step` and `host` are only lower bounds, as they may be for a run that does not fit."""
    saving: str
    """How the step saves memory, in words."""
    free: int | None
    """None if the device does not tell its capacity."""
    host: int
    """What the step keeps in the host's memory."""
    host_free: int | None
    past_limit: str | None
    """Why no step can be planned, if it passes a limit of the device other than its memory."""

    @property
    def total(self) -> int:
        """On the device."""
        return self.weights + self.adapter + self.step

    @property
    def fits(self) -> bool:
        pairs = (self.total, self.free), (self.host, self.host_free)
        return not self.past_limit and all(free is None or needed <= free for needed, free in pairs)


class _Shapes(LoraWeights):
    def flat(self) -> Array:
        """Its pages are never touched, so they take no memory."""
        return np.empty(sum(a.size + b.size for a, b in self.matrices.values()), np.float32)


class _Step(NamedTuple):
    needs: Bytes
    at_least: bool
    saving: str
    past_limit: str | None = None


def plan_budget(identity: Identity, device: sg.Device, local_ranks: int) -> Budget:
    """It reads no weight, allocates nothing and compiles no shader."""
    source, settings, rounded = identity.source, identity.settings, Inspector(device).rounded
    free = free_memory(device, local_ranks)
    with dry_run() as run:
        decoder = Decoder(source.description, unwritten_weights(source, device, identity.quantize))
        weights = sum(map(rounded, run.buffer_sizes))
        packed = is_packed(identity.rows) or is_packed(identity.held_out)
        adapter = Lora(_Shapes(*identity.start), device, trainable=True)
        learner = Learner(decoder, adapter, settings, packed)
        fixed = sum(map(rounded, run.buffer_sizes)) + _round_up(learner.update).executable.memory
        left = free._replace(device=max(free.device - fixed, 0))
        step = _plan_step(learner.loss, settings.recompute, len(identity.held_out) > 0, left)
    known, known_host = (each if each <= UNLIMITED // 2 else None for each in free)
    (needs, host), at_least, saving, past_limit = step
    return Budget(weights, fixed - weights, needs, at_least, saving, known, host, known_host, past_limit)


def _plan_step(loss: Loss, recompute: str, evaluates: bool, free: Bytes) -> _Step:
    """As `bind_step` chooses: it goes on to the next saving if the rounded buffers leave too little."""
    try:
        for traces in fitting(loss, recompute, evaluates, free):
            for each in filter(None, (traces.gradients, traces.evaluation)):
                _round_up(each)
            step = _Step(traces.needs, False, MEANS[traces.saving])
            if step.needs.fit(free):
                break
    except StepTooLarge as error:
        return _Step(error.needs, error.at_least, MEANS[error.saving])
    except sg.LimitError as error:
        return _Step(Bytes(0, 0), True, "which cannot be planned", str(error))
    return step


def _round_up(traced: Trace) -> Trace:
    """Gives its allocations the sizes that the pool would."""
    rounded, plan = Inspector(traced.device).rounded, traced.executable
    # An executable's memory leaves out its error flags.
    allocations = tuple(
        x._replace(role="kept" if x.role == "error flag" else x.role, sizes=tuple(map(rounded, x.sizes)))
        for x in plan.allocations
    )
    traced.lowered = traced.lowered._replace(executable=plan._replace(allocations=allocations))
    return traced


def step_refusal(settings: Settings, device: sg.Device, cause: object) -> str:
    return (
        f"a step on rows of {settings.context:,} tokens does not fit {device.name}; "
        f"{_step_cure(settings)}. The cause: {cause}"
    )


def _step_cure(settings: Settings) -> str:
    fewer = "a smaller --micro-batch, or " * (settings.micro_batch > 1)
    return f"give {fewer}a shorter context (-c), which cuts longer examples"


def shortfall(budget: Budget, identity: Identity, device: sg.Device) -> str | None:
    """What a run that does not fit lacks, and what would help."""
    if budget.fits:
        return None
    free, settings = budget.free, identity.settings
    if budget.past_limit:
        return step_refusal(settings, device, budget.past_limit)
    on_host = free is None or budget.total <= free
    needed, room = (budget.host, budget.host_free) if on_host else (budget.total, free)
    cures = []
    if free is None or budget.weights + budget.adapter < free:
        cures += ["leave --recompute at auto"] * (settings.recompute == "off") + [_step_cure(settings)]
    elif budget.weights < free:
        cures.append("give a lower --lora-rank or fewer --lora-modules")
    if not on_host:
        cures.append(_smaller_weights(identity, (free or 0) - budget.adapter))
    return (
        f"the run does not fit {device.name}: it needs {'at least ' * budget.at_least}{decimal(needed)}"
        f"{' of host memory' * on_host}, and {decimal(room or 0)} are free; {'; or '.join(cures)}"
    )


def _smaller_weights(identity: Identity, room: int) -> str:
    tensors = identity.source.tensors
    now, least = (
        sum(byte_sizes(tensors, choose_types(tensors, each)).values())
        for each in (quantized_type(identity.quantize), Q4_0)
    )
    if least < min(now, room):
        return f"give --quantize q4_0, with which the weights take {decimal(least)}"
    even = f", as even with --quantize q4_0 the weights take {decimal(least)}" * (least < now)
    return f"take a smaller model or another device{even}"
