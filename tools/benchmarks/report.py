"""Results as text or Markdown. Plain formatting, as a GPU host may have little more than NumPy."""

from collections.abc import Iterator

from .results import BACKENDS, Results, Row, Table, Value

Cells = list[list[str]]


def as_text(results: Results) -> str:
    blocks = ["\n".join(f"{name:12} {value}" for name, value in _setting(results))]
    for title, cells, notes in _blocks(results):
        lines = _aligned(cells) if cells else []
        blocks.append("\n  ".join([title, *lines, *(f"- {note}" for note in notes)]))
    return "\n\n".join(blocks)


def as_markdown(results: Results) -> str:
    blocks = ["\n".join(f"- {name}: {value}" for name, value in _setting(results))]
    for title, cells, notes in _blocks(results):
        lines = [*cells[:1], *[["---"] * len(header) for header in cells[:1]], *cells[1:]]
        table = "\n".join(f"| {' | '.join(map(_bold_if_missed, line))} |" for line in lines)
        blocks += [f"### {title}", table, "\n".join(f"- {note}" for note in notes)]
    return "\n\n".join(filter(None, blocks))


def as_line(row: Row) -> str:
    values = ", ".join(f"{backend} {_cell(row, backend)}" for backend in row.values)
    times = ", ".join(f"{name} {_number(value)}" for name, value in row.milliseconds.items())
    return f"{row.name}: {values}" + f" (ms: {times})" * bool(times)


def _setting(results: Results) -> list[tuple[str, str]]:
    return [("device", results.device), *results.setting.items()]


def _blocks(results: Results) -> Iterator[tuple[str, Cells, list[str]]]:
    """The verdicts come last, where the tail of a log shows them."""
    for table in results.tables:
        if table.rows:
            yield (
                table.title,
                _cells(table),
                list(dict.fromkeys(note for row in table.rows for note in row.notes)),
            )
    if not_run := [f"{each.key}: {'; '.join(each.not_run)}" for each in results.tables if each.not_run]:
        yield "Not run", [], not_run
    if results.failures:
        yield "FAILED", [], results.failures
    verdicts, misses = [], []
    for table in results.tables:
        if table.least_mean:
            goal = f"Geometric mean of the speed-ups at least {table.least_mean:g}x"
            verdicts.append([f"{table.key}: {goal}", *map(table.mean_verdict, BACKENDS)])
        if table.goal:
            verdicts.append([f"{table.key}: {table.goal}", *(_outcome(table, name) for name in BACKENDS)])
        for backend in BACKENDS:
            if names := [row.name for row in table.rows if row.verdict(backend) == "missed"]:
                misses.append(f"{table.key} on {backend}: {'; '.join(names)}")
    if misses:
        yield "Missed", [], misses
    if verdicts:
        reduced = f", at sizes reduced {results.scale} times, which says nothing of the real ones"
        yield "Targets" + reduced * (results.scale > 1), [["Target", *BACKENDS], *verdicts], []


def _outcome(table: Table, backend: str) -> str:
    """The verdict, and the range of the figures behind it where they have one target."""
    rows = [row for row in table.rows if backend in row.least | row.most]
    figures = [row.values[backend] for row in rows if isinstance(row.values.get(backend), float)]
    if not figures or len({_target(row) for row in rows}) > 1:
        return table.verdict(backend)
    ends = dict.fromkeys(map(_number, (min(figures), max(figures))))
    return f"{table.verdict(backend)} ({' to '.join(ends)} {rows[0].unit})"


def _cells(table: Table) -> Cells:
    contenders = dict.fromkeys(name for row in table.rows for name in row.milliseconds)
    backends = dict.fromkeys(name for row in table.rows for name in row.values)
    cells = [["Case", *(f"{name} ms" for name in contenders), *backends, "Target"]]
    for row in table.rows:
        times = [_number(row.milliseconds.get(name, "")) for name in contenders]
        cells.append([row.name, *times, *(_cell(row, name) for name in backends), _target(row)])
    return cells if any(line[-1] for line in cells[1:]) else [line[:-1] for line in cells]


def _cell(row: Row, backend: str) -> str:
    value = row.values.get(backend, "")
    if isinstance(value, str):
        return value
    return f"{'missed: ' * (row.verdict(backend) == 'missed')}{_number(value)} {row.unit}"


def _target(row: Row) -> str:
    sign, bounds = (">=", row.least) if row.least else ("<=", row.most)
    numbers = ", ".join(dict.fromkeys(f"{bound:g}" for bound in bounds.values()))
    return numbers and f"{sign} {numbers} {row.unit}"


def _number(value: Value) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.0f}" if value >= 99.95 or isinstance(value, int) else f"{value:#.3g}"


def _bold_if_missed(cell: str) -> str:
    return f"**{cell}**" if cell.startswith("missed") else cell


def _aligned(cells: Cells) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in cells]
