"""The ways to tile a product. Each is a template in product/."""

from collections.abc import Mapping
from typing import NamedTuple

from shadegrad.core.kernel import Constant, Tiling, ceil_pow2
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Planner

_BUSY_LANES = 1 << 16
"""What a large GPU needs in flight to reach its memory's speed."""


class Schedule(NamedTuple):
    name: str
    tiling: Tiling
    constants: Mapping[str, Constant]
    depth: int
    """How far one turn of the main loop goes along the inner axis."""
    loops: int = 1
    """Loop iterations in each turn."""
    subgroups: bool = False
    closing: int = 0
    """Loop iterations after the last turn."""
    terms: int = 1
    """Products that are summed before they join a lane's running sum."""


def streamed_rows(limits: Limits) -> int:
    """Up to how many rows `stream` is the faster."""
    return 4 if limits.software else 8


def full_tile_rows(limits: Limits) -> int:
    """The height from which `tiled` runs at its full speed."""
    return 32 if limits.software else 64


def stream(planner: Planner, rows: int, inner: int, cols: int, run: int) -> Schedule:
    """For a few rows. `run` is how many elements of the right operand a lane decodes at once."""
    limits, subgroups = planner.limits, planner.use_subgroups()
    if limits.software:
        # With a lane to each column, all lanes load the same element of left, which a CPU does once.
        workgroup, team = 8, 1
    else:
        workgroup, runs = 128, inner // run
        team = 128 if runs >= 128 and cols * 8 < _BUSY_LANES else 32 if runs >= 32 else 8
    shuffled = min(team, limits.subgroup_size, 32) if subgroups else 1
    shared = {"exchange": ("vec4<f32>", workgroup // shuffled)} if team > shuffled else {}
    tile = {"rows": ceil_pow2(rows), "cols": 4 * workgroup // team}
    return Schedule(
        "stream",
        Tiling(workgroup, tile, shared),
        {"TEAM": team, "RUN": run, "shuffled": shuffled},
        team * run,
        subgroups=shuffled > 1,
        closing=8 * tile["rows"],
        terms=team * run // 4,
    )


def tiled(planner: Planner, rows: int, cols: int) -> Schedule:
    # Wide subgroups come with fast shared memory, and then a broadcast per four multiply-adds is the slower.
    if planner.use_subgroups(preferred=planner.limits.subgroup_size <= 16):
        return _broadcast(planner.limits, rows)
    return _tiles(planner.limits, rows, cols)


def _tiles(limits: Limits, rows: int, cols: int) -> Schedule:
    """Both operands pass through shared memory, and a lane keeps 8 x 8 sums: 16 multiply-adds a load."""
    depth, lane_rows, vectors = 16, 8, 2
    tile_rows = tile_cols = 64
    roomy = limits.invocations >= 256 and limits.shared_bytes >= 32768 and not limits.software
    if rows <= 16:
        tile_rows, lane_rows, vectors = 16, 4, 1
    elif rows <= 32:
        tile_rows, vectors = 32, 1
    elif roomy and min(rows, cols) >= 128 and rows * cols >= 128 * 128 * limits.busy_groups:
        tile_rows = tile_cols = 128
    # Two vectors of padding put the lines that one wave stores on different banks.
    left_pitch, right_pitch = tile_rows // 4 + 2, tile_cols // 4 + 2
    shared = {
        "left_tile": ("vec4<f32>", depth * left_pitch),
        "right_tile": ("vec4<f32>", depth * right_pitch),
    }
    workgroup = tile_rows // lane_rows * tile_cols // (4 * vectors)
    constants = {"ROWS": lane_rows, "VECTORS": vectors, "LEFT_PITCH": left_pitch, "RIGHT_PITCH": right_pitch}
    tiling = Tiling(workgroup, {"rows": tile_rows, "cols": tile_cols}, shared)
    return Schedule("tiles", tiling, constants, depth, depth + 6)


def _broadcast(limits: Limits, rows: int) -> Schedule:
    """No shared memory and no barriers. A CPU spills to its cache cheaply, so it keeps more rows."""
    tile_rows = 8 if rows <= 8 else min(4 * limits.subgroup_size, 32 if limits.software else 16)
    workgroup = max(limits.subgroup_size, 16 if limits.software else 64)
    tiling = Tiling(workgroup, {"rows": tile_rows, "cols": 4 * workgroup})
    return Schedule("broadcast", tiling, {}, 4, subgroups=True)
