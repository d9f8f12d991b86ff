"""The adapter with the lowest held-out loss so far, and where it is kept."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from shadegrad.core.errors import ArgumentError
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.train.results.history import History
from shadegrad.train.results.outputs import AdapterPaths, Outputs


class Best(NamedTuple):
    step: int
    loss: float
    weights: LoraWeights


def best_among(adapters: Mapping[int, LoraWeights], history: History) -> Best | None:
    """Of some steps' adapters, as far as they were evaluated. The earlier of two equals wins."""
    losses = history.series("held_out_loss")
    step = min((each for each in sorted(adapters) if each in losses), key=losses.__getitem__, default=None)
    return None if step is None else Best(step, losses[step], adapters[step])


def best_name(outputs: Outputs, inputs: Collection[Path]) -> str:
    """`NAME-best.gguf`, or `NAME-best-2.gguf` and so on if an input or another kind of file is there.

    An input stays in its place, so the same command gets the same name, and can resume.
    """
    first = path = outputs.best.gguf
    number = 1
    while True:
        paths = AdapterPaths.beside(path)
        try:
            outputs._replace(best=paths).check(inputs)
            return path.name
        except ArgumentError:
            if not any(map(os.path.lexists, paths)):
                raise
        number += 1
        path = first.with_stem(f"{first.stem}-{number}")


def verdict(best: Best, history: History, last_step: int) -> str:
    """Compares the best adapter with the last one."""
    losses = history.series("held_out_loss")
    last, lowest = losses[last_step], min(losses, key=losses.__getitem__)
    if losses[lowest] < best.loss:
        return (
            f"step {lowest} had the best held-out loss, {losses[lowest]:.4f}, but the checkpoint lacks "
            f"its adapter; the best one kept is of step {best.step}, with {best.loss:.4f}"
        )
    if best.step == last_step:
        return f"the last step has the best held-out loss, {best.loss:.4f}"
    compared = f"the last is {'worse' if last > best.loss else 'no better'}, with {last:.4f}"
    if best.step:
        return f"step {best.step} has the best held-out loss, {best.loss:.4f}; {compared}"
    return (
        f"step 0 has the best held-out loss, {best.loss:.4f}, so the best adapter is the one that the run "
        f"started from; {compared}. Try a lower learning rate, or a smaller --eval-steps"
    )
