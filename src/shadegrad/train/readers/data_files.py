"""Reads a data file as plain text, or as JSON values with their lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shadegrad.core.errors import DataError
from shadegrad.core.text import decoded, is_binary
from shadegrad.train.readers.record_values import spelled

MAX_BYTES = 1 << 30
MAX_RECORDS = 10_000_000
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_OTHER_FORMATS = {
    "an Arrow file; save it as Parquet": ".arrow .feather",
    "a spreadsheet; save it as CSV in UTF-8": ".xlsx .xls .ods .numbers",
    "a formatted document; save it as plain text": ".pdf .docx .doc .odt .rtf",
    "an archive; unpack it": ".gz .zip .zst .bz2 .xz .7z .tar",
}
_BLANK = re.compile(r"[\s\ufeff]*")
"""Files joined end to end have byte-order marks between their records."""
_OPENS_RECORD = re.compile(r"""\s*+(\[\s*+)?\{\s*+["']|\s*+.*+\n\s*+\{"\w+"\s*:""")
"""At the start, or on the second line if the first is broken."""


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with every line ending in a line feed."""
    for kind, suffixes in _OTHER_FORMATS.items():
        if path.suffix.lower() in suffixes.split():
            raise DataError(f"{path} is {kind}")
    try:
        with path.open("rb") as file:
            # A pipe states no size.
            size = path.stat().st_size
            data = b"" if size > MAX_BYTES else file.read(size or MAX_BYTES + 1)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    if max(size, len(data)) > MAX_BYTES:
        raise DataError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB; train on a part of it")
    if data.startswith(b"PAR1") and data.endswith(b"\0PAR1"):
        raise DataError(f"{path} holds Parquet; give it as a file whose name ends in .parquet")
    if is_binary(data):
        raise DataError(f"{path} holds zero bytes, so it is binary; give text saved as UTF-8")
    refuse_pointer(path, data)
    try:
        return decoded(data)
    except UnicodeDecodeError as error:
        line, byte = decoded(error.object[: error.start]).count("\n") + 1, error.object[error.start]
        cure = 'UTF-8, which in Excel is "CSV UTF-8"' if path.suffix.lower() in TABLE_SUFFIXES else "UTF-8"
        raise DataError(f"{path}, line {line}: byte {byte:#x} is not UTF-8; save it as {cure}") from None


def too_many() -> DataError:
    return DataError(f"the limit is {MAX_RECORDS:,} records; train on a part of them")


def refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")


def holds_json(path: Path, text: str) -> bool:
    return any(each.lower() in JSON_SUFFIXES for each in path.suffixes) or bool(_OPENS_RECORD.match(text))


def json_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each value, or each item where it is an array, after the name of the line where it starts."""
    cursor = _Cursor(path, text)
    while cursor.at < len(text):
        if not cursor.take("["):
            yield cursor.value()
        elif not cursor.take("]"):
            yield cursor.value()
            while cursor.take(","):
                yield cursor.value()
            if not cursor.take("]"):
                raise DataError(
                    f"{cursor.place}: not valid JSON: the array needs a comma or its closing bracket"
                )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the field {name[:40]!r} comes twice")
    return fields


class _Cursor:
    """Rests on what is not blank."""

    def __init__(self, path: Path, text: str) -> None:
        self._name, self._text = str(path), text
        self._decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=spelled)
        self.at, self._line = 0, 1
        self._move(0)

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def take(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self.at):
            self._move(self.at + 1)
        return found

    def value(self) -> tuple[str, Any]:
        place = self.place
        try:
            value, end = self._decoder.raw_decode(self._text, self.at)
        except json.JSONDecodeError as error:
            found = self._text[error.pos : error.pos + 20].partition("\n")[0]
            raise DataError(f"{place}: not valid JSON: {error}{f', at {found!r}' * bool(found)}") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{place}: not valid JSON: {error}") from None
        self._move(end)
        return place, value

    def _move(self, to: int) -> None:
        blank = _BLANK.match(self._text, to)
        assert blank
        self._line += self._text.count("\n", self.at, blank.end())
        self.at = blank.end()
