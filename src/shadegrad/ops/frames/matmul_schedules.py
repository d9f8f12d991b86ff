"""The ways to tile a matmul, each a template in matmul/, and which of them suits a call."""

import math
from collections.abc import Iterator

from shadegrad.core.dtypes import BF16, F16, F32, DType
from shadegrad.core.integers import ceil_div, ceil_pow2, floor_pow2
from shadegrad.core.kernel import Tiling
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops.frames.matmul_streams import streams
from shadegrad.ops.frames.matmul_tiling import Schedule, Sizes

MOST_THIN_ROWS = 32
"""The ranks of adapters, which get matmuls of their own."""
_SHORTEST_SPLIT = 1024
"""The share of inner for which split-K on a large tile beats a smaller tile."""
_WORTH_PACKING = 1 << 23
"""With fewer weights, one row gains less from integer dot products than packing it costs."""


def full_tile_rows(limits: Limits) -> int:
    """The height from which the tiled schedules run at their full speed."""
    return 32 if limits.software else 128


def storage_kind(dtype: DType) -> str:
    """The few classes of weights that a tuning key tells apart."""
    return "blocks" if dtype.quantized else "f32" if dtype == F32 else "halves"


def loads_eight(limits: Limits, view: View) -> bool:
    """Whether the last axis can be loaded as words that hold eight 16-bit floats."""
    return view.dtype in (F16, BF16) and "vector_loads" in limits.features and view.aligned(8)


def _run(view: View) -> int:
    """The quantised elements along the last axis that can be decoded at once, or 0."""
    dtype = view.dtype
    whole = view.restride((*view.shape[:-1], dtype.block), view.strides)
    return dtype.run if dtype.quantized and view.aligned(dtype.run) and whole.aligned(dtype.block) else 0


def choose(planner: Planner, left: View, right: View, inner_last: bool) -> Schedule:
    """For left [..., rows, inner] and right [..., cols, inner], which lies along inner if `inner_last`."""
    limits = planner.limits
    sizes = Sizes(math.prod(left.shape[:-2]), left.shape[-2], right.shape[-2], left.shape[-1])
    along = right if inner_last else right.transpose(-2, -1)
    run, eight = _run(along), 8 * loads_eight(limits, along)
    few = inner_last and sizes.rows <= (4 if limits.software else 8)
    fast, one_token = planner.precision == "fast", sizes.batch * sizes.rows == 1

    # Wide subgroups come with fast shared memory, and then a broadcast per four multiply-adds is the slower.
    plain = ["subgroup", "portable"] if few or limits.subgroup_size <= 16 else ["portable", "subgroup"]
    special = ["matrix"] * (not few and (fast or left.dtype == right.dtype == F16))
    special += ["packed"] * bool(run and inner_last and (planner.may_round_to_bytes or (fast and one_token)))
    # An adapter's matmuls wait for memory, so tensor cores would gain them nothing.
    adapter = right.dtype == F32 and min(sizes.rows, sizes.inner) <= MOST_THIN_ROWS
    is_thin = adapter and not few and suits_thin(limits, sizes.rows, sizes.inner)
    if is_thin:
        plain = ["portable", "subgroup"]
    small = sizes.rows == 1 and sizes.cols * sizes.inner < _WORTH_PACKING
    options: list[Schedule] = []
    # A CPU only emulates the special units.
    for name in planner.schedules(
        *(plain + special if limits.software or adapter or small else special + plain)
    ):
        if few:
            subgroups = name == "subgroup" or (name == "packed" and planner.use_subgroups())
            runs = run or eight * (not limits.software)
            options += streams(limits, sizes, right.dtype, runs, subgroups, packs=name == "packed")
        elif name == "matrix" and sizes.inner:
            options += _matrices(limits, sizes, run, eight, inner_last)
        elif name == "packed":
            options.append(_packed_tiles(run))
        elif name == "subgroup":
            if inner_last and (run or right.dtype in (F16, BF16)):
                options += _broadcast_rows(limits, sizes.rows, run)
            options += _broadcasts(limits, sizes.rows)
        else:
            options += [thin(limits, sizes.rows, inner_last)] * is_thin + [*_tiles(limits, sizes)]
    kind = storage_kind(right.dtype)
    # The default follows from the sizes, and so stands for their class.
    key = f"matmul {kind} {'linear' if inner_last else 'outer'} {planner.precision} {options[0].name}"
    return planner.choose(key, {option.name: option for option in options})


