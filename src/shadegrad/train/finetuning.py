"""One call from a model and a data file to an adapter."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, overload

import shadegrad as sg
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.files import as_path
from shadegrad.core.streams import lossy_stderr
from shadegrad.models.adapters.lora import Lora, LoraWeights
from shadegrad.models.decoder import Decoder
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import quantized_type, upload_weights
from shadegrad.ops import checks
from shadegrad.train.dry_run.budget import step_refusal
from shadegrad.train.dry_run.preview import Preview
from shadegrad.train.dry_run.previewing import preview
from shadegrad.train.figures import OnStep
from shadegrad.train.identity import Identity
from shadegrad.train.inputs import Data, Inputs, PathLike
from shadegrad.train.loop import Loop
from shadegrad.train.ranks import Ranks, joined
from shadegrad.train.reporting import stderr_console
from shadegrad.train.results import checkpoint
from shadegrad.train.results.best import best_name
from shadegrad.train.results.outputs import AdapterPaths, Outputs
from shadegrad.train.results.writer import Writer
from shadegrad.train.rows.data import Say
from shadegrad.train.rows.packing import is_packed
from shadegrad.train.settling import check_same_run, checked_settings, find_checkpoint, say_overruled, settle
from shadegrad.train.steps import Steps


@dataclass(frozen=True)
class Result:
    adapter: Path
    peft_folder: Path
    losses: list[float]
    """Of every step, those before a resumption included."""
    held_out_losses: list[float]
    """At each of `held_out_steps`; empty without held-out data."""
    held_out_steps: list[int]
    best_step: int | None
    """With the lowest held-out loss. It and the paths of its adapter are None without held-out data."""
    best_adapter: Path | None
    best_peft_folder: Path | None


@overload
def finetune(
    model: PathLike,
    data: Data,
    output_adapter: PathLike | None = None,
    *,
    dry_run: Literal[True],
    **options: Any,
) -> Preview: ...
@overload
def finetune(
    model: PathLike, data: Data, output_adapter: PathLike, *, dry_run: Literal[False] = False, **options: Any
) -> Result: ...
@overload
def finetune(
    model: PathLike, data: Data, output_adapter: PathLike | None = None, *, dry_run: bool, **options: Any
) -> Result | Preview: ...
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
    on_step: OnStep | None = None,
    progress: bool = True,
    **options: Any,
) -> Result | Preview:
    """Trains a LoRA adapter on data files or a list of records; under torchrun, with the other ranks.

    `options` are the other flags of `shadegrad finetune`, with underscores. Without `progress`, only what the
    user must know goes to standard error, such as data that is left out and files that are moved. With
    `dry_run`, nothing is trained or written, and the result is a `Preview`.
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
    place = inputs.resume_from or ((outputs.checkpoints if outputs else folder) if auto_resume else None)
    with lossy_stderr(), joined() as ranks:
        # What the user must know is said even without progress.
        console, say = stderr_console(progress and ranks.leads), stderr_console(ranks.leads).print
        if outputs and ranks.leads:
            outputs.check(inputs.paths, keeps_best=False)
        target, source = ranks.device(device), open_model(model, progress=not console.quiet)
        if outputs:
            read = [*inputs.paths, *source.files, *filter(None, [source.folder])]
            outputs = _with_best_placed(outputs, read, ranks)
        if dry_run:
            return preview(source, inputs, options, settings, quantize, place, target, ranks)
        say_overruled(options, inputs, say)
        identity = settle(source, inputs, settings, quantize, place, ranks, say, console.print)
        assert outputs
        return _train(identity, inputs, outputs, place, target, ranks, on_step, progress)


def _with_best_placed(outputs: Outputs, read: list[Path], ranks: Ranks) -> Outputs:
    name = ""
    if ranks.leads:
        outputs.check(read, keeps_best=False)
        name = best_name(outputs, read)
    name = os.fsdecode(ranks.from_leader(os.fsencode(name)))
    return outputs._replace(best=AdapterPaths.beside(outputs.adapter.with_name(name)))


def _train(
    identity: Identity,
    inputs: Inputs,
    outputs: Outputs,
    place: Path | None,
    device: sg.Device,
    ranks: Ranks,
    on_step: OnStep | None,
    progress: bool,
) -> Result:
    console = stderr_console(progress and ranks.leads)
    # Only the bar's own console can write a line above it.
    say = (console if progress else stderr_console(ranks.leads)).print
    check_same_run(identity, ranks)
    writer = Writer(outputs, identity, inputs, say)
    found = _find(place, inputs, identity, writer, say) if place and ranks.leads else None
    saved = checkpoint.shared(found, ranks)
    steps = _on_device(identity, saved.weights if saved else identity.start, device, ranks, progress)
    loop = Loop(steps, identity, writer, ranks, console, on_step)
    if saved:
        console.print(f"resuming after step {saved.step}")
        loop.restore(saved)
    loop.train()
    loop.finish()
    losses, held_out = (loop.history.series(name) for name in ("loss", "held_out_loss"))
    best = (loop.best.step, *outputs.best) if loop.best else (None, None, None)
    return Result(*outputs.last, list(losses.values()), list(held_out.values()), list(held_out), *best)


def _find(
    place: Path, inputs: Inputs, identity: Identity, writer: Writer, say: Say
) -> checkpoint.Checkpoint | None:
    if not (found := find_checkpoint(place, inputs, identity, say)):
        return None
    path, saved = found
    writer.resume(path, saved, latest=place.is_dir())
    return saved


def _on_device(
    identity: Identity, start: LoraWeights, device: sg.Device, ranks: Ranks, progress: bool
) -> Steps:
    source, say = identity.source, stderr_console(progress).print
    weights = upload_weights(source, device, quantize=identity.quantize, progress=progress and ranks.leads)
    adapter = Lora(start, device, trainable=True)
    who = f"rank {ranks.rank} of {ranks.count}: " * (ranks.count > 1)
    say(f"{who}training {adapter.parameters.size:,} parameters on {device.spec}, {device.name}")
    packed = is_packed(identity.rows) or is_packed(identity.held_out)
    decoder, evaluates = Decoder(source.description, weights), len(identity.held_out) > 0
    try:
        steps = Steps(decoder, adapter, identity.settings, ranks, packed, evaluates)
    except (sg.OutOfMemoryError, sg.LimitError) as error:
        raise type(error)(step_refusal(identity.settings, device, error)) from None
    say(who + steps.plans.summary)
    return steps
