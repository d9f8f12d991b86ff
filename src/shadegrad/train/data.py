"""From data files or a list of records to the rows of a run."""

import os
import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentTypeError, DataError, Error
from shadegrad.core.integers import round_up
from shadegrad.models.chat import template_text
from shadegrad.models.conversation import checked_options
from shadegrad.models.sandbox import dated
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.train.data_files import holds_json, json_values, read_text
from shadegrad.train.examples import Encoder
from shadegrad.train.identity import data_digest
from shadegrad.train.inputs import Data, PathLike
from shadegrad.train.omissions import CALLS, Omission
from shadegrad.train.packing import Example, counted, pack, split, used
from shadegrad.train.records import Record, parse
from shadegrad.train.settings import Settings

MAX_RECORDS = 10_000_000
USUAL_CONTEXT = 512
"""The default for short examples. Checkpoints hold a digest of the rows, so it may not change."""
_LONGEST_DEFAULT = 1 << 16
"""Nor may this. A longer context must be asked for."""
_CONTEXT_STEP = 128
_DATE = datetime(2025, 1, 1)
"""For templates that write the date. With today's, no run could resume after midnight."""
Say = Callable[[str], object]
_Placed = list[tuple[str, Record]]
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
        sources = list(_sources(data, encoder, say))

    def examples(context: int, say: Say, report: Say) -> tuple[list[Example], list[Example]]:
        kept: list[Example] = []
        for name, source in sources:
            found = source if isinstance(source, list) else encoder.stretches(source, context)
            report(f"{name}: {_count(len(found), 'example')}")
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
        f"training on {_count(len(training), 'example')} in {_count(len(rows), 'row')} of {context}: "
        f"{_count(used(rows), 'token')}, {counted(rows):,} to learn"
    )
    if settings.val_split:
        report(
            f"holding out {_count(len(held_out), 'example')}"
            if held_out
            else "too few examples to hold any out"
        )
    return rows, pack(held_out, context)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise DataError(f"{place}: {error}") from None
    except RecursionError:
        raise DataError(f"{place}: the record is nested too deeply") from None


def _default_context(sources: list[_Source], longest: int) -> int:
    records = (each for _, source in sources if isinstance(source, list) for each in source)
    needed = max((len(each.tokens) - 1 for each in records if each.teaches), default=0)
    return min(max(round_up(needed, _CONTEXT_STEP), USUAL_CONTEXT), longest, _LONGEST_DEFAULT)


def _sources(data: Any, encoder: Encoder, say: Say) -> Iterator[_Source]:
    given = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(given, list | tuple) and given and all(isinstance(x, str | os.PathLike) for x in given):
        for each in given:
            path = Path(os.path.expanduser(each))
            yield str(path), _read(path, encoder, say)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        values = ((f"data[{index}]", each) for index, each in enumerate(data))
        yield "data", _encoded(_parsed(values, "data", say), "data", encoder, say)
    else:
        raise ArgumentTypeError(
            f"data is {type(data).__name__}; give a path, or a list of paths or of records"
        )


def _read(path: Path, encoder: Encoder, say: Say) -> list[Example] | Array:
    name, text = str(path), read_text(path)
    if not holds_json(path, text):
        with _naming(name):
            return encoder.plain_tokens(text) if text.strip() else np.empty(0, np.int32)
    records = _parsed(json_values(path, text), name, say)
    del text
    return _encoded(records, name, encoder, say)


def _parsed(values: Iterable[tuple[str, Any]], name: str, say: Say) -> _Placed:
    """Every record is checked before any is encoded, which is the slow part."""
    records: _Placed = []
    ignored: set[str] = set()
    muted = 0
    for place, value in values:
        with _naming(place):
            if len(records) + muted == MAX_RECORDS:
                raise DataError(f"the limit is {MAX_RECORDS:,} records; train on a part of them")
            record, unused = parse(value)
        if record is None:
            muted += 1
        else:
            records.append((place, record))
        ignored.update(unused)
    if ignored:
        say(f"ignoring the fields {', '.join(map(reprlib.repr, sorted(ignored)[:20]))}")
    if muted and not records:
        raise DataError(f"{name} leaves nothing to learn: every record has the weight 0 or the label false")
    if muted:
        say(f"dropped {_count(muted, 'record')} with the weight 0 or the label false")
    return records


def _encoded(records: _Placed, name: str, encoder: Encoder, say: Say) -> list[Example]:
    """Says what the chat template leaves out, or stops if no example reaches the model whole."""
    counts: Counter[Omission] = Counter()
    first: dict[Omission, str] = {}
    written: _Placed = []
    whole = 0
    for place, record in records:
        with _naming(place):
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
            f"the chat template leaves out {each.what} in {_count(counts[each], 'example')} "
            f"(first: {first[each]}){dropped}{'; ' * bool(each.remedy)}{each.remedy}"
        )
    examples = []
    for place, record in written:
        with _naming(place):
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
        say(f"dropped {_count(empty, 'example')} with no {lacking}")
    if long := sum(len(each.tokens) > most for each in whole):
        lost = len(whole) - len(kept)
        dropped = f", and dropped {lost:,} of them that had nothing left to learn" if lost else ""
        say(f"truncated {_count(long, 'example')}{dropped}; {advice}")
    return kept
