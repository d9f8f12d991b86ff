"""The figures as text or Markdown. A cell is shadegrad's, then ggml's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from .children import Json, Outcome

Sides = Mapping[str, Outcome]
"""A target's outcomes: shadegrad's, then ggml's if it was asked for."""


def _figure(name: str, result: Json) -> str:
    return "-" if result[name] is None else str(result[name])


def _ratio(name: str, result: Json) -> str:
    loop = result["loop"]
    return f"{loop[name]:.1f}{'?' * bool(loop['inner_loops'])}" if loop and loop["matrix"] else "-"


def _length(result: Json) -> str:
    if not (loop := result["loop"]):
        return "-"
    return f"{loop['instructions']}{'w' * loop['whole_kernel']}{'?' * bool(loop['inner_loops'])}"


def _barriers(result: Json) -> str:
    return str(result["loop"]["barriers"]) if result["loop"] else "-"


def _loads(result: Json) -> str:
    loads = result["loop"]["loads"] if result["loop"] else {}
    return "+".join(f"{count}x{nbytes}" for nbytes, count in loads.items()) or "-"


COLUMNS: dict[str, Callable[[Json], str]] = {
    **{
        name: partial(_figure, name)
        for name in ("registers", "spills", "scratch", "occupancy", "lanes", "workgroups")
    },
    "other/mat": partial(_ratio, "other_per_matrix"),
    "alu/mat": partial(_ratio, "alu_per_matrix"),
    "loop": _length,
    "barriers": _barriers,
    "loads": _loads,
}


def _cell(sides: Sides, case: str, column: str) -> str:
    results = [outcome.results.get(case, {}) for outcome in sides.values()]
    texts = ["failed" if "failure" in each else COLUMNS[column](each) if each else "-" for each in results]
    return "-" if set(texts) == {"-"} else " / ".join(texts)


def _grid(title: str, cases: Sequence[str], columns: Mapping[str, list[str]], markdown: bool) -> str:
    """Rows and columns with nothing in them are left out."""
    columns = {name: cells for name, cells in columns.items() if set(cells) - {"-"}}
    names = [f"`{case}`" if markdown else case for case in cases]
    rows = [row for row in zip(names, *columns.values(), strict=True) if set(row[1:]) - {"-"}]
    head = ("case", *columns)
    if markdown:
        lines = [" | ".join(c.replace("|", r"\|") for c in row) for row in (head, ["---"] * len(head), *rows)]
        return "\n".join([f"{title}\n", *(f"| {line} |" for line in lines)])
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    return "\n".join([title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows))])


def tables(reports: Mapping[str, Sides], columns: Sequence[str], by: str, markdown: bool) -> Iterator[str]:
    """One for each target, or one for each column with the targets side by side."""
    reports = {target: sides for target, sides in reports.items() if sides["shadegrad"].opening}
    if not reports:
        return
    cases = list(dict.fromkeys(case for sides in reports.values() for case in sides["shadegrad"].results))
    legend = f"({' / '.join(next(iter(reports.values())))}; counts, not speeds)"
    if by == "target":
        for target, sides in reports.items():
            opening = sides["shadegrad"].opening
            cells = {column: [_cell(sides, case, column) for case in cases] for column in columns}
            yield _grid(
                f"{target}: {opening['device']}, {opening['driver']} {legend}", cases, cells, markdown
            )
        return
    driver = next(iter(reports.values()))["shadegrad"].opening["driver"]
    for column in columns:
        cells = {target: [_cell(sides, case, column) for case in cases] for target, sides in reports.items()}
        yield _grid(f"{column}, {driver} {legend}", cases, cells, markdown)


def failures(target: str, side: str, outcome: Outcome) -> list[str]:
    found = {case: result["failure"] for case, result in outcome.results.items() if "failure" in result}
    if outcome.failure:
        found["outside any case"] = outcome.failure
    return [f"{target}, {side}, {case}: {why}" for case, why in found.items()]
