"""From data files or a list of records to the rows of a run."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import DataError
from shadegrad.core.integers import round_up
from shadegrad.models.chat import template_text
from shadegrad.models.conversation import checked_options
from shadegrad.models.sandbox import dated
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.train.examples import Encoder
from shadegrad.train.identity import data_digest
from shadegrad.train.inputs import Data, PathLike
from shadegrad.train.omissions import CALLS, Omission
from shadegrad.train.packing import Example, counted, pack, split, used
from shadegrad.train.reading import Contents, Placed, count, naming, read
from shadegrad.train.reading import Say as Say
from shadegrad.train.records import Preference, Record
from shadegrad.train.settings import Settings

USUAL_CONTEXT = 512
"""The default for short examples. Checkpoints hold a digest of the rows, so it may not change."""
_LONGEST_DEFAULT = 1 << 16
"""Nor may this. A longer context must be asked for."""
_CONTEXT_STEP = 128
_DATE = datetime(2025, 1, 1)
"""For templates that write the date. With today's, no run could resume after midnight."""
_Source = tuple[str, list[Example] | Array]
"""Its name, and its examples or, for plain text, its tokens."""


def prepare(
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
) -> tuple[Array, Array]:
    """The rows to train on and those held out, as `pack` gives them.

    `say` gets what the user must know, and `report` the sizes, which otherwise go to `say` too.
    `vocabulary` is the embedding's rows, and `longest` the context that the model was trained for.
    `resumable` has the context and the data's digest of each checkpoint that the run might go on from.
    """
    report = report or say
    template = None if chat_template is None else template_text(chat_template)
    options = checked_options(settings.template_options)
    encoder = Encoder(tokenizer, template, options, settings.assistant_loss_only, vocabulary)
    with dated(_DATE):
        sources = [_source(each, encoder, say) for each in read(data, say)]

    def examples(context: int, say: Say, report: Say) -> tuple[list[Example], list[Example]]:
        kept: list[Example] = []
        for name, source in sources:
            found = source if isinstance(source, list) else encoder.stretches(source, context)
            report(f"{name}: {count(len(found), 'example')}")
            kept += _fitted(found, name, context, settings.assistant_loss_only, say)
        return split(kept, settings.val_split, settings.lora_seed)

    def resumes(context: int) -> bool:
        if any(context == each for each, _ in resumable):
            with suppress(DataError):
                packed = (pack(each, context) for each in examples(context, str, str))
                return (context, data_digest(*packed)) in resumable
        return False

    context = settings.context or _default_context(sources, longest)
    # Runs that wrote version 1 checkpoints had the usual context, whatever the data and the model.
    if not settings.context and context != USUAL_CONTEXT and resumes(USUAL_CONTEXT) and not resumes(context):
        context = USUAL_CONTEXT
    if context > longest:
        say(f"the context is longer than the {longest} tokens that the model was trained for")
    training, held_out = examples(context, say, report)
    # Stretches that open with BOS are copies, so this frees their text's tokens before the rows are made.
    sources.clear()
    rows = pack(training, context)
    report(
        f"training on {count(len(training), 'example')} in {count(len(rows), 'row')} of {context}: "
        f"{count(used(rows), 'token')}, {counted(rows):,} to learn"
    )
    if settings.val_split:
        report(
            f"holding out {count(len(held_out), 'example')}"
            if held_out
            else "too few examples to hold any out"
        )
    return rows, pack(held_out, context)


def _default_context(sources: list[_Source], longest: int) -> int:
    records = (each for _, source in sources if isinstance(source, list) for each in source)
    needed = max((len(each.tokens) - 1 for each in records if each.teaches), default=0)
    return min(max(round_up(needed, _CONTEXT_STEP), USUAL_CONTEXT), longest, _LONGEST_DEFAULT)


def _source(contents: Contents, encoder: Encoder, say: Say) -> _Source:
    name, records, text = contents
    if text is None:
        return name, _encoded(records, name, encoder, say)
    with naming(name):
        return name, encoder.plain_tokens(text) if text.strip() else np.empty(0, np.int32)


def _encoded(records: Placed, name: str, encoder: Encoder, say: Say) -> list[Example]:
    """Says what the chat template leaves out, or stops if no example reaches the model whole."""
    counts: Counter[Omission] = Counter()
    first: dict[Omission, str] = {}
    written: list[tuple[str, Record]] = []
    whole = 0
    for place, record in records:
        assert not isinstance(record, Preference)
        with naming(place):
            record, omitted = encoder.written(record)
        for each in sorted(omitted):
            counts[each] += 1
            first.setdefault(each, place)
        whole += not any(each.remedy for each in omitted)
        # Without its call, an answer would teach the model to say nothing.
        if CALLS not in omitted:
            written.append((place, record))
    if records and not whole:
        serious = sorted((x for x in counts if x.remedy), key=lambda each: (-counts[each], each != CALLS))
        others = f" It also leaves out {', '.join(each.what for each in serious[1:])}." * (len(serious) > 1)
        raise DataError(
            f"{first[serious[0]]}: the chat template leaves out {serious[0].what}, and no example of {name} "
            f"reaches the model whole; {serious[0].remedy}{'.' * bool(others)}{others}"
        )
    for each in sorted(counts, key=lambda each: (not each.remedy, -counts[each]))[:30]:
        dropped = ", so they are dropped" * (each == CALLS)
        say(
            f"the chat template leaves out {each.what} in {count(counts[each], 'example')} "
            f"(first: {first[each]}){dropped}{'; ' * bool(each.remedy)}{each.remedy}"
        )
    examples = []
    for place, record in written:
        with naming(place):
            examples.append(encoder.example(record))
    return examples


def _fitted(
    examples: list[Example], name: str, context: int, assistant_only: bool, say: Say
) -> list[Example]:
    """Cut to a row's length, and without those that have nothing to learn."""
    most, whole = context + 1, [each for each in examples if each.teaches]
    if not whole:
        why = (
            "no example has an assistant's answer to learn"
            if examples and assistant_only
            else "it has too little text"
        )
        raise DataError(f"{name} leaves nothing to learn: {why}")
    kept = [cut for tokens, learned in whole if (cut := Example(tokens[:most], learned[:most])).teaches]
    advice = f"a context of {max(len(each.tokens) for each in whole) - 1} would hold them all"
    if not kept:
        raise DataError(f"{name} leaves nothing to learn: every answer starts past token {most}; {advice}")
    if empty := len(examples) - len(whole):
        lacking = "answer" if assistant_only else "text"
        say(f"dropped {count(empty, 'example')} with no {lacking}")
    if long := sum(len(each.tokens) > most for each in whole):
        lost = len(whole) - len(kept)
        dropped = f", and dropped {lost:,} of them that had nothing left to learn" if lost else ""
        say(f"truncated {count(long, 'example')}{dropped}; {advice}")
    return kept
