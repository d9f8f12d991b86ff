"""The matmul of a few rows, which streams through the weights, and the rounding of activations to 8 bits."""

from collections.abc import Iterator
from dataclasses import dataclass

from shadegrad.core.dtypes import I32, DType, NBits
from shadegrad.core.integers import ceil_div, ceil_pow2
from shadegrad.core.kernel import Tiling
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops.frames.elementwise import blockwise
from shadegrad.ops.frames.matmul_tiling import Schedule, Sizes

LANES_PER_GROUP = 128
"""With `Limits.busy_groups`, what a GPU needs in flight to reach its memory's speed."""
PACKING_STREAM = "packing_stream"
"""The template that rounds its row to 8 bits by itself."""
_SMALL_TABLE = 256
"""The bytes of a lookup table that even the smallest workgroup copies at no cost."""
_SHORTEST_SPLIT = 8
"""A lane's iterations, times the rows, below which split-K saves less than its merge costs."""
_PACKING_TEAMS = 4
"""The fewest teams that share the work of packing a row in their workgroup."""
_WIDEST_PACKING = 1 << 14
"""With more columns, as a vocabulary has, one dispatch packs a row for less than all the workgroups would."""


def new_packed(planner: Planner, shape: tuple[int, ...], run: int) -> tuple[View, View]:
    """Storage for 8-bit activations, and its words. Scales are f32, as gradients lie below f16's range."""
    values = planner.new(shape, NBits(8, run, "f32", "").name)
    words = values.raw(I32)
    assert words
    return values, words


def packed(planner: Planner, left: View, run: int) -> View:
    """Rounded to 8 bits, with a scale for each run."""
    values, words = new_packed(planner, left.shape, run)
    planner.add(blockwise("matmul/pack.wgsl.j2", left, words, run, constants={"quads": run // 4}))
    return values


def most_rows(limits: Limits) -> int:
    """The height of the tallest tile, whose sums stay in registers."""
    return 4 if limits.software else limits.registers // 32


@dataclass(frozen=True)
class Stream:
    """How a kernel reads one weight: the Python side of matmul/streaming.wgsl.j2."""

    runs: int
    twin: int
    rows: int
    """The height of a tile."""
    packs: bool
    decodes: bool

    @classmethod
    def of(cls, limits: Limits, sizes: Sizes, dtype: DType, runs: int, packs: bool) -> "Stream":
        """`runs` is the most elements that one raw load of the weight can bring, or 0."""
        twin = dtype.twin if runs and not limits.software and sizes.inner % dtype.block == 0 else 0
        rows = min(ceil_pow2(sizes.rows), most_rows(limits))
        if limits.is_tight and not packs and rows > 1:
            runs, twin = min(runs, 16), 0
        return cls(runs, twin, rows, packs, decodes=rows >= 4 and not (limits.software or packs))

    @property
    def step(self) -> int:
        """The elements of each column that a lane takes in one iteration."""
        return (self.runs or 4) * (2 if self.twin else 1)

    def schedule(self, limits: Limits, workgroup: int, team: int, subgroups: bool) -> Schedule:
        """Each team takes four columns. Lanes that cannot shuffle join their sums in shared memory."""
        shuffled = min(team, limits.subgroup_size, 32) if subgroups else 1
        shared = {"exchange": ("vec4<f32>", workgroup // shuffled)} if team > shuffled else {}
        return Schedule(
            "stream",
            Tiling(workgroup, {"rows": self.rows, "cols": 4 * workgroup // team}, shared),
            {"TEAM": team, "twin": self.twin, "decodes": self.decodes, "shuffled": shuffled},
            team * self.step,
            closing=8 * self.rows,
            terms=team if self.decodes else team * self.step // 4,
            subgroups=shuffled > 1,
            runs=self.runs,
            weight=ceil_div(workgroup, LANES_PER_GROUP),
            packs=self.packs,
            shortest=max(256, _SHORTEST_SPLIT * team * self.step // self.rows),
        )


def _stream_shapes(limits: Limits, sizes: Sizes, dtype: DType, step: int) -> list[tuple[int, int]]:
    """Workgroups and teams. The first has as many lanes and workgroups as it takes to fill the device."""
    if limits.software:
        # With a lane to each column, all lanes load the same element of left, which a CPU does once.
        return [(8, 1), (32, 1)]
    pieces, teams = sizes.inner // step, sizes.batch * ceil_div(sizes.cols, 4)
    busy = limits.busy_groups * LANES_PER_GROUP
    best = 32 if pieces >= 32 or (pieces > 8 and teams * 8 < busy) else 8
    if pieces >= 128 and teams * 32 < busy:
        best = 128
    # Each workgroup copies the type's table, so several teams share one.
    has_grid = dtype.table and dtype.table.nbytes > _SMALL_TABLE
    workgroup = 128 if teams * best >= busy or has_grid else max(best, 32)
    return [(workgroup, best), *((128, team) for team in (8, 32, 128))]


def _packing_shape(limits: Limits, workgroup: int, team: int) -> tuple[int, int]:
    """The nearest workgroup and team that have enough teams to share the packing."""
    roomy = limits.invocations >= 512 and limits.shared_bytes >= 32768 and not limits.is_tight
    largest = 512 if roomy else 256 if limits.invocations >= 256 else 128
    team = min(team, largest // _PACKING_TEAMS)
    return max(workgroup, _PACKING_TEAMS * team), team


def _packing(stream: Schedule) -> Schedule:
    """The same stream for a row that is not packed yet. Each lane packs a step, which all teams use."""
    tiling = stream.tiling
    teams = tiling.tile["cols"] // 4
    depth = teams * stream.depth
    staged = {
        "staged_codes": ("vec4<u32>", depth // 16),
        "staged_factors": ("vec2<f32>", depth // stream.runs),
    }
    return stream._replace(
        template=PACKING_STREAM,
        tiling=Tiling(tiling.workgroup, tiling.tile, {**tiling.shared, **staged}),
        depth=depth,
        loops=teams + 5,
        packs=False,
    )


def streams(
    limits: Limits, sizes: Sizes, dtype: DType, runs: int, subgroups: bool, packs: bool
) -> Iterator[Schedule]:
    """For a few rows, whose cost is that of reading the right operand."""
    stream = Stream.of(limits, sizes, dtype, runs, packs)
    shapes = _stream_shapes(limits, sizes, dtype, stream.step)
    if packs and sizes.batch * sizes.rows == 1 and sizes.cols <= _WIDEST_PACKING and not limits.software:
        yield _packing(stream.schedule(limits, *_packing_shape(limits, *shapes[0]), subgroups))
    for shape in shapes:
        yield stream.schedule(limits, *shape, subgroups)
