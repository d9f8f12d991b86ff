"""The matmul of a few rows, which streams through the weights, and the rounding of activations to 8 bits."""

from collections.abc import Iterator

from shadegrad.core.dtypes import I32, DType, NBits
from shadegrad.core.integers import ceil_div, ceil_pow2
from shadegrad.core.kernel import Tiling
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops.frames.elementwise import blockwise
from shadegrad.ops.frames.matmul_tiling import Schedule, Sizes

_LANES_PER_GROUP = 128
"""With `Limits.busy_groups`, what a GPU needs in flight to reach its memory's speed."""
_TWINS = {"q6_k": 64}
"""How far on a run's twin lies, which is decoded from the same bytes."""


def packed(planner: Planner, left: View, run: int) -> View:
    """Rounded to 8 bits. The scales are f32, as gradients lie below f16's range."""
    packed = planner.new(left.shape, NBits(8, run, "f32", "").name)
    words = packed.raw(I32)
    assert words
    planner.add(blockwise("matmul/pack.wgsl.j2", left, words, run, constants={"quads": run // 4}))
    return packed


def _stream_shapes(limits: Limits, sizes: Sizes, step: int) -> list[tuple[int, int]]:
    """Workgroups and teams. The first has as many lanes and workgroups as it takes to fill the device."""
    if limits.software:
        # With a lane to each column, all lanes load the same element of left, which a CPU does once.
        return [(8, 1), (32, 1)]
    pieces, teams = sizes.inner // step, sizes.batch * ceil_div(sizes.cols, 4)
    busy = limits.busy_groups * _LANES_PER_GROUP
    best = 32 if pieces >= 32 or (pieces > 8 and teams * 8 < busy) else 8
    if pieces >= 128 and teams * 32 < busy:
        best = 128
    workgroup = 128 if teams * best >= busy else max(best, 32)
    return [(workgroup, best), *((128, team) for team in (8, 32, 128))]


def streams(
    limits: Limits, sizes: Sizes, dtype: DType, runs: int, subgroups: bool, packs: bool
) -> Iterator[Schedule]:
    """For a few rows, whose cost is that of reading the right operand."""
    twin = _TWINS.get(dtype, 0) if runs and not limits.software and sizes.inner % dtype.block == 0 else 0
    rows = min(ceil_pow2(sizes.rows), limits.registers // 32)
    if limits.is_tight and not packs and rows > 1:
        runs, twin = min(runs, 16), 0
    step, decodes = (runs or 4) * (2 if twin else 1), rows >= 4 and not (limits.software or packs)
    for workgroup, team in _stream_shapes(limits, sizes, step):
        shuffled = min(team, limits.subgroup_size, 32) if subgroups else 1
        shared = {"exchange": ("vec4<f32>", workgroup // shuffled)} if team > shuffled else {}
        yield Schedule(
            "stream",
            Tiling(workgroup, {"rows": rows, "cols": 4 * workgroup // team}, shared),
            {"TEAM": team, "RUN": runs or 4, "TWIN": twin, "decodes": decodes, "shuffled": shuffled},
            team * step,
            closing=8 * rows,
            terms=team if decodes else team * step // 4,
            subgroups=shuffled > 1,
            runs=runs,
            packs=packs,
        )
