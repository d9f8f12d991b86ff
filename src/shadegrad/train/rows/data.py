"""From data files or a list of records to the rows of a run."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import DataError
from shadegrad.core.files import those_among
from shadegrad.core.integers import round_up
from shadegrad.models.chat import template_text
from shadegrad.models.conversation import checked_options
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.train.identity import data_digest
from shadegrad.train.inputs import Data, PathLike, files_of, held_out_files_of
from shadegrad.train.objectives import objective_for
from shadegrad.train.readers.reading import Say as Say
from shadegrad.train.readers.reading import count, read
from shadegrad.train.rows.cutting import Tally, fitted, length
from shadegrad.train.rows.encoding import Part, encode
from shadegrad.train.rows.examples import Encoder
from shadegrad.train.rows.packing import Example, Item, counted, empty_rows, pack, places, split, used
from shadegrad.train.settings import Settings

USUAL_CONTEXT = 512
"""The default for short examples. Checkpoints hold a digest of the rows, so it may not change."""
_LONGEST_DEFAULT = 1 << 16
"""Nor may this. A longer context must be asked for."""
_CONTEXT_STEP = 128
_WIDTH_STEP = 32


class Selection(NamedTuple):
    """The examples or pairs of a run, cut to its context."""

    training: list[Item]
    held_out: list[Item]
    context: int
    """The most places that one sequence takes."""
    tallies: list[Tally]
    further_windows: int = 0
    """The held-out items that go on with a long example."""

    @property
    def held_out_count(self) -> int:
        return len(self.held_out) - self.further_windows

    def _width(self, items: Sequence[Item]) -> int:
        """The places of a row. It is more than the context only if a pair needs that."""
        needed = max(map(places, items))
        return (
            self.context if needed <= self.context else min(round_up(needed, _WIDTH_STEP), 2 * self.context)
        )

    def rows(self) -> tuple[Array, Array]:
        """A held-out pair that needs wider rows only pads the others, so the steps stay the same."""
        own, width = self._width(self.training), self._width(self.training + self.held_out)
        rows = pack(self.training, own)
        if width > own:
            rows = np.concatenate([rows, empty_rows(len(rows), width - own)], -1)
        return rows, pack(self.held_out, width)


class _Reader:
    """The steps from data to examples that training and evaluation share."""

    def __init__(
        self, tokenizer: Tokenizer, settings: Settings, chat_template: PathLike | None, vocabulary: int
    ) -> None:
        template = None if chat_template is None else template_text(chat_template)
        options = checked_options(settings.template_options)
        self._settings, self.pairs = settings, objective_for(settings.loss, settings.dpo_beta).pairs
        answers_only = settings.assistant_loss_only or self.pairs
        self.encoder = Encoder(tokenizer, template, options, answers_only, vocabulary)

    def parts(
        self, data: Data, say: Say, held_out: bool = False, name: str = "data", without: Collection[Path] = ()
    ) -> list[Part]:
        columns = self._settings.columns
        contents = read(data, say, columns, pairs=self.pairs, held_out=held_out, name=name, without=without)
        return encode(contents, self.encoder, say)

    def context(self, parts: Sequence[Part], longest: int) -> int:
        needed = max((length(each) - 1 for part in parts for each in part.items if each.teaches), default=0)
        default = min(max(round_up(needed, _CONTEXT_STEP), USUAL_CONTEXT), longest, _LONGEST_DEFAULT)
        return self._settings.context or default

    def items(self, part: Part, context: int) -> Sequence[Item]:
        return part.items if part.text is None else self.encoder.stretches(part.text, context)

    def fitted(self, parts: Sequence[Part], context: int, say: Say, report: Say) -> Selection:
        """With none held out."""
        selection = Selection([], [], context, [])
        for part in parts:
            items = self.items(part, context)
            report(f"{part.name}: {count(len(items), 'pair' if self.pairs else 'example')}")
            kept, tally = fitted(items, part.name, context, self.encoder.assistant_only, say)
            selection.training.extend(kept)
            selection.tallies.append(tally)
        return selection

    def scored(self, parts: Sequence[Part], context: int, say: Say, report: Say) -> Selection:
        """As `fitted`, but a long example goes on in further windows, so no learned token is lost."""
        if self.pairs:
            return self.fitted(parts, context, say, report)
        selection, long, examples = Selection([], [], context, []), 0, 0
        for part in parts:
            items = self.items(part, context)
            report(f"{part.name}: {count(len(items), 'example')}")
            room = max(map(length, items), default=0)
            whole, tally = fitted(items, part.name, room, self.encoder.assistant_only, say)
            selection.tallies.append(tally)
            examples += len(whole)
            for each in whole:
                long += length(each) > context + 1
                windows = self.encoder.windows(each.sequences[0], context)
                selection.training.extend(x for x in windows if x.teaches)
        if long:
            say(f"split {count(long, 'example')} into windows of {context:,} tokens, each scored on its own")
        return selection._replace(further_windows=len(selection.training) - examples)


def _warn_of_context(context: int, longest: int, say: Say) -> None:
    if context > longest:
        say(f"the context is longer than the {longest} tokens that the model was trained for")


def _also_held_out(data: Data, held_out: Data | None, say: Say) -> set[Path]:
    """The files to leave out of training. A folder or a pattern easily takes them in with the rest."""
    if held_out is None:
        return set()
    files = files_of(data)
    both = those_among(files, held_out_files_of(data, held_out))
    if both and len(both) == len(files):
        say(f"val_file: {both[0]} is also trained on, so the held-out loss will not show overfitting")
        return set()
    if both:
        others = f" and {count(len(both) - 1, 'more file')}" * (len(both) > 1)
        say(f"not training on {both[0]}{others}, which val_file holds out")
    return set(both)


def select(
    data: Data,
    tokenizer: Tokenizer,
    settings: Settings,
    chat_template: PathLike | None,
    say: Say,
    vocabulary: int = 2**31,
    longest: int = _LONGEST_DEFAULT,
    *,
    report: Say | None = None,
    resumable: Collection[tuple[int, str]] = (),
    held_out: Data | None = None,
) -> Selection:
    """`say` gets what the user must know, and `report` the sizes, which otherwise go to `say` too.

    `vocabulary` is the embedding's rows, and `longest` the context that the model was trained for.
    `resumable` has the context and the data's digest of each checkpoint that the run might go on from.
    `held_out` takes the place of the settings' share of the data. Its files are not trained on.
    """
    reader = _Reader(tokenizer, settings, chat_template, vocabulary)
    parts = reader.parts(data, say, without=_also_held_out(data, held_out, say))
    others = [] if held_out is None else reader.parts(held_out, say, held_out=True, name="val_file")

    def selected(context: int, say: Say, report: Say) -> Selection:
        own = reader.fitted(parts, context, say, report)
        if others:
            other = reader.scored(others, context, say, report)
            return other._replace(
                training=own.training, held_out=other.training, tallies=own.tallies + other.tallies
            )
        return Selection(*split(own.training, settings.val_split, settings.lora_seed), context, own.tallies)

    def resumes(context: int) -> bool:
        if any(context == each for each, _ in resumable):
            with suppress(DataError):
                return (context, data_digest(*selected(context, str, str).rows())) in resumable
        return False

    context = reader.context(parts, longest)
    # Runs that wrote version 1 checkpoints had the usual context, whatever the data and the model.
    if not settings.context and context != USUAL_CONTEXT and resumes(USUAL_CONTEXT) and not resumes(context):
        context = USUAL_CONTEXT
    _warn_of_context(context, longest, say)
    return selected(context, say, report or say)


def packed(selection: Selection, settings: Settings, report: Say) -> tuple[Array, Array]:
    """The rows to train on and those held out, as `pack` gives them."""
    rows, held_out = selection.rows()
    noun = "example" if isinstance(selection.training[0], Example) else "pair"
    report(
        f"training on {count(len(selection.training), noun)} in {count(len(rows), 'row')} of "
        f"{rows.shape[-1]}: {count(used(rows), 'token')}, {counted(rows):,} to learn"
    )
    if selection.held_out:
        report(f"holding out {count(selection.held_out_count, noun)}")
    elif settings.val_split:
        report(f"too few {noun}s to hold any out")
    return rows, held_out


def evaluation_rows(
    data: Data,
    tokenizer: Tokenizer,
    settings: Settings,
    chat_template: PathLike | None,
    say: Say,
    vocabulary: int = 2**31,
    longest: int = _LONGEST_DEFAULT,
) -> Array:
    """As a run has them for its `val_file`."""
    reader = _Reader(tokenizer, settings, chat_template, vocabulary)
    parts = reader.parts(data, say, held_out=True)
    context = reader.context(parts, longest)
    _warn_of_context(context, longest, say)
    return reader.scored(parts, context, say, str).rows()[0]
