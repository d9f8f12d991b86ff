"""One call from a model and a data file to an adapter."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

import shadegrad as sg
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, ModelError, TrainingError
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.adapters.lora import Lora, LoraWeights, initial_weights
from shadegrad.models.adapters.peft_folder import fits_peft
from shadegrad.models.chat import is_template_text
from shadegrad.models.decoder import Decoder
from shadegrad.models.formats.checkpoint_file import digest
from shadegrad.models.sources.opening import Source, open_model
from shadegrad.models.weights import quantized_type, upload_weights
from shadegrad.train import checkpoint
from shadegrad.train.data import prepare
from shadegrad.train.loop import Loop
from shadegrad.train.outputs import Outputs
from shadegrad.train.ranks import Ranks, joined
from shadegrad.train.settings import Settings
from shadegrad.train.steps import Steps

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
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
    """Trains a LoRA adapter on a data file or a list of records; under torchrun, with the other ranks.

    `options` are the other flags of `shadegrad finetune`, with underscores.
    """
    if unknown := options.keys() - {each.name for each in fields(Settings)}:
        raise ArgumentTypeError(f"finetune: there is no option {min(unknown)!r}")
    settings = Settings(**options)
    # Before any download.
    quantized_type(quantize)
    outputs = Outputs.beside(
        Path(output_adapter), None if checkpoint_save_dir is None else Path(checkpoint_save_dir)
    )
    with joined() as ranks:
        # From here on a batch is the whole step's, so a run can resume on another number of ranks.
        settings = replace(settings, batch=settings.batch * ranks.count)
        shown = progress and ranks.leads
        console = _console(shown)
        if ranks.leads:
            inputs = (model, data, None if is_template_text(chat_template) else chat_template)
            outputs.check(*(Path(each) for each in inputs if isinstance(each, str | os.PathLike)))
        target, source = ranks.device(device), open_model(model, progress=shown)
        described = source.description
        _check_learnable(source, settings, console)
        start = _starting_weights(source, settings, lora)
        if lora is not None and (fixed := options.keys() & {"lora_rank", "lora_alpha", "lora_modules"}):
            console.print(f"{', '.join(sorted(fixed))}: taken from {lora} instead")
        settings = replace(settings, context=settings.context or 512)
        rows, held_out = prepare(
            data, source.load_tokenizer(), settings, chat_template, console.print, described.vocabulary
        )
        settings = replace(settings, context=rows.shape[-1])
        start_digest = digest({"weights": start.flat()})
        run = settings.defining() | {
            "model_digest": _model_digest(source, quantize),
            "data_digest": digest({"rows": rows, "held_out": held_out}),
            "starting_adapter_digest": lora and start_digest,
        }
        lengths = {"num_epochs": settings.num_epochs, "checkpoint_save_steps": settings.checkpoint_save_steps}
        _check_same_run(run | lengths | {"starting_adapter_digest": start_digest}, ranks)
        resumes = ranks.leads and (auto_resume or resume_from is not None)
        saved = checkpoint.shared(_find(resume_from, outputs, run, console) if resumes else None, ranks)

        decoder = Decoder(described, upload_weights(source, target, quantize=quantize, progress=shown))
        adapter = Lora(saved.weights if saved else start, target, trainable=True)
        who = f"rank {ranks.rank} of {ranks.count}: " * (ranks.count > 1)
        _console(progress).print(
            f"{who}training {adapter.parameters.size:,} parameters on {target.spec}, {target.name}"
        )
        steps = Steps(decoder, adapter, settings, ranks)
        if steps.recomputes:
            _console(progress).print(f"{who}layers are computed again in the backward pass, to save memory")
        loop = Loop(steps, settings, outputs, run, ranks, console)
        if saved:
            loop.restore(saved)
        loop.train(rows, held_out)

        weights = adapter.weights(loop.finite_parameters())
        if ranks.leads:
            outputs.write(weights, source, loop.history, console.print)
        ranks.wait()
    losses, held_out_losses = (list(loop.history.series(name).values()) for name in ("loss", "held_out_loss"))
    return Result(outputs.adapter, outputs.peft if fits_peft(weights) else None, losses, held_out_losses)


def _console(shown: bool) -> Console:
    return Console(stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _check_learnable(source: Source, settings: Settings, console: Console) -> None:
    described = source.description
    if any(layer.mask == "full" for layer in described.layers):
        raise ModelError(
            f"{source.name} looks ahead in its text, so it cannot learn to predict the next token"
        )
    if settings.context and settings.context > described.context:
        console.print(
            f"the context is longer than the {described.context} tokens that the model was trained for"
        )


def _starting_weights(source: Source, settings: Settings, lora: PathLike | None) -> LoraWeights:
    if lora is not None:
        return read_adapter(Path(lora), source)
    chosen = settings.modules, settings.lora_rank, settings.lora_alpha, settings.lora_seed
    return initial_weights(source.tensors, *chosen)


def _check_same_run(run: Mapping[str, Any], ranks: Ranks) -> None:
    leaders = json.loads(ranks.from_leader(json.dumps(run).encode()))
    if other := checkpoint.differences(leaders, run, "here"):
        raise TrainingError(
            f"rank 0 runs with {other}, unlike rank {ranks.rank}; give every rank the same files and flags"
        )
    ranks.wait()


def _find(
    resume_from: PathLike | None, outputs: Outputs, run: Mapping[str, Any], console: Console
) -> checkpoint.Checkpoint | None:
    place = outputs.checkpoints if resume_from is None else Path(resume_from)
    saved = checkpoint.find(place, run, console.print)
    if not saved and resume_from is not None:
        raise ArgumentError(f"resume_from: there is no checkpoint at {place}")
    console.print(f"resuming after step {saved.step}" if saved else f"no checkpoint in {place} yet")
    return saved


def _model_digest(source: Source, quantize: str | None) -> str:
    """Of each tensor's type and shape, and of values enough to tell apart models of one shape."""
    samples = {}
    for name, each in source.tensors.items():
        # Reading experts may mean repacking them all.
        values = each.read()[:8] if len(each.shape) < 3 else np.empty(0)
        samples[f"{name} {each.dtype} {each.shape} {(quantize or '').lower()}"] = values
    return digest(samples)
