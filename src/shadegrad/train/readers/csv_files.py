"""Reads CSV and TSV as spreadsheets and pandas save them. Every cell stays the text that it is."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from shadegrad.core.errors import DataError
from shadegrad.train.readers.layouts import Layout
from shadegrad.train.readers.records import Cells

_ONE_COLUMN = "\0"
"""A delimiter that no text has."""
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_LINE = re.compile(r".*\n|.+")
_INDEX = re.compile(r"(Unnamed: \d+(\.\d+)*)?")
"""pandas writes its index with no name, and names it so when it reads that back."""
_DOUBLED_QUOTES = re.compile(r'(?<![^\t\n])"[^"\t\n]*+(""[^"\t\n]*+)++"(?![^\t\n])')
_TABBED_START = re.compile(r'(?=.*\t)(.{,4096})\n++("|.*\t)')
_MOST_TITLE_ROWS = 20
LayoutOf = Callable[[list[str]], Layout]


class _Row(NamedTuple):
    number: int
    """As a spreadsheet shows it."""
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(each.strip()) for each in self.cells)

    @property
    def names(self) -> list[str]:
        # Files joined end to end have byte-order marks before their headers.
        return [each.strip().lstrip("\ufeff").strip('"') for each in self.cells]


class _Table(NamedTuple):
    """A file's text, and one way to read it."""

    path: Path
    text: str
    delimiter: str
    quoted: bool = True
    spaced: bool = False
    """Whether a space follows each delimiter."""

    def place(self, row: _Row) -> str:
        return f"{self.path}, row {row.number}" + f" (line {row.line})" * (row.line != row.number)

    def rows(self, strict: bool = True) -> Iterator[_Row]:
        """Without the blank ones."""
        declared = _DECLARED.match(self.text)
        reader = csv.reader(
            (each[0] for each in _LINE.finditer(self.text, declared.end() if declared else 0)),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )
        for number in range(1, len(self.text) + 1):
            row = _Row(number, reader.line_num + 1 + bool(declared), [])
            # The limit on a cell is the whole process's, so it is put back.
            limit = csv.field_size_limit(len(self.text))
            try:
                row.cells.extend(next(reader))
            except StopIteration:
                return
            except csv.Error as error:
                raise DataError(
                    f"{self.place(row)}: a cell that opens with a quote does not end with one ({error}); "
                    "put the whole cell in quotes, and double the quotes within it"
                ) from None
            finally:
                csv.field_size_limit(limit)
            if row.filled:
                yield row


def holds_table(text: str, layout_of: LayoutOf) -> bool:
    """Whether a text starts with known names between tabs, and a row under them. Excel calls that .txt."""
    start = _TABBED_START.match(text)
    layout = layout_of(start[1].split("\t") if start else [])
    return any(len(each) > 1 or layout.mapped for each in layout.formats)


def csv_values(
    path: Path, text: str, layout_of: LayoutOf, say: Callable[[str], object]
) -> Iterator[tuple[str, Cells]]:
    """Each row under the header, after its place."""
    if not text.strip():
        return
    table, header = _header(path, text, layout_of)
    if table.delimiter == "\t" and '"' in text:
        table = table._replace(quoted=_uses_quotes(table, header))
    given = header.names
    names = [name or f"column {at}" for at, name in enumerate(given, 1)]
    needed = layout_of(names).needed()
    first = next(at for at, name in enumerate(given) if names[at] in needed or not _INDEX.fullmatch(name))
    last = max(at for at, name in enumerate(given) if name)
    for row in table.rows():
        if row.number < header.number:
            say(f"{table.place(row)}: left out, as it is above the names of the columns")
        elif row.number > header.number and not (header.filled > 1 and row.names == given):
            # A delimiter in a sentence has a space after it, and may push an empty cell past the end.
            spills = any(map(str.strip, row.cells[last + 1 :])) or any(x[:1] == " " for x in row.cells[1:])
            if len(row.cells) > len(names) and spills:
                raise DataError(
                    f"{table.place(row)}: the row has {len(row.cells)} cells, but the header has "
                    f"{len(names)}; put quotes round a cell that holds {table.delimiter!r}"
                )
            cells = Cells(dict.fromkeys(needed, ""))
            cells.update(islice(zip(names, row.cells, strict=False), first, None))
            yield table.place(row), cells


