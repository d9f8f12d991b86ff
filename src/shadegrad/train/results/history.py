"""What each step of a run gave, as a CSV log and as a plot."""

import csv
import io
import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from shadegrad.core.dtypes import Array
from shadegrad.core.files import replacing

COLUMNS = ("step", "epoch", "loss", "held_out_loss", "learning_rate", "grad_norm", "tokens", "seconds")
_SOFTWARE = "shadegrad"


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def is_log(path: Path) -> bool:
    """Whether the file starts with the log's header, even as a spreadsheet has saved it again."""
    names = re.findall(rb"\w+", _start(path))
    return names[: len(COLUMNS)] == [name.encode() for name in COLUMNS]


def is_png(path: Path) -> bool:
    return _start(path).startswith(b"\x89PNG")


def is_plot(path: Path) -> bool:
    """Whether the file is marked as `write_plot` marks its own."""
    return is_png(path) and f"Software\0{_SOFTWARE}".encode() in _start(path)


class History:
    """A row for each step, and one for step 0 if there is held-out data. NaN marks what a row lacks.

    A loss's own figures follow the usual columns, in the order of their names.
    """

    def __init__(self, columns: Mapping[str, Array] | None = None) -> None:
        self._columns: dict[str, list[float]] = {name: [] for name in COLUMNS}
        self._columns |= {name: column.tolist() for name, column in (columns or {}).items()}

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """To a new row, or to the last if that is the step's."""
        steps = self._columns["step"]
        if steps[-1:] != [step]:
            for column in self._columns.values():
                column.append(math.nan)
        for name, value in {**values, "step": step}.items():
            if name not in self._columns:
                self._columns[name] = [math.nan] * len(steps)
            self._columns[name][-1] = value

    def columns(self) -> dict[str, Array]:
        names = [*COLUMNS, *sorted(self._columns.keys() - COLUMNS)]
        return {name: np.array(self._columns[name], np.float64) for name in names}

    def series(self, name: str) -> dict[int, float]:
        """The values that a column has, by step."""
        pairs = zip(self._columns["step"], self._columns[name], strict=True)
        return {int(step): value for step, value in pairs if not math.isnan(value)}

    def write_csv(self, path: Path) -> None:
        text, columns = io.StringIO(), self.columns()
        rows = zip(*columns.values(), strict=True)
        csv.writer(text).writerows(
            [list(columns), *(["" if math.isnan(x) else f"{x:.9g}" for x in row] for row in rows)]
        )
        with replacing(path) as file:
            file.write(text.getvalue().encode())

    def write_plot(self, path: Path, label: str) -> None:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for name, legend, marker in (("loss", "training", "."), ("held_out_loss", "held out", "o")):
            if values := self.series(name):
                axes.plot(
                    list(values), list(values.values()), label=legend, marker=marker * (len(values) < 100)
                )
        axes.set(xlabel="step", ylabel=label)
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
        axes.legend()
        with replacing(path) as file:
            figure.savefig(file, format="png", dpi=120, metadata={"Software": _SOFTWARE})
