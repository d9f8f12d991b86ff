"""The ways to tile a product, each a template in product/, and which of them suits a call."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shadegrad.core.dtypes import F16, F32, DType
from shadegrad.core.integers import ceil_pow2, floor_pow2
from shadegrad.core.kernel import Constant, Tiling
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Planner
from shadegrad.core.view import View

_BUSY_LANES = 1 << 16
"""What a large GPU needs in flight to reach its memory's speed."""
_WORTH_PACKING = 1 << 23
"""With fewer weights, one row gains less from integer dot products than the dispatch that packs it costs."""


class Schedule(NamedTuple):
    template: str
    tiling: Tiling
    constants: Mapping[str, Constant]
    depth: int
    """How far one turn of the main loop goes along the inner axis."""
    loops: int = 1
    """Loop iterations in each turn."""
    closing: int = 0
    """Loop iterations besides."""
    terms: int = 1
    """Products that are summed before they join a lane's running sum."""
    subgroups: bool = False
    runs: bool = False
    """It decodes the right operand a run at a time."""
    packs: bool = False
    """It takes the left operand rounded to 8 bits."""

    @property
    def name(self) -> str:
        tile = self.tiling.tile
        words = (self.template, "packed" * self.packs, "subgroup" * self.subgroups)
        return "-".join([*filter(None, words), f"{tile['rows']}x{tile['cols']}x{self.tiling.workgroup}"])


def full_tile_rows(limits: Limits) -> int:
    """The height from which the tiled schedules run at their full speed."""
    return 32 if limits.software else 64


def storage_kind(dtype: DType) -> str:
    """The few classes of weights that a tuning key tells apart."""
    return "blocks" if dtype.quantized else "f32" if dtype == F32 else "halves"


def choose(planner: Planner, left: View, right: View, inner_last: bool) -> Schedule:
    """For left [..., rows, inner] and right [..., cols, inner], which lies along inner if `inner_last`."""
    limits, rows, cols = planner.limits, left.shape[-2], right.shape[-2]
    along = right if inner_last else right.transpose(-2, -1)
    run = right.dtype.run if right.dtype.quantized and along.aligned(right.dtype.run) else 0
    few = inner_last and rows <= (4 if limits.software else 8)
    fast = planner.precision == "fast"

    # Wide subgroups come with fast shared memory, and then a broadcast per four multiply-adds is the slower.
    plain = ["subgroup", "portable"] if few or limits.subgroup_size <= 16 else ["portable", "subgroup"]
    special = ["matrix"] * (not few and (fast or left.dtype == right.dtype == F16))
    special += ["packed"] * bool(fast and run and inner_last)
    # A CPU only emulates those units.
    slower = limits.software or (rows == 1 and cols * left.shape[-1] < _WORTH_PACKING)
    options: list[Schedule] = []
    for name in planner.schedules(*(plain + special if slower else special + plain)):
        if few:
            subgroups = name == "subgroup" or (name == "packed" and planner.use_subgroups())
            options += _streams(limits, rows, left.shape[-1], cols, run, subgroups, packs=name == "packed")
        elif name == "matrix":
            options += _matrices(limits, rows, cols, left.dtype != F16 or right.dtype != F16, bool(run))
        elif name == "packed":
            options.append(_packed_tiles(run))
        else:
            options += _broadcasts(limits, rows) if name == "subgroup" else _tiles(limits, rows, cols)
    kind = storage_kind(right.dtype)
    # The default follows from the sizes, and so stands for their class.
    key = f"product {kind} {'linear' if inner_last else 'outer'} {planner.precision} {options[0].name}"
    return planner.choose(key, {option.name: option for option in options})


