"""The memory that fine-tuning a Llama takes for each token, from its plans under a GPU's profile."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import shadegrad as sg
from shadegrad.core.limits import Limits
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.device import planning_device
from shadegrad.runtime.executors.dry import dry_run
from shadegrad.train.loss import Loss, Saving
from shadegrad.train.memory import StepTraces, lowered_gradients
from shadegrad.train.settings import Settings

from .counts import LLAMA_8B, Llama

MIB = 1 << 20


class Memory(NamedTuple):
    """Bytes."""

    fixed: int
    """The weights, and the adapter with its gradient and AdamW's moments."""
    step: int
    """The plans for the gradients and for the held-out loss."""
    host: int


@contextmanager
def planned_loss(model: Llama, limits: Limits, precision: str, tokens: int) -> Iterator[tuple[Loss, int]]:
    """With rank 16 on all modules, and packed rows. Also gives the bytes that do not depend on the tokens."""
    with dry_run() as run:
        decoder = model.decoder(device := planning_device(limits))
        decoder.adapter = lora = model.lora(device)
        lora.parameters.grad = sg.zeros(lora.parameters.shape, device=device)
        optimiser = sg.optim.AdamW([lora.parameters])
        yield Loss(decoder, Settings(context=tokens, precision=precision), packed=True), run.memory
        del optimiser


def least_memory(model: Llama, limits: Limits, precision: str, tokens: int) -> Memory:
    """With every saving that the device allows."""
    saving = Saving.HOST if limits.offloads else Saving.STRETCHES
    with planned_loss(model, limits, precision, tokens) as (loss, fixed):
        return Memory(
            fixed, *StepTraces(saving, lowered_gradients(loss, saving), loss.trace_evaluation()).needs
        )


def per_token(
    model: Llama = LLAMA_8B,
    limits: Limits = PROFILES["nvidia"],
    precision: str = "fast",
    tokens: tuple[int, int] = (1 << 14, 1 << 16),
) -> tuple[float, float]:
    """MiB of the device's memory, and of the host's, for each token between two contexts."""
    short, long = (least_memory(model, limits, precision, each) for each in tokens)
    added = (tokens[1] - tokens[0]) * MIB
    return (long.step - short.step) / added, (long.host - short.host) / added


if __name__ == "__main__":
    name, mode = [*sys.argv[1:], "nvidia"][0], [*sys.argv[2:], "fast"][0]
    on_device, on_host = per_token(limits=PROFILES[name], precision=mode)
    print(f"Llama 8B on {name}, {mode}: {on_device:.3f} MiB a token on the device, {on_host:.3f} on the host")
    whole = least_memory(LLAMA_8B, PROFILES[name], mode, 78_000)
    print(
        f"78,000 tokens: {whole.fixed / 1e9:.1f} GB of weights and adapter, "
        f"{whole.step / 1e9:.1f} GB for a step, and {whole.host / 1e9:.1f} GB on the host"
    )
