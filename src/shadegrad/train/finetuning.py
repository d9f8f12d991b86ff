"""One call from a model and a data file to an adapter."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from rich.console import Console

import shadegrad as sg
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, TrainingError
from shadegrad.core.files import as_path
from shadegrad.core.streams import lossy_stderr
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.adapters.lora import Lora, LoraWeights
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.decoder import Decoder
from shadegrad.models.sources.opening import Source, open_model
from shadegrad.models.weights import quantized_type, upload_weights
from shadegrad.train import checkpoint
from shadegrad.train.data import Say, prepare
from shadegrad.train.end_tokens import unlearnable_ends
from shadegrad.train.identity import Identity, adapter_digest, differences
from shadegrad.train.inputs import Data, Inputs, PathLike
from shadegrad.train.loop import Loop
from shadegrad.train.outputs import Outputs
from shadegrad.train.packing import is_packed
from shadegrad.train.ranks import Ranks, joined
from shadegrad.train.settings import Settings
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
    """Trains a LoRA adapter on data files or a list of records; under torchrun, with the other ranks.

    `options` are the other flags of `shadegrad finetune`, with underscores. Without `progress`, only what the
    user must know goes to standard error, such as data that is left out and files that are moved.
    """
    if unknown := options.keys() - {each.name for each in fields(Settings)}:
        raise ArgumentTypeError(f"finetune: there is no option {min(unknown)!r}")
    settings = Settings(**options)
    # Before any download.
    quantize = quantized_type(quantize)
    inputs = Inputs.given(model, data, chat_template, lora, resume_from)
    folder = None if checkpoint_save_dir is None else as_path("checkpoint_save_dir", checkpoint_save_dir)
    outputs = Outputs.beside(as_path("output_adapter", output_adapter), folder)
    with lossy_stderr(), joined() as ranks:
        # What the user must know is said even without progress.
        console, say = _console(progress and ranks.leads), _console(ranks.leads).print
        if ranks.leads:
            outputs.check(inputs.paths)
        target, source = ranks.device(device), open_model(model, progress=not console.quiet)
        if ranks.leads:
            outputs.check([*source.files, *filter(None, [source.folder])])
        if lora is not None and (fixed := options.keys() & {"lora_rank", "lora_alpha", "lora_modules"}):
            say(f"{', '.join(sorted(fixed))}: taken from {lora} instead")
        place = (inputs.resume_from or outputs.checkpoints) if auto_resume or inputs.resume_from else None
        # From here on a batch is the whole step's, so a run can resume on another number of ranks.
        settings = replace(settings, batch=settings.batch * ranks.count)
        resumable = checkpoint.recorded_rows(place, ranks)
        identity = _identify(source, inputs, settings, quantize, resumable, say, console.print)
        _check_same_run(identity, ranks)
        writer = Writer(outputs, identity, inputs.paths, say)
        found = _find(place, inputs, identity, writer, say) if place and ranks.leads else None
        saved = checkpoint.shared(found, ranks)

        steps = _on_device(identity, saved.weights if saved else identity.start, target, ranks, progress)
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


def _identify(
    source: Source,
    inputs: Inputs,
    settings: Settings,
    quantize: str | None,
    resumable: list[tuple[int, str]],
    say: Say,
    report: Say,
) -> Identity:
    """Reads the starting adapter and the data, and settles the context."""
    described = source.description
    if inputs.lora:
        start = read_adapter(inputs.lora, source)
    else:
        chosen = settings.modules, settings.lora_rank, settings.lora_alpha, settings.lora_seed
        start = initial_weights(source, *chosen)
    tokenizer = source.load_tokenizer()
    rows, held_out = prepare(
        inputs.data,
        tokenizer,
        settings,
        inputs.chat_template,
        say,
        described.vocabulary,
        described.context,
        report=report,
        resumable=resumable,
    )
    for warning in unlearnable_ends(source, tokenizer, rows):
        say(warning)
    settings = replace(settings, context=rows.shape[-1])
    return Identity(settings, source, quantize, rows, held_out, start, inputs.lora is not None)


def _check_same_run(identity: Identity, ranks: Ranks) -> None:
    own = identity.facts | {
        "num_epochs": identity.settings.num_epochs,
        "checkpoint_save_steps": identity.settings.checkpoint_save_steps,
        "starting_adapter_digest": adapter_digest(identity.start),
    }
    leaders = json.loads(ranks.from_leader(json.dumps(own).encode()))
    if other := differences(leaders, own, "here"):
        raise TrainingError(
            f"rank 0 runs with {other}, unlike rank {ranks.rank}; give every rank the same files and flags"
        )
    ranks.wait()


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
