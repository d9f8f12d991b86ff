"""The speed-ups as a bar chart. The only module that needs matplotlib."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from .results import BACKENDS, Results

COLOURS = dict(zip(BACKENDS, ("#c44e38", "#2f6fb2"), strict=True))
BAR = 0.4


def draw(results: Results, path: Path) -> bool:
    """False if no case has a speed-up to draw."""
    rows = [row for table in results.tables if table.charted for row in table.rows]
    rows = [row for row in rows if any(isinstance(value, float) for value in row.values.values())]
    if not rows:
        return False
    figure = Figure(figsize=(9, 1.6 + 0.36 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log")
    for backend, offset in zip(BACKENDS, (-BAR / 2, BAR / 2), strict=True):
        values = {
            place + offset: row.values[backend] for place, row in enumerate(rows) if backend in row.values
        }
        if values:
            # Bars start at 1, so a case that we lose points left.
            widths = [0 if isinstance(value, str) else value - 1 for value in values.values()]
            bars = axes.barh(list(values), widths, BAR, left=1, color=COLOURS[backend], label=backend)
            labels = [value if isinstance(value, str) else f"{value:.2f}x" for value in values.values()]
            axes.bar_label(bars, labels, padding=3, fontsize=8)
    numbers = [1, *(value for row in rows for value in row.values.values() if isinstance(value, float))]
    ticks = [2.0**power for power in range(-10, 11)]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(rows)), [row.name for row in rows], fontsize=9)
    axes.set(xlim=(min(numbers) / 1.6, max(numbers) * 1.6), ylim=(len(rows) - 0.4, -0.6), axisbelow=True)
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(axis="x", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    reduced = f", sizes reduced {results.scale} times" * (results.scale > 1)
    figure.suptitle(f"Speed-up of shadegrad over the fastest correct peer\n{results.device}{reduced}")
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shadegrad"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
    return True
