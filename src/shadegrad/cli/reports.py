"""Prints the runner's results for people, or as JSON or CSV."""

import csv
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shadegrad.testing.runner import Result

_MARKS = {"ok": ("OK", "green"), "fail": ("FAIL", "bold red"), "unsupported": ("not supported", "yellow")}


@dataclass(frozen=True)
class KernelFigures:
    """What the driver's compiler made of one kernel; None where it does not say."""

    kernel: str
    registers: int | None
    spills: int | None
    occupancy: int | None

    def __str__(self) -> str:
        figures = [f"{name} {value}" for name, value in asdict(self).items() if isinstance(value, int)]
        return f"{self.kernel}: {', '.join(figures)}"


@dataclass(frozen=True)
class PerfResult(Result):
    kernels: tuple[KernelFigures, ...] = ()


class Report:
    """Keeps the results for `finish`; progress goes to standard error."""

    def __init__(self) -> None:
        self.results: list[Result] = []
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def start(self, heading: str) -> None:
        self.console.print(heading)

    def add(self, result: Result) -> None:
        self.results.append(result)

    def conclude(self, backend: str, results: Sequence[Result], good: bool) -> None:
        counts = Counter(result.status for result in results)
        self.console.print(
            f"  {counts['ok']}/{len(results)} tests passed, {counts['fail']} failed, "
            f"{counts['unsupported']} not supported"
        )
        self.console.print(Text.assemble(f"  Backend {backend}: ", _MARKS["ok" if good else "fail"]))

    def finish(self) -> None:
        """Prints what had to wait for every result."""


class Lines(Report):
    def __init__(self) -> None:
        super().__init__()
        self.console.stderr = False

    def add(self, result: Result) -> None:
        line = Text(f"  {result.op.upper()}({result.params}): ")
        if result.nmse is not None:
            line.append(f"NMSE {result.nmse:.1e} ")
        line.append(*_MARKS[result.status])
        self.console.print(line.append(f" [{result.reason}]" if result.reason else ""))


class PerfTable(Lines):
    """Its columns have fixed widths, so that each row can appear as soon as it is measured."""

    _ROW = "  {:<24} {:>11} {:>9} {:>8} {:>7} {:<6}  {}"

    def start(self, heading: str) -> None:
        super().start(heading)
        titles = self._ROW.format("op", "time (us)", "GFLOP/s", "GB/s", "NMSE", "clock", "case")
        self.console.print(titles, style="bold")

    def add(self, result: Result) -> None:
        if result.status != "ok":
            super().add(result)
            return
        figures = zip(
            (result.microseconds, result.gflops, result.gbps, result.nmse),
            (".1f", ".2f", ".2f", ".1e"),
            strict=True,
        )
        cells = ["-" if value is None else format(value, spec) for value, spec in figures]
        self.console.print(self._ROW.format(result.op.upper(), *cells, result.clock or "-", result.params))
        for kernel in result.kernels if isinstance(result, PerfResult) else ():
            self.console.print(f"    {kernel}")


class SupportTable(Lines):
    def add(self, result: Result) -> None:
        self.results.append(result)
        if result.status != "ok":
            super().add(result)

    def conclude(self, backend: str, results: Sequence[Result], good: bool) -> None:
        """Prints nothing, since the table is the whole result."""

    def finish(self) -> None:
        total = Counter((each.op, each.schedule, each.backend) for each in self.results)
        supported = Counter(
            (each.op, each.schedule, each.backend) for each in self.results if each.status == "ok"
        )
        backends = list(dict.fromkeys(backend for _, _, backend in total))
        table = Table("op", "schedule", *backends, title="Cases supported")
        for row in dict.fromkeys(key[:2] for key in total):
            table.add_row(*row, *(f"{supported[(*row, each)]}/{total[(*row, each)]}" for each in backends))
        self.console.print(table)


class Json(Report):
    def finish(self) -> None:
        # JSON has no infinity; the status and the reason still show the failure.
        rows = [
            {k: None if v == math.inf else v for k, v in asdict(result).items()} for result in self.results
        ]
        print(json.dumps(rows, indent=1))


class Csv(Report):
    def finish(self) -> None:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(field.name for field in fields(self.results[0] if self.results else Result))
        for result in self.results:
            # A spreadsheet would run text that starts like a formula.
            cells = ["; ".join(map(str, c)) if isinstance(c, tuple) else c for c in vars(result).values()]
            writer.writerow(
                f"'{c}" if isinstance(c, str) and c.startswith(tuple("=+-@\t\r")) else c for c in cells
            )


FORMATS: dict[str, Callable[[str], Report]] = {
    "console": lambda mode: {"support": SupportTable, "perf": PerfTable}.get(mode, Lines)(),
    "json": lambda mode: Json(),
    "csv": lambda mode: Csv(),
}
