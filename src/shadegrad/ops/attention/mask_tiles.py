"""Classifies a mask's tiles on the device, once for all the calls that share the mask."""

from collections.abc import Iterator

from shadegrad.core.dtypes import I32
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, update
from shadegrad.core.planner import Planner
from shadegrad.core.view import View

MASK_TILE = 32
_TEAM = MASK_TILE // 4
_WORKGROUP = 128


def _stretches(length: int) -> Iterator[tuple[slice, slice, int]]:
    """The whole tiles of an axis and then its ragged end: as elements, as tiles, and the size of one."""
    whole, rest = divmod(length, MASK_TILE)
    if whole:
        yield slice(0, whole * MASK_TILE), slice(0, whole), MASK_TILE
    if rest:
        yield slice(whole * MASK_TILE, length), slice(whole, whole + 1), rest


def classify(planner: Planner, mask: View) -> View:
    """For a mask [b, h, q, k], an i32 per tile: 1 if clear, 2 if hidden, 3 if mixed."""
    shape = (*mask.shape[:2], *(ceil_div(length, MASK_TILE) for length in mask.shape[2:]))
    kinds = planner.derived(mask, "mask tiles", shape, I32)
    tiling = Tiling(
        _WORKGROUP, {"kind_rows": 1, "kind_cols": _WORKGROUP // _TEAM}, {"exchange": ("u32", _WORKGROUP)}
    )
    for rows, kind_rows, height in _stretches(mask.shape[2]):
        for cols, kind_cols, width in _stretches(mask.shape[3]):
            part = kinds.index((..., kind_rows, kind_cols))
            tiles = (
                mask.index((..., rows, cols))
                .unflatten(3, part.shape[3], width)
                .unflatten(2, part.shape[2], height)
            )
            operands = {
                "mask": read(tiles, "... kind_rows rows kind_cols cols"),
                "kinds": update(part, "... kind_rows kind_cols"),
            }
            reduction = Reduction("rows", lambda n: n + 8)
            planner.add(Kernel("attention/mask_tiles.wgsl.j2", tiling, operands, reduction, {"TEAM": _TEAM}))
    return kinds
