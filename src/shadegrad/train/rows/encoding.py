"""From the data of a run to examples of any length, with word of what the chat template leaves out."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import DataError
from shadegrad.models.sandbox import dated
from shadegrad.train.readers.reading import Contents, Placed, Say, count, naming
from shadegrad.train.readers.records import Preference, Record
from shadegrad.train.rows.examples import Encoder
from shadegrad.train.rows.omissions import CALLS, Omission
from shadegrad.train.rows.packing import Item, Pair

_DATE = datetime(2025, 1, 1)
"""For templates that write the date. With today's, no run could resume after midnight."""


class Part(NamedTuple):
    """A file, or a list of records."""

    name: str
    items: list[Item]
    text: Array | None = None
    """The tokens of plain text, whose examples depend on the context."""


def encode(contents: Iterable[Contents], encoder: Encoder, say: Say) -> list[Part]:
    with dated(_DATE):
        return [_encoded(each, encoder, say) for each in contents]


def _encoded(contents: Contents, encoder: Encoder, say: Say) -> Part:
    name, records, text = contents
    if text is not None:
        with naming(name):
            return Part(name, [], encoder.plain_tokens(text) if text.strip() else np.empty(0, np.int32))
    items: list[Item] = []
    for place, sides in _written(records, name, encoder, say):
        with naming(place):
            examples = [encoder.example(each) for each in sides]
        items.append(Pair(*examples) if len(examples) == 2 else examples[0])
    return Part(name, items)


def _written(records: Placed, name: str, encoder: Encoder, say: Say) -> list[tuple[str, tuple[Record, ...]]]:
    """Says what the chat template leaves out, or stops if no example reaches the model whole."""
    counts: Counter[Omission] = Counter()
    first: dict[Omission, str] = {}
    written = []
    whole = 0
    for place, record in records:
        given = record if isinstance(record, Preference) else [record]
        with naming(place):
            sides, omissions = zip(*map(encoder.written, given), strict=True)
        omitted = set().union(*omissions)
        for each in sorted(omitted):
            counts[each] += 1
            first.setdefault(each, place)
        whole += not any(each.remedy for each in omitted)
        # Without its call, an answer would teach the model to say nothing.
        if CALLS not in omitted:
            written.append((place, sides))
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
    return written
