"""Picks the least saving with which a step fits, from plans that have no memory or shaders yet."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from rich.filesize import decimal

from shadegrad.core.errors import OutOfMemoryError
from shadegrad.core.executable import Executable
from shadegrad.core.limits import UNLIMITED
from shadegrad.core.view import Shape
from shadegrad.models.decoder import Decoder
from shadegrad.models.description import settings
from shadegrad.models.families.names import split_name
from shadegrad.models.layers.block import Block
from shadegrad.runtime.capture.plan import CapturedPlan
from shadegrad.runtime.capture.tracing import Trace
from shadegrad.runtime.device import Device, free_bytes
from shadegrad.runtime.execution.capacity import HOST_SHARE, system_bytes
from shadegrad.runtime.graph import Graph
from shadegrad.runtime.lowering.overlap import overlap_transfers
from shadegrad.train.loss import Loss, Saving

_FEW_LAYERS = 8
"""Up to this many, planning the whole model costs little more than a lower bound does."""
_LONGEST_PATTERN = 8
_SIZELESS = ("mixer.window", "mixer.rope.frequencies", "mixer.rope.gain")
MEANS = {
    Saving.NOTHING: "with nothing computed again",
    Saving.LAYERS: "with layers computed again",
    Saving.STRETCHES: "with layers computed again, and the feed-forward one stretch at a time",
    Saving.HOST: "with layers computed again from inputs that wait in host memory",
}


class Bytes(NamedTuple):
    device: int
    host: int

    def fit(self, free: "Bytes") -> bool:
        return self.device <= free.device and self.host <= free.host


class StepTooLarge(OutOfMemoryError):
    """Even with the most saving that is allowed."""

    saving: Saving
    needs: Bytes
    at_least: bool
    """Whether `needs` is only a lower bound."""


class StepTraces(NamedTuple):
    saving: Saving
    gradients: Trace
    evaluation: Trace | None

    @property
    def needs(self) -> Bytes:
        first = self.gradients.executable
        extra = _beside(self.evaluation.executable, first) if self.evaluation else 0
        return Bytes(first.memory + extra, first.host_memory)


class StepPlans(NamedTuple):
    saving: Saving
    gradients: CapturedPlan
    evaluation: CapturedPlan | None
    summary: str
    """What was chosen, with the figures."""


def free_memory(device: Device, local_ranks: int) -> Bytes:
    """The ranks of a machine ask at the same time, so each counts on only its share of the host's memory."""
    host = free_bytes(device, host=True) if device.limits.offloads else 0
    if local_ranks > 1 and (system := system_bytes()):
        host = min(host, int(system * HOST_SHARE) // local_ranks)
    return Bytes(free_bytes(device), host)


def bind_step(loss: Loss, recompute: str, evaluates: bool, free: Bytes) -> StepPlans:
    """The plans of the first saving that fits. `recompute` is the setting of that name."""
    refusal = ""
    try:
        for traces in fitting(loss, recompute, evaluates, free):
            figures = described(traces.saving, traces.needs, free)
            try:
                return _bound(traces, f"a step takes {figures}")
            except OutOfMemoryError as error:
                # The pool rounds sizes up, and other programs take memory too.
                refusal = f"it needs at least {figures}, and allocating that failed: {error}"
    except OutOfMemoryError as error:
        refusal = str(error)
    advice = "; --recompute auto would try to take less" if recompute == "off" else ""
    raise OutOfMemoryError(refusal + advice)


def _bound(traces: StepTraces, summary: str) -> StepPlans:
    # The larger plan goes first, so that the other finds arenas to share.
    gradients = CapturedPlan(traces.gradients)
    evaluation = CapturedPlan(traces.evaluation) if traces.evaluation else None
    return StepPlans(traces.saving, gradients, evaluation, summary)


def fitting(loss: Loss, recompute: str, evaluates: bool, free: Bytes) -> Iterator[StepTraces]:
    """Those that fit, the least saving first. It raises if even the last does not."""
    evaluation, allowed = None, _savings(loss, recompute)
    for saving in allowed:
        needs, qualifier = _lower_bound(loss, saving), "at least "
        if needs.fit(free):
            evaluation = evaluation or (loss.trace_evaluation() if evaluates else None)
            traces = StepTraces(saving, lowered_gradients(loss, saving), evaluation)
            needs, qualifier = traces.needs, ""
            if needs.fit(free):
                yield traces
            del traces
        if saving == allowed[-1] and not needs.fit(free):
            error = StepTooLarge(f"it needs {qualifier}{described(saving, needs, free)}")
            error.saving, error.needs, error.at_least = saving, needs, bool(qualifier)
            raise error


def lowered_gradients(loss: Loss, saving: Saving) -> Trace:
    traced = loss.trace_gradients(saving)
    if saving == Saving.HOST:
        traced.lowered = traced.lowered._replace(executable=overlap_transfers(traced.executable))
    return traced


def _savings(loss: Loss, recompute: str) -> list[Saving]:
    """Those that are allowed, and that can help here."""
    usable = {
        Saving.NOTHING: recompute != "on",
        Saving.LAYERS: recompute != "off",
        Saving.STRETCHES: recompute != "off" and loss.stretch < loss.shape[1],
        Saving.HOST: recompute != "off" and loss.decoder.device.limits.offloads,
    }
    return [saving for saving in Saving if usable[saving]]


def _lower_bound(loss: Loss, saving: Saving) -> Bytes:
    """From the graphs of the first layers. It spares planning a deep model in ways that cannot fit.

    Layers before the first adapted one have no backward pass, and that one needs no gradient of its input.
    Each repeat of a pattern of layers after it adds at least as much as the one before, and the layers that
    follow the repeats take nothing away.
    """
    adapted = _adapted(loss.decoder)
    if not any(adapted):
        return Bytes(0, 0)
    first = next(index for index, each in enumerate(adapted) if each)
    kinds = list(zip(map(_sizes, loss.decoder.description.blocks), adapted, strict=True))[first:]

    def reach(period: int) -> int:
        return next((at for at in range(period, len(kinds)) if kinds[at] != kinds[at - period]), len(kinds))

    period = max(range(1, _LONGEST_PATTERN + 1), key=lambda each: reach(each) // each > 2 and reach(each))
    if len(adapted) <= _FEW_LAYERS or (repeats := (reach(period) - 1) // period) < 3:
        return Bytes(0, 0)
    once, twice = (loss.trace_gradients(saving, first + 1 + count * period).graph for count in (1, 2))
    pairs = ((_most_alive(once, host), _most_alive(twice, host)) for host in (False, True))
    return Bytes(*(low + (repeats - 1) * (high - low) for low, high in pairs))


def _adapted(decoder: Decoder) -> list[dict[str, Shape]]:
    """Each layer's adapter. A starting adapter may skip layers, or vary their ranks."""
    assert decoder.adapter
    shaped = decoder.adapter.weights(np.empty(decoder.adapter.parameters.size, np.float32))
    adapted: list[dict[str, Shape]] = [{} for _ in decoder.description.blocks]
    for name, (a, _) in shaped.matrices.items():
        index, part, _ = split_name(name)
        if index is not None:
            adapted[index][part] = a.shape
    return adapted


def _sizes(block: Block) -> dict[str, Any]:
    """Its settings, less those that change no temporary's size."""
    return {key: each for key, each in settings(block).items() if key not in _SIZELESS}


def _most_alive(graph: Graph, host: bool) -> int:
    """The bytes of the temporaries that are alive together, less each call's own scratch."""
    changes = [0] * (len(graph.calls) + 1)
    for index, call in enumerate(graph.calls):
        for storage, _ in call.made:
            if storage.host == host:
                changes[index] += sum(storage.sizes)
                changes[graph.position(graph.users(storage)[-1]) + 1] -= sum(storage.sizes)
    return max(accumulate(changes))


def _beside(second: Executable, first: Executable) -> int:
    """What the second adds to the device's memory, since each of its arenas may share one of the first's."""
    spare, wanted = (
        sorted(sum(each.sizes) for each in plan.allocations if each.role == "arena" and not each.host)
        for plan in (first, second)
    )
    shared = 0
    for size in reversed(wanted):
        if spare and spare[-1] >= size:
            spare.pop()
            shared += size
    return second.memory - shared


def described(saving: Saving, needs: Bytes, free: Bytes) -> str:
    host = f" and {decimal(needs.host)} of the host's{_free(free.host)}" if needs.host else ""
    return f"{decimal(needs.device)} of the device's memory{_free(free.device)}{host}, {MEANS[saving]}"


def _free(size: int) -> str:
    """Nothing is said of a device that does not tell its capacity."""
    return "" if size > UNLIMITED // 2 else f" ({decimal(size)} free)"