def _streams(
    limits: Limits, rows: int, inner: int, cols: int, run: int, subgroups: bool, packs: bool
) -> Iterator[Schedule]:
    """For a few rows, whose cost is that of reading the right operand."""
    step = run or 4
    best = 128 if inner // step >= 128 and cols * 8 < _BUSY_LANES else 32 if inner // step >= 32 else 8
    # With a lane to each column, all lanes load the same element of left, which a CPU does once.
    sizes = [(8, 1), (32, 1)] if limits.software else [(128, team) for team in (best, 8, 32, 128)]
    for workgroup, team in sizes:
        shuffled = min(team, limits.subgroup_size, 32) if subgroups else 1
        shared = {"exchange": ("vec4<f32>", workgroup // shuffled)} if team > shuffled else {}
        yield Schedule(
            "stream",
            Tiling(workgroup, {"rows": ceil_pow2(rows), "cols": 4 * workgroup // team}, shared),
            {"TEAM": team, "RUN": step, "shuffled": shuffled},
            team * step,
            closing=8 * ceil_pow2(rows),
            terms=team * step // 4,
            subgroups=shuffled > 1,
            runs=bool(run),
            packs=packs,
        )


def _squares(limits: Limits, rows: int, cols: int) -> list[int]:
    """Sides of square tiles, with the large first if there are enough of them to occupy the device."""
    if limits.invocations < 256 or limits.shared_bytes < 32768 or min(rows, cols) < 128:
        return [64]
    return [128, 64] if rows * cols >= 128 * 128 * limits.busy_groups and not limits.software else [64, 128]


def _tiles(limits: Limits, rows: int, cols: int) -> Iterator[Schedule]:
    """The operands pass through shared memory. A lane keeps up to 8 x 8 sums: 16 multiply-adds a load."""
    depth = 16
    if rows <= 32:
        shapes = [(16, 64, 4, 1) if rows <= 16 else (32, 64, 8, 1)]
    else:
        shapes = [(side, side, 8, 2) for side in _squares(limits, rows, cols)]
        shapes.append((64, 64, 8, 1))
    for height, width, lane_rows, vectors in shapes:
        # Two vectors of padding put the lines that one wave stores on different banks.
        pitches = {"LEFT_PITCH": height // 4 + 2, "RIGHT_PITCH": width // 4 + 2}
        shared = {
            "left_tile": ("vec4<f32>", depth * pitches["LEFT_PITCH"]),
            "right_tile": ("vec4<f32>", depth * pitches["RIGHT_PITCH"]),
        }
        tiling = Tiling(height // lane_rows * width // (4 * vectors), {"rows": height, "cols": width}, shared)
        yield Schedule("tiles", tiling, {"ROWS": lane_rows, "VECTORS": vectors, **pitches}, depth, depth + 6)


def _broadcasts(limits: Limits, rows: int) -> Iterator[Schedule]:
    """No shared memory and no barriers. A CPU spills to its cache cheaply, so it keeps more rows."""
    heights = [8] if rows <= 8 else [32, 16] if limits.software else [16, 8]
    workgroup = max(limits.subgroup_size, 16 if limits.software else 64)
    for height in heights:
        tiling = Tiling(workgroup, {"rows": min(4 * limits.subgroup_size, height), "cols": 4 * workgroup})
        yield Schedule("broadcast", tiling, {}, 4, subgroups=True)


def _packed_tiles(run: int) -> Schedule:
    shared = {"codes": ("vec4<u32>", 128 * run // 16), "factors": ("vec2<f32>", 128)}
    tiling = Tiling(128, {"rows": 64, "cols": 64}, shared)
    return Schedule("packed_tiles", tiling, {"ROWS": 8}, run, terms=run // 4, runs=True, packs=True)


def _matrices(limits: Limits, rows: int, cols: int, scaled: bool, runs: bool) -> Iterator[Schedule]:
    assert limits.matrix_unit
    depth, lanes = 32, limits.matrix_unit.lanes
    sides = _squares(limits, rows, cols)
    for height, width in [(max(16, ceil_pow2(rows)), 64)] if rows <= 32 else [(side, side) for side in sides]:
        # Lines are padded by eight values, and either way round an operand fits in this much.
        shared = {
            "left_tile": ("vec2<u32>", max(height * (depth + 8), depth * (height + 8)) // 4),
            "right_tile": ("vec2<u32>", max(width * (depth + 8), depth * (width + 8)) // 4),
        }
        room = (limits.shared_bytes - Tiling(0, {}, shared).shared_bytes) // (1024 + 8)
        down, across = height // 16, width // 16
        subgroups = min(down * across, floor_pow2(min(2 * width // lanes, room)))
        while down * across * subgroups > height * width // 256:
            down, across = (down, across // 2) if across >= down else (down // 2, across)
        shared["finished"] = ("vec4<f32>", 64 * subgroups)
        if scaled:
            shared["exchange"] = ("vec2<f32>", subgroups)
        yield Schedule(
            "matrix",
            Tiling(subgroups * lanes, {"rows": height, "cols": width}, shared),
            {"DOWN": down, "ACROSS": across},
            depth,
            loops=2,
            closing=32 + down * across * (64 // lanes + 1),
            terms=4,
            runs=runs,
        )
