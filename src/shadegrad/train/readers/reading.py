"""From paths or a list of records to checked records, each with its place, or to plain text."""

import importlib
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

from shadegrad.core.errors import ArgumentTypeError, DataError, Error
from shadegrad.core.extras import needs
from shadegrad.train.readers import data_files
from shadegrad.train.readers.columns import Columns, checked_columns
from shadegrad.train.readers.csv_files import csv_values, holds_table
from shadegrad.train.readers.data_folders import files_in, matches, say_held_out
from shadegrad.train.readers.layouts import Layout, layout, no_column
from shadegrad.train.readers.records import Completion, Preference, Record, parse, parts_found

Say = Callable[[str], object]
Placed = list[tuple[str, Record | Preference]]
"""Records after their places, such as `data.csv, row 3`."""


class Contents(NamedTuple):
    name: str
    records: Placed
    text: str | None = None
    """Of a plain text file, which has no records."""


def read(
    data: Any,
    say: Say,
    columns: Columns = None,
    *,
    pairs: bool = False,
    held_out: bool = False,
    name: str = "data",
    without: Collection[Path] = (),
) -> Iterator[Contents]:
    """The contents of each file in turn, or of the list of records.

    With `pairs` every record is a `Preference` and there is no plain text; without, none is.
    `held_out` says that the data is for evaluation, which decides the split that a folder gives.
    `name` stands for a list of records in messages. The files in `without` are passed over.
    """
    reader = _Reader(checked_columns(columns), pairs, say)
    given = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(given, list | tuple) and given and all(isinstance(x, str | os.PathLike) for x in given):
        paths = [path for each in given for path in matches(Path(os.path.expanduser(each)))]
        paths = [path for path in paths if path not in without]
        if not held_out:
            say_held_out(paths, say)
        for path in paths:
            files = files_in(path, held_out, say, without) if os.path.isdir(path) else [path]
            yield from reader.files(path, files)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        yield reader.parsed(((f"{name}[{index}]", each) for index, each in enumerate(data)), name)
    else:
        raise ArgumentTypeError(
            f"{name} is {type(data).__name__}; give a path, or a list of paths or of records"
        )
    reader.check_columns(held_out)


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


class _Reader:
    def __init__(self, columns: dict[str, str], pairs: bool, say: Say) -> None:
        self._columns, self._pairs, self._say = columns, pairs, say
        self._names: dict[Any, None] = {}
        """Of all the columns so far, in order."""
        self._parts: dict[str, bool] = {}
        """Whether any record so far has the part of a column that a field is mapped to."""
        self._joins = False

    def files(self, given: Path, paths: list[Path]) -> Iterator[Contents]:
        """A folder's records count as one file's, so that a shard is not judged alone."""
        opened = ((path, self._open(path)) for path in paths)
        for is_text, group in groupby(opened, lambda each: isinstance(each[1], str)):
            if not is_text:
                yield self.parsed(chain.from_iterable(values for _, values in group), str(given))
                continue
            for path, text in group:
                assert isinstance(text, str)
                if self._pairs and path != given:
                    self._say(f"leaving out {path}, as plain text holds no preferences")
                elif self._pairs:
                    raise DataError(f"{path} is plain text; --loss dpo needs prompt, chosen and rejected")
                elif text.strip() or len(paths) == 1:
                    yield Contents(str(path), [], text)

    def parsed(self, values: Iterable[Any], name: str) -> Contents:
        """Every record is checked before any is encoded, which is the slow part."""
        records: Placed = []
        ignored: set[str] = set()
        muted = 0
        for place, value in values:
            with naming(place):
                if len(records) + muted == data_files.MAX_RECORDS:
                    raise data_files.too_many()
                record, unused = parse(value, self._columns, self._pairs)
                if self._columns:
                    self._note_columns(value, record)
            if record is None:
                muted += 1
            else:
                records.append((place, record))
            ignored.update(unused)
        if ignored:
            self._say(f"ignoring the fields {', '.join(map(reprlib.repr, sorted(ignored)[:20]))}")
        if muted and not records:
            raise DataError(
                f"{name} leaves nothing to learn: every record has the weight 0 or the label false"
            )
        if muted:
            self._say(f"dropped {count(muted, 'record')} with the weight 0 or the label false")
        return Contents(name, records)

    def _note_columns(self, value: Mapping[Any, Any], record: Record | Preference | None) -> None:
        self._names.update(dict.fromkeys(value))
        self._joins |= isinstance(record.chosen if isinstance(record, Preference) else record, Completion)
        for field, found in parts_found(value, self._columns, self._pairs).items():
            self._parts[field] = found or self._parts.get(field, False)

    def check_columns(self, held_out: bool) -> None:
        """A file may do without a column that another has, and held-out data without the training data's."""
        mapped = self._layout(self._names).mapped
        found = {field: self._columns[field] for field in mapped if self._parts.get(field, True)}
        if absent := [name for field, name in self._columns.items() if name and field not in found]:
            if not held_out:
                raise no_column(absent, self._names)
            self._say(f"in the held-out data, {no_column(absent, self._names)}")
        if self._joins and "prompt" in found and not held_out:
            self._say(
                "a prompt is joined to its answer with no chat template, as `generate --raw` reads it; "
                f"for a chat, give --columns question={found['prompt']} in place of prompt={found['prompt']}"
            )

    def _layout(self, names: Iterable[Any]) -> Layout:
        return layout(names, self._columns, self._pairs)

    def _open(self, path: Path) -> Iterator[tuple[str, Any]] | str:
        """Its values after their places, or its plain text."""
        if path.suffix.lower() in data_files.PARQUET_SUFFIXES:
            with needs("models", "reading Parquet", "Windows on ARM has no pyarrow; give CSV or JSON there"):
                parquet = importlib.import_module("shadegrad.train.readers.parquet_files")
            values: Iterator[tuple[str, Any]] = parquet.parquet_values(path, self._layout)
            return values
        text = data_files.read_text(path)
        is_table = path.suffix.lower() in data_files.TABLE_SUFFIXES
        if not is_table and data_files.holds_json(path, text):
            return data_files.json_values(path, text)
        if not is_table:
            if not holds_table(text, self._layout):
                return text
            self._say(f"reading {path} as TSV, since its first line names columns")
        return csv_values(path, text, self._layout, self._say)
