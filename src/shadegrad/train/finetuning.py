"""One call from a model and a data file to an adapter."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console

import shadegrad as sg
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, ModelError
from shadegrad.models.adapter_files import read_adapter
from shadegrad.models.checkpoint_file import digest
from shadegrad.models.decoder import Decoder
from shadegrad.models.lora import Lora, initial_weights
from shadegrad.models.source import Source, open_model
from shadegrad.models.weights import upload_weights
from shadegrad.train import checkpoint
from shadegrad.train.data import prepare
from shadegrad.train.loop import Loop
from shadegrad.train.outputs import Outputs
from shadegrad.train.settings import Settings
from shadegrad.train.steps import Steps

PathLike = str | os.PathLike[str]


class Result(NamedTuple):
    adapter: Path
    peft_folder: Path | None
    losses: list[float]
    """Of every step, those before a resumption included."""
    held_out_losses: list[float]
    """Before training and after each epoch; empty without held-out data."""


def finetune(
    model: PathLike,
    data: PathLike | Iterable[Mapping[str, Any]],
    output_adapter: PathLike,
    *,
    device: sg.Device | str | None = None,
    quantize: str | None = None,
    lora: PathLike | None = None,
    chat_template: PathLike | None = None,
    checkpoint_save_dir: PathLike | None = None,
    resume_from: PathLike | None = None,
    auto_resume: bool = False,
    progress: bool = True,
    **options: Any,
) -> Result:
    """Trains a LoRA adapter on a data file or a list of records. `options` are the fields of `Settings`."""
    if unknown := options.keys() - {each.name for each in fields(Settings)}:
        raise ArgumentTypeError(f"finetune: there is no option {min(unknown)!r}")
    settings = Settings(**options)
    console = Console(
        stderr=True, quiet=not progress, markup=False, highlight=False, emoji=False, soft_wrap=True
    )
    outputs = Outputs.beside(
        Path(output_adapter), None if checkpoint_save_dir is None else Path(checkpoint_save_dir)
    )
    outputs.check(
        *(Path(each) for each in (model, data, chat_template) if isinstance(each, str | os.PathLike))
    )
    target, source = sg.device(device), open_model(model, progress=progress)
    if any(layer.mask == "full" for layer in source.description.layers):
        raise ModelError(
            f"{source.name} looks ahead in its text, so it cannot learn to predict the next token"
        )

    if lora is None:
        chosen = settings.modules, settings.lora_rank, settings.lora_alpha, settings.lora_seed
        start = initial_weights(source.tensors, *chosen)
    else:
        start = read_adapter(Path(lora), source)
        if fixed := options.keys() & {"lora_rank", "lora_alpha", "lora_modules"}:
            console.print(f"{', '.join(sorted(fixed))}: taken from {lora} instead")
    described, tokenizer = source.description, source.load_tokenizer()
    if settings.context > described.context:
        console.print(
            f"the context is longer than the {described.context} tokens that the model was trained for"
        )
    rows, held_out = prepare(data, tokenizer, settings, chat_template, console.print, described.vocabulary)
    run = settings.defining() | {
        "model_digest": _model_digest(source, quantize),
        "data_digest": digest({"rows": rows, "held_out": held_out}),
        "starting_adapter_digest": lora and digest({"weights": start.flat()}),
    }
    saved = None
    if resume_from is not None or auto_resume:
        place = outputs.checkpoints if resume_from is None else Path(resume_from)
        saved = checkpoint.find(place, run, console.print)
        if not saved and resume_from is not None:
            raise ArgumentError(f"resume_from: there is no checkpoint at {place}")
        console.print(f"resuming after step {saved.step}" if saved else f"no checkpoint in {place} yet")

    decoder = Decoder(
        source.description, upload_weights(source, target, quantize=quantize, progress=progress)
    )
    adapter = Lora(saved.weights if saved else start, target, trainable=True)
    console.print(f"training {adapter.parameters.size:,} parameters on {target.spec}, {target.name}")
    steps = Steps(decoder, adapter, settings)
    if steps.recomputes:
        console.print("layers are computed again in the backward pass, to save memory")
    loop = Loop(steps, settings, outputs, run, console)
    if saved:
        loop.restore(saved)
    loop.train(rows, held_out)

    has_peft = outputs.write_adapter(adapter.weights(loop.finite_parameters()), source)
    loop.history.write_csv(outputs.log)
    loop.history.write_plot(outputs.plot)
    written = [outputs.adapter, *[outputs.peft] * has_peft, outputs.log, outputs.plot]
    console.print(f"wrote {', '.join(map(str, written))}")
    if not has_peft:
        stale = f"; {outputs.peft} is from an earlier run" * outputs.peft.exists()
        console.print(f"PEFT has no form for adapters of experts{stale}")
    losses, held_out_losses = (list(loop.history.series(name).values()) for name in ("loss", "held_out_loss"))
    return Result(outputs.adapter, outputs.peft if has_peft else None, losses, held_out_losses)


def _model_digest(source: Source, quantize: str | None) -> str:
    """Of each tensor's type and shape, and of values enough to tell apart models of one shape."""
    samples = {}
    for name, each in source.tensors.items():
        # Reading experts may mean repacking them all.
        values = each.read()[:8] if len(each.shape) < 3 else np.empty(0)
        samples[f"{name} {each.dtype} {each.shape} {(quantize or '').lower()}"] = values
    return digest(samples)
