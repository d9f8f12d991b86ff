"""Settles what a run is: its settings, rows and starting adapter. It uses no device and writes nothing."""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from shadegrad.core.errors import ArgumentError, ArgumentTypeError, TrainingError
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.sources.opening import Source
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.models.turn_end import with_turn_end
from shadegrad.train.identity import Identity, adapter_digest, differences
from shadegrad.train.inputs import Inputs
from shadegrad.train.ranks import Ranks
from shadegrad.train.results import checkpoint
from shadegrad.train.rows.data import Say, Selection, packed, select
from shadegrad.train.rows.end_tokens import head_warnings, with_chat_ranks
from shadegrad.train.settings import Settings


def checked_settings(options: Mapping[str, Any], inputs: Inputs) -> Settings:
    if unknown := options.keys() - {each.name for each in fields(Settings)}:
        raise ArgumentTypeError(f"finetune: there is no option {min(unknown)!r}")
    settings = Settings(**options)
    return settings if inputs.val_file is None else replace(settings, val_split=0.0)


def say_overruled(options: Mapping[str, Any], inputs: Inputs, say: Say) -> None:
    """Names the options that will not have the effect that they were given for."""
    if inputs.lora and (fixed := options.keys() & {"lora_rank", "lora_alpha", "lora_modules"}):
        say(f"{', '.join(sorted(fixed))}: taken from {inputs.lora} instead")
    if "num_epochs" in options and options.get("max_steps") is not None:
        say("num_epochs: max_steps sets the run's length instead")
    if options.get("val_split") and inputs.val_file is not None:
        say("val_split: val_file is held out instead")
    if "dpo_beta" in options and options.get("loss") != "dpo":
        say("dpo_beta: only the loss dpo uses it")


def settle(
    source: Source,
    inputs: Inputs,
    settings: Settings,
    quantize: str | None,
    place: Path | None,
    ranks: Ranks,
    say: Say,
    report: Say,
    reads_weights: bool = True,
    observe: Callable[[Selection, Tokenizer], None] | None = None,
) -> Identity:
    """Reads the starting adapter and the data, and settles the context. `place` may have a checkpoint.

    `say` gets what the user must know, `report` the sizes, and `observe` the examples before they are packed.
    """
    # From here on a batch is the whole step's, so a run can resume on another number of ranks.
    settings = replace(settings, batch=settings.batch * ranks.count)
    described, resumable = source.description, checkpoint.recorded_rows(place, ranks)
    if inputs.lora:
        start = read_adapter(inputs.lora, source)
    else:
        # A dry run needs only the shapes.
        seed = settings.lora_seed if reads_weights else None
        chosen = settings.modules, settings.lora_rank, settings.lora_alpha, seed
        start = initial_weights(source, *chosen)
    tokenizer = with_turn_end(source.load_tokenizer(), inputs.chat_template)
    selection = select(
        inputs.data,
        tokenizer,
        settings,
        inputs.chat_template,
        say,
        described.vocabulary,
        described.context,
        report=report,
        resumable=resumable,
        held_out=inputs.val_file,
    )
    if observe:
        observe(selection, tokenizer)
    rows, held_out = packed(selection, settings, report)
    if not inputs.lora:
        start = with_chat_ranks(start, tokenizer, rows)
    for warning in head_warnings(source, tokenizer, rows, start, inputs.chat_template is not None):
        say(warning)
    if settings.eval_steps and not len(held_out):
        say("eval_steps: nothing is held out to evaluate; give val_file, or a larger val_split")
    settings = replace(settings, context=rows.shape[-1])
    return Identity(settings, source, quantize, rows, held_out, start, inputs.lora is not None, reads_weights)


def find_checkpoint(
    place: Path, inputs: Inputs, identity: Identity, say: Say
) -> tuple[Path, checkpoint.Checkpoint] | None:
    """The one that the run goes on from."""
    if not (found := checkpoint.find(place, identity, say)):
        if inputs.resume_from:
            raise ArgumentError(f"resume_from: there is no checkpoint at {place}")
        say(f"no checkpoint in {place} yet")
    elif found[1].version == 1:
        say("this checkpoint has format version 1, which records only a sample of the model")
    return found


def check_same_run(identity: Identity, ranks: Ranks) -> None:
    if ranks.count == 1:
        return
    shared = ("num_epochs", "max_steps", "eval_steps", "checkpoint_save_steps")
    own = identity.facts | {name: getattr(identity.settings, name) for name in shared}
    own["starting_adapter_digest"] = adapter_digest(identity.start)
    leaders = json.loads(ranks.from_leader(json.dumps(own).encode()))
    if other := differences(leaders, own, "here"):
        raise TrainingError(
            f"rank 0 runs with {other}, unlike rank {ranks.rank}; give every rank the same files and flags"
        )
    ranks.wait()
