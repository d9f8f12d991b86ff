"""From paths or a list of records to checked records, each with its place, or to plain text."""

import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from shadegrad.core.errors import ArgumentTypeError, DataError, Error
from shadegrad.train.columns import Columns, checked_columns
from shadegrad.train.data_files import holds_json, json_values, read_text
from shadegrad.train.data_folders import files_in
from shadegrad.train.records import Preference, Record, parse

MAX_RECORDS = 10_000_000
Say = Callable[[str], object]
Placed = list[tuple[str, Record | Preference]]
"""Records after their places, such as `data.csv, row 3`."""


class Contents(NamedTuple):
    name: str
    records: Placed
    text: str | None = None
    """Of a plain text file, which has no records."""


def read(
    data: Any, say: Say, columns: Columns = None, *, pairs: bool = False, held_out: bool = False
) -> Iterator[Contents]:
    """The contents of each file in turn, or of the list of records.

    With `pairs` every record is a `Preference` and there is no plain text; without, none is.
    `held_out` says that the data is for evaluation, which decides the split that a folder gives.
    """
    names = checked_columns(columns)
    given = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(given, list | tuple) and given and all(isinstance(x, str | os.PathLike) for x in given):
        for each in given:
            path = Path(os.path.expanduser(each))
            for file in files_in(path, held_out, say) if os.path.isdir(path) else [path]:
                yield _file(file, names, pairs, say)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        values = ((f"data[{index}]", each) for index, each in enumerate(data))
        yield Contents("data", _parsed(values, "data", names, pairs, say))
    else:
        raise ArgumentTypeError(
            f"data is {type(data).__name__}; give a path, or a list of paths or of records"
        )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Puts the place before the message of an error."""
    try:
        yield
    except Error as error:
        raise DataError(f"{place}: {error}") from None
    except RecursionError:
        raise DataError(f"{place}: the record is nested too deeply") from None


def _file(path: Path, columns: dict[str, str], pairs: bool, say: Say) -> Contents:
    name, text = str(path), read_text(path)
    if holds_json(path, text):
        return Contents(name, _parsed(json_values(path, text), name, columns, pairs, say))
    if pairs:
        raise DataError(f"{name} is plain text; give records with prompt, chosen and rejected")
    return Contents(name, [], text)


def _parsed(
    values: Iterable[tuple[str, Any]], name: str, columns: dict[str, str], pairs: bool, say: Say
) -> Placed:
    """Every record is checked before any is encoded, which is the slow part."""
    records: Placed = []
    ignored: set[str] = set()
    muted = 0
    for place, value in values:
        with naming(place):
            if len(records) + muted == MAX_RECORDS:
                raise DataError(f"the limit is {MAX_RECORDS:,} records; train on a part of them")
            record, unused = parse(value, columns, pairs)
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
        say(f"dropped {count(muted, 'record')} with the weight 0 or the label false")
    return records