def _header(path: Path, text: str, layout_of: LayoutOf) -> tuple[_Table, _Row]:
    """The delimiter and the row are those that give the names of a known format."""
    declared = _DECLARED.match(text)
    usual = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"
    starts = []
    for delimiter in declared[1] if declared and declared[1] != '"' else usual:
        table = _Table(path, text, delimiter)
        starts.append((table, list(islice(table._replace(spaced=True).rows(False), _MOST_TITLE_ROWS + 1))))
        if found := _known(starts[-1][1], layout_of):
            break
    else:
        guesses = [(table, _likeliest(rows)) for table, rows in starts]
        table, found = min(guesses, key=lambda each: (each[1].filled < 2, each[1].line, -each[1].filled))
    try:
        layout = layout_of([each for each in found.names if each])
        if not layout.formats:
            hint = "" if layout.has_known_name else ". A table's first row must name its columns"
            raise DataError(f"{layout.unmet()}{hint}")
        layout.needed()
    except DataError as error:
        raise DataError(f"{table.place(found)}: {error}") from None
    if len(found.cells) == 1 and not declared:
        # A spreadsheet that separates with semicolons puts no quotes round a comma.
        return table._replace(delimiter=_ONE_COLUMN), found
    plain = next((x for x in table.rows(False) if x.number == found.number), found)
    spaced = all(each[:1] == " " for each in plain.cells[1:] if each) and plain.cells[0][:1] != " "
    return table._replace(spaced=spaced and plain.filled > 1), found


def _likeliest(rows: list[_Row]) -> _Row:
    """The header among unknown names: the first row, unless that is a title over several columns."""
    titled = len(rows) > 1 and all(len(each.cells) == len(rows[-1].cells) for each in rows[1:])
    return next((each for each in rows if titled and each.filled > 1), rows[0] if rows else _Row(1, 1, []))


def _known(rows: Iterable[_Row], layout_of: LayoutOf) -> _Row | None:
    widest, previous = 0, 0
    for row in rows:
        layout = layout_of(row.names)
        # Under an unknown header, a cell that happens to say "text" makes no header of its row.
        apart = widest < max(row.filled, 2) or row.number > previous + 1
        if layout.formats and (apart or layout.mapped or max(map(len, layout.formats)) > 1):
            return row
        widest, previous = max(widest, row.filled), row.number
    return None


def _uses_quotes(table: _Table, header: _Row) -> bool:
    """Excel and pandas quote the cells of a TSV file as in CSV. To Google Sheets, a quote is a character."""
    bare = table._replace(quoted=False)
    names = next(row.cells for row in bare.rows() if row.line >= header.line)
    if any(each.lstrip()[:1] == '"' for each in names) or _DOUBLED_QUOTES.search(table.text):
        return True
    try:
        starts = {row.line for row in table.rows()}
    except DataError:
        return False
    needless, joined, width = False, None, len(header.cells)
    for above, row in pairwise(bare.rows()):
        if row.line <= header.line:
            continue
        if len(row.cells) > width:
            return True
        if row.line not in starts:
            if min(len(above.cells), len(row.cells)) < width or not row.cells[0].strip():
                return True
            joined = joined or row
        # Excel also quotes a cell with a comma. No writer that quotes leaves a quote in a bare cell.
        needless |= any('"' in x and not (x[0] == '"' and re.search("[,;]", x)) for x in row.cells)
    if joined:
        raise DataError(
            f"{table.path}, line {joined.line}: this is either a row or part of a quoted cell that opens "
            "above it; save the table as CSV"
        )
    return not needless
