"""One call from a model and a data file to an adapter."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

import shadegrad as sg
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.files import as_path
from shadegrad.core.streams import lossy_stderr
from shadegrad.models.adapters.lora import Lora, LoraWeights
from shadegrad.models.decoder import Decoder
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import quantized_type, upload_weights
from shadegrad.ops import checks
from shadegrad.train import checkpoint
from shadegrad.train.data import Say
from shadegrad.train.identity import Identity
from shadegrad.train.inputs import Data, Inputs, PathLike
from shadegrad.train.loop import Loop
from shadegrad.train.outputs import Outputs
from shadegrad.train.packing import is_packed
from shadegrad.train.ranks import Ranks, joined
from shadegrad.train.settling import check_same_run, checked_settings, say_overruled, settle
from shadegrad.train.steps import Steps
from shadegrad.train.writer import Writer


@dataclass(frozen=True)
class Result:
    adapter: Path
    peft_folder: Path
    losses: list[float]
    """Of every step, those before a resumption included."""
    held_out_losses: list[float]
    """Before training and after each epoch; empty without held-out data."""


def finetune(
    model: PathLike,
    data: Data,
    output_adapter: PathLike | None = None,
    *,
    val_file: Data | None = None,
    device: sg.Device | str | None = None,
    quantize: str | None = None,
    lora: PathLike | None = None,
    chat_template: PathLike | None = None,
    checkpoint_save_dir: PathLike | None = None,
    resume_from: PathLike | None = None,
    auto_resume: bool = False,
    dry_run: bool = False,
    on_step: Callable[[Any], object] | None = None,
    progress: bool = True,
    **options: Any,
) -> Result:
    """Trains a LoRA adapter on data files or a list of records; under torchrun, with the other ranks.

    `options` are the other flags of `shadegrad finetune`, with underscores. Without `progress`, only what the
    user must know goes to standard error, such as data that is left out and files that are moved.
    """
    # All this comes before any download.
    inputs = Inputs.given(model, data, chat_template, lora, resume_from, val_file)
    settings, quantize = checked_settings(options, inputs), quantized_type(quantize)
    checks.flag("dry_run", dry_run)
    if on_step is not None and not callable(on_step):
        raise ArgumentTypeError(f"on_step is {on_step!r}; give a function that takes a step's figures")
    if output_adapter is None and not dry_run:
        raise ArgumentError("say where the adapter goes, with output_adapter (--output-adapter FILE.gguf)")
    folder = None if checkpoint_save_dir is None else as_path("checkpoint_save_dir", checkpoint_save_dir)
    outputs = (
        None if output_adapter is None else Outputs.beside(as_path("output_adapter", output_adapter), folder)
    )
    place = inputs.resume_from or (outputs.checkpoints if outputs and auto_resume else None)
    with lossy_stderr(), joined() as ranks:
        # What the user must know is said even without progress.
        console, say = _console(progress and ranks.leads), _console(ranks.leads).print
        if outputs and ranks.leads:
            outputs.check(inputs.paths)
        target, source = ranks.device(device), open_model(model, progress=not console.quiet)
        if outputs and ranks.leads:
            outputs.check([*source.files, *filter(None, [source.folder])])
        say_overruled(options, inputs, say)
        identity = settle(source, inputs, settings, quantize, place, ranks, say, console.print)
        if dry_run:
            raise ArgumentError("dry_run is not built yet")
        assert outputs
        return _train(identity, inputs, outputs, place, target, ranks, progress)


def _train(
    identity: Identity,
    inputs: Inputs,
    outputs: Outputs,
    place: Path | None,
    device: sg.Device,
    ranks: Ranks,
    progress: bool,
) -> Result:
    console, say = _console(progress and ranks.leads), _console(ranks.leads).print
    check_same_run(identity, ranks)
    writer = Writer(outputs, identity, inputs.paths, say)
    found = _find(place, inputs, identity, writer, say) if place and ranks.leads else None
    saved = checkpoint.shared(found, ranks)
    steps = _on_device(identity, saved.weights if saved else identity.start, device, ranks, progress)
    loop = Loop(steps, identity.settings, writer, ranks, console)
    if saved:
        console.print(f"resuming after step {saved.step}")
        loop.restore(saved)
    loop.train(identity.rows, identity.held_out)
    weights = steps.lora.weights(loop.finite_parameters())
    if ranks.leads:
        console.print(f"wrote {', '.join(map(str, writer.finish(weights, loop.history)))}")
    ranks.wait()
    losses, held_out_losses = (list(loop.history.series(name).values()) for name in ("loss", "held_out_loss"))
    return Result(outputs.adapter, outputs.peft, losses, held_out_losses)


def _console(shown: bool) -> Console:
    return Console(stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _find(
    place: Path, inputs: Inputs, identity: Identity, writer: Writer, say: Say
) -> checkpoint.Checkpoint | None:
    if not (found := checkpoint.find(place, identity, say)):
        if inputs.resume_from:
            raise ArgumentError(f"resume_from: there is no checkpoint at {place}")
        say(f"no checkpoint in {place} yet")
        return None
    path, saved = found
    writer.resume(path, saved, latest=place.is_dir())
    if saved.version == 1:
        say("this checkpoint has format version 1, which records only a sample of the model")
    return saved


def _on_device(
    identity: Identity, start: LoraWeights, device: sg.Device, ranks: Ranks, progress: bool
) -> Steps:
    source, say = identity.source, _console(progress).print
    weights = upload_weights(source, device, quantize=identity.quantize, progress=progress and ranks.leads)
    adapter = Lora(start, device, trainable=True)
    who = f"rank {ranks.rank} of {ranks.count}: " * (ranks.count > 1)
    say(f"{who}training {adapter.parameters.size:,} parameters on {device.spec}, {device.name}")
    packed = is_packed(identity.rows) or is_packed(identity.held_out)
    decoder, evaluates = Decoder(source.description, weights), len(identity.held_out) > 0
    try:
        steps = Steps(decoder, adapter, identity.settings, ranks, packed, evaluates)
    except (sg.OutOfMemoryError, sg.LimitError) as error:
        fewer = "a smaller --micro-batch, or " * (identity.settings.micro_batch > 1)
        raise type(error)(
            f"a step on rows of {identity.settings.context:,} tokens does not fit {device.name}; "
            f"give {fewer}a shorter context (-c), which cuts longer examples. The cause: {error}"
        ) from None
    say(who + steps.plans.summary)
    return steps
