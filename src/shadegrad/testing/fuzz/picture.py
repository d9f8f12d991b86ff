"""Draws which tiles of an output were missed or stored twice."""

from collections.abc import Sequence

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.integers import ceil_div

_MOST_ROWS, _MOST_COLS = 12, 48


def coverage(counts: Array, axes: Sequence[str], tile: Sequence[int], surplus: int = 0) -> str:
    """`counts` says how often each element was stored. The two longest axes are drawn."""
    counts = counts.reshape(counts.shape or (1,))[None]
    axes, tile = ["", *(axes or [""])], [1, *(tile or [1])]
    shown = sorted(sorted(range(counts.ndim), key=lambda axis: (counts.shape[axis], axis))[-2:])
    others = tuple(axis for axis in range(counts.ndim) if axis not in shown)
    low, high = counts.min(others), counts.max(others)
    steps = []
    for position, (axis, most) in enumerate(zip(shown, (_MOST_ROWS, _MOST_COLS), strict=True)):
        steps.append(tile[axis] * ceil_div(counts.shape[axis], tile[axis] * most))
        edges = np.arange(0, counts.shape[axis], steps[-1])
        low, high = np.minimum.reduceat(low, edges, position), np.maximum.reduceat(high, edges, position)
    marks = np.select([high > 1, high == 0, low == 0], ["2", "_", "/"], "#")
    rows = [" ".join(row) for row in marks]
    if surplus:
        rows.append(" ".join("+" * min(surplus, _MOST_COLS)) + f"  ({surplus} surplus)")
    directions = zip(("down", "across"), shown, steps, strict=True)
    scale = ", ".join(
        f"{way}: {axes[axis]} by {step}" for way, axis, step in directions if counts.shape[axis] > 1
    )
    return "\n".join(
        [*rows, f"{scale or 'one element'}   # once   _ missed   / partly missed   2 doubled   + surplus"]
    )


def workgroups(launched: Sequence[int], needed: Sequence[int]) -> str:
    """Two grids over each other: X across, and down the other axis on which they differ."""
    down = 2 if launched[2] != needed[2] else 1
    steps, lines = [], []
    for axis, most in ((down, _MOST_ROWS), (0, _MOST_COLS)):
        longest = max(launched[axis], needed[axis])
        steps.append(ceil_div(longest, most))
        lines.append([min(start + steps[-1], longest) for start in range(0, longest, steps[-1])])

    def mark(row: int, col: int) -> str:
        runs, wanted = (row <= grid[down] and col <= grid[0] for grid in (launched, needed))
        return "#" if runs and wanted else "+" if runs else "_"

    scale = f"down: {'XYZ'[down]} by {steps[0]}, " * (len(lines[0]) > 1) + f"across: X by {steps[1]}"
    rows = [" ".join(mark(row, col) for col in lines[1]) for row in lines[0]]
    return "\n".join([*rows, f"workgroups, {scale}   # needed   _ missed   + surplus"])