def suits_thin(limits: Limits, rows: int, inner: int) -> bool:
    """A CPU is filled by a few tiles, and barriers are dear there."""
    return not limits.software and rows <= MOST_THIN_ROWS and inner >= 256


def thin(limits: Limits, rows: int, inner_last: bool) -> Schedule:
    """Narrow tiles, whose lanes divide inner among them. They read right in pieces of 32 bytes or more."""
    workgroup = 256 if limits.invocations >= 256 else 128
    height, width = min(max(8, ceil_pow2(rows)), MOST_THIN_ROWS), 16 if inner_last else 32
    blocks = height // 8 * width // 4
    team = workgroup // blocks
    tiling = Tiling(workgroup, {"rows": height, "cols": width}, {"exchange": ("vec4<f32>", 4 * workgroup)})
    return Schedule(
        "thin",
        tiling,
        {"BLOCKS": blocks, "TEAM": team},
        4 * team,
        closing=2 * team + 4,
        terms=team,
        weight=workgroup // 128,
        shortest=2048,
    )


def _tile_shapes(limits: Limits, sizes: Sizes, shapes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Those of `shapes`, largest first, that suit the sizes. The first reaches half the cores or more."""
    roomy = limits.invocations >= 256 and limits.shared_bytes >= 32768
    *large, smallest = shapes
    large = [(h, w) for h, w in large if roomy and sizes.rows > h // 2 and sizes.cols > w // 2]

    def fills(shape: tuple[int, int]) -> bool:
        tiles = sizes.batch * ceil_div(sizes.rows, shape[0]) * ceil_div(sizes.cols, shape[1])
        groups = tiles * max(1, sizes.inner // _SHORTEST_SPLIT)
        return not limits.software and 2 * groups * _weight(*shape) >= limits.busy_groups

    return [*filter(fills, large), smallest, *(shape for shape in large if not fills(shape))]


def _weight(height: int, width: int) -> int:
    return max(1, height * width // (64 * 64))


def _tiles(limits: Limits, sizes: Sizes) -> Iterator[Schedule]:
    """The operands pass through shared memory. A lane keeps up to 8 x 8 sums: 16 multiply-adds a load."""
    depth = 16
    if sizes.rows <= 32:
        shapes = [(16, 64, 4, 1) if sizes.rows <= 16 else (32, 64, 8, 1)]
    else:
        shapes = [(*shape, 8, 2) for shape in _tile_shapes(limits, sizes, [(128, 128), (64, 64)])]
        shapes.append((64, 64, 8, 1))
    for height, width, lane_rows, vectors in shapes:
        # Two vectors of padding put the lines that one wave stores on different banks.
        pitches = {"LEFT_PITCH": height // 4 + 2, "RIGHT_PITCH": width // 4 + 2}
        shared = {
            "left_tile": ("vec4<f32>", depth * pitches["LEFT_PITCH"]),
            "right_tile": ("vec4<f32>", depth * pitches["RIGHT_PITCH"]),
        }
        tiling = Tiling(height // lane_rows * width // (4 * vectors), {"rows": height, "cols": width}, shared)
        constants = {"ROWS": lane_rows, "VECTORS": vectors, **pitches}
        yield Schedule("tiles", tiling, constants, depth, depth + 6, weight=min(2, _weight(height, width)))


def _broadcasts(limits: Limits, rows: int) -> Iterator[Schedule]:
    """No shared memory and no barriers. A CPU spills to its cache cheaply, so it keeps more rows."""
    heights = [8] if rows <= 8 else [32, 16] if limits.software and rows > 16 else [16, 8]
    workgroup = max(limits.subgroup_size, 16 if limits.software else 64)
    for height in heights:
        tiling = Tiling(workgroup, {"rows": min(4 * limits.subgroup_size, height), "cols": 4 * workgroup})
        yield Schedule("broadcast", tiling, {}, 4, subgroups=True)


def _broadcast_rows(limits: Limits, rows: int, run: int) -> Iterator[Schedule]:
    """For decoding a batch on a CPU. Each row needs a lane of the subgroup. A GPU streams so few rows."""
    if limits.software and rows <= 8 <= limits.subgroup_size:
        tiling = Tiling(limits.subgroup_size, {"rows": 8, "cols": 4 * limits.subgroup_size})
        yield Schedule("broadcast_rows", tiling, {}, run or 4, subgroups=True, runs=run)


def _packed_tiles(run: int) -> Schedule:
    shared = {"codes": ("vec4<u32>", 128 * run // 16), "factors": ("vec2<f32>", 128)}
    tiling = Tiling(128, {"rows": 64, "cols": 64}, shared)
    return Schedule("packed_tiles", tiling, {"ROWS": 8}, run, terms=run // 4, runs=run, packs=True)


def _matrices(limits: Limits, sizes: Sizes, run: int, eight: int, inner_last: bool) -> Iterator[Schedule]:
    assert limits.matrix_unit
    depth, lanes = 32, limits.matrix_unit.lanes
    sums = 32 if limits.is_tight else 64
    paired = bool(run) and not (inner_last or limits.matrix_transposes)
    # Holding the next step's loads makes Intel spill, and leaves RDNA 3 no room to decode pairs.
    prefetches = not (limits.is_tight or paired)
    shapes = [(max(16, ceil_pow2(sizes.rows)), 64)]
    if sizes.rows > 32:
        shapes = _tile_shapes(limits, sizes, [(128, 128), (64, 128), (64, 64)])
    for height, width in shapes:
        # Lines are padded by eight values, and either way round an operand fits in this much.
        left, right = (max(side * (depth + 8), depth * (side + 8)) // 8 for side in (height, width))
        # Matrix loads need 16-byte alignment, in whichever order a driver lays out these arrays.
        others = {name: (kind, height + width + 4) for name, kind in (("scales", "f32"), ("peaks", "u32"))}
        pair_pitch = (depth + 8) // 2 * paired
        if paired:
            others["pairs"], right = ("u32", width * pair_pitch + width // 4), 0
        # A matrix of sums takes 64 vectors of shared memory on its way out.
        room = (limits.shared_bytes - Tiling(0, {}, others).shared_bytes) // (64 * 16)
        down, across = height // 16, width // 16
        wanted = min(max(128, height * width // sums), limits.invocations)
        subgroups = min(down * across, floor_pow2(min(wanted // lanes, room)))
        while down * across * subgroups > height * width // 256:
            # A matrix that lies across inner takes several times the loads, so a subgroup has few of those.
            narrow = across >= down if inner_last or paired else across > 1
            down, across = (down, across // 2) if narrow else (down // 2, across)
        vectors = max(left + right, 64 * subgroups)
        strip, workgroup = min(across, floor_pow2(vectors // (64 * subgroups))), subgroups * lanes
        yield Schedule(
            "matrix",
            Tiling(workgroup, {"rows": height, "cols": width}, {"tiles": ("vec4<u32>", vectors), **others}),
            {
                "DOWN": down,
                "ACROSS": across,
                "STRIP": strip,
                "RIGHT_START": left,
                "PAIR_PITCH": pair_pitch,
                "prefetches": prefetches,
            },
            depth,
            loops=2,
            closing=64 + 80 * ceil_div(256, workgroup) + down * across * (64 // lanes + 1),
            terms=4,
            runs=8 if paired else min(run, 16) or eight,
            weight=_weight(height, width),
        )
