"""Results as text or JSON. Plain formatting, as a GPU host may have little more than NumPy."""

import dataclasses
import itertools
import json
from collections.abc import Iterator

from .measure import Measurement
from .results import Comparison, Figure, Results
from .worker import BACKENDS


def as_json(results: Results) -> str:
    return json.dumps(dataclasses.asdict(results), indent=2)


def as_text(results: Results) -> str:
    blocks = ["\n".join(f"{name:12} {value}" for name, value in results.setting.items())]
    if results.comparisons:
        blocks += _comparisons(results.comparisons)
    for section, figures in itertools.groupby(results.figures, lambda figure: figure.section):
        blocks.append(f"{section}\n{_figures(list(figures))}")
    if results.failures:
        blocks.append("\n  ".join(["FAILED", *results.failures]))
    return "\n\n".join(blocks)


def _comparisons(comparisons: list[Comparison]) -> Iterator[str]:
    names = list(comparisons[0].measurements)
    backends = [name for name in names if name in BACKENDS]
    rows = [["", *names, *(f"{name}/peer" for name in backends), "target"]]
    notes = []
    for comparison in comparisons:
        ratios = [comparison.ratios.get(name) for name in backends]
        times = map(_milliseconds, comparison.measurements.values())
        rows.append([comparison.name, *times, *_against(comparison.target, ratios, "x")])
        notes += [
            f"{name}, {comparison.name}: {found.note}"
            for name, found in comparison.measurements.items()
            if found.note and found.status != "missing" and name not in BACKENDS
        ]
    yield (
        "Median milliseconds, and our time over the fastest correct peer's (targets are for lavapipe 26.2)\n"
        + _table(rows)
    )
    if notes:
        yield "\n  ".join(["Notes", *sorted(notes)])


def _figures(figures: list[Figure]) -> str:
    rows = [[row.name, *_against(row.target, list(row.values.values()), row.unit)] for row in figures]
    return _table([["", *figures[0].values, "target"], *rows])


def _milliseconds(found: Measurement) -> str:
    return found.status if found.seconds is None else _number(found.seconds * 1e3)


def _against(target: float | None, values: list[float | None], unit: str) -> list[str]:
    """A cell for each value, marked if it misses the target, and one for the target."""
    cells = [
        "-" if value is None else f"{'missed: ' if target and value > target else ''}{_number(value)} {unit}"
        for value in values
    ]
    return [*cells, f"<= {target:g} {unit}" if target else ""]


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows
    )
