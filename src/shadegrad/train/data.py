"""From a data file or a list of records to the rows of a run."""

import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentTypeError, DataError, Error
from shadegrad.models.chat import template_text
from shadegrad.models.sandbox import dated
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.train.data_files import holds_json, json_values, read_text
from shadegrad.train.examples import Encoder
from shadegrad.train.packing import Example, counted, pack, split, used
from shadegrad.train.records import Record, parse
from shadegrad.train.settings import Settings

MAX_RECORDS = 10_000_000
_DATE = datetime(2025, 1, 1)
"""For templates that write the date. With today's, no run could resume after midnight."""
Say = Callable[[str], object]


def prepare(
    data: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    tokenizer: Tokenizer,
    settings: Settings,
    chat_template: str | os.PathLike[str] | None,
    say: Say,
    vocabulary: int = 2**31,
) -> tuple[Array, Array]:
    """The rows to train on and those held out, as `pack` gives them. `vocabulary` is the embedding's rows."""
    template = None if chat_template is None else template_text(chat_template)
    encoder, context = (
        Encoder(tokenizer, template, settings.assistant_loss_only, vocabulary),
        settings.context,
    )
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        name, text = str(path), read_text(path)
        if holds_json(path, text):
            examples = _encoded(json_values(path, text), encoder, say)
        else:
            with _naming(name):
                examples = [*map(encoder.checked, encoder.stretches(text, context))] if text.strip() else []
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        name = "data"
        examples = _encoded(((f"data[{index}]", each) for index, each in enumerate(data)), encoder, say)
    else:
        raise ArgumentTypeError(f"data is {type(data).__name__}; give a path or a list of records")

    kept = _fitted(examples, name, settings, say)
    training, held_out = split(kept, settings.val_split, settings.lora_seed)
    rows = pack(training, context)
    say(
        f"training on {_count(len(training), 'example')} in {_count(len(rows), 'row')} of {context}: "
        f"{_count(used(rows), 'token')}, {counted(rows):,} to learn"
    )
    if settings.val_split:
        say(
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


def _encoded(values: Iterable[tuple[str, Any]], encoder: Encoder, say: Say) -> list[Example]:
    """Every record is checked before any is encoded, which is the slow part."""
    records: list[tuple[str, Record]] = []
    ignored: set[str] = set()
    for place, value in values:
        with _naming(place):
            if len(records) == MAX_RECORDS:
                raise DataError(f"the limit is {MAX_RECORDS:,} records; train on a part of them")
            record, unused = parse(value)
        records.append((place, record))
        ignored.update(unused)
    if ignored:
        say(f"ignoring the fields {', '.join(map(reprlib.repr, sorted(ignored)[:20]))}")
    examples = []
    for place, record in records:
        with _naming(place), dated(_DATE):
            examples.append(encoder.checked(encoder.example(record)))
    return examples


def _fitted(examples: list[Example], name: str, settings: Settings, say: Say) -> list[Example]:
    """Cut to a row's length, and without those that have nothing to learn."""
    most, whole = settings.context + 1, [each for each in examples if each.teaches]
    if not whole:
        why = (
            "no example has an assistant's answer"
            if examples and settings.assistant_loss_only
            else "it has too little text"
        )
        raise DataError(f"{name} leaves nothing to learn: {why}")
    kept = [cut for tokens, learned in whole if (cut := Example(tokens[:most], learned[:most])).teaches]
    advice = f"a context of {max(len(each.tokens) for each in whole) - 1} would hold them all"
    if not kept:
        raise DataError(f"{name} leaves nothing to learn: every answer starts past token {most}; {advice}")
    say(f"{name}: {_count(len(examples), 'example')}")
    if empty := len(examples) - len(whole):
        lacking = "answer" if settings.assistant_loss_only else "text"
        say(f"dropped {_count(empty, 'example')} with no {lacking}")
    if long := sum(len(each.tokens) > most for each in whole):
        lost = len(whole) - len(kept)
        dropped = f", and dropped {lost:,} of them that had nothing left to learn" if lost else ""
        say(f"truncated {_count(long, 'example')}{dropped}; {advice}")
    return kept
