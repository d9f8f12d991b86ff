"""Groups rows by a key on the device: a stable sort, and each group's sum. Neither needs atomics."""

from typing import NamedTuple

from shadegrad.core.dtypes import F32, I32
from shadegrad.core.errors import LimitError
from shadegrad.core.kernel import Kernel, Operand, Reduction, Tiling, read, scatter, write
from shadegrad.core.limits import STORAGE_BUFFER_FLOOR, Limits
from shadegrad.core.planner import Planner
from shadegrad.core.view import BUFFER_GRAIN, View
from shadegrad.ops.frames.elementwise import row_tiling, vectors_per_lane

_SEARCHERS = Tiling(64, {"items": 64})
_FIRST_WAYS, _WAYS = 32, 8
"""How many runs a pass merges. The first pass's runs are single keys, which take no search."""
_FLOPS_PER_PROBE = 32
_BLOCK = 64
"""Rows that make one row of the next level of sums."""


class Groups(NamedTuple):
    order: View
    """order[j] is the index of the j-th smallest key. Equal keys stay in the order of their indices."""
    bounds: View
    """Key k has the places from bounds[k] up to bounds[k + 1]. Keys out of range follow the last bound."""


class Tiles(NamedTuple):
    """Groups laid out in tiles of equal height, each holding one key's rows. Unused places hold -1."""

    choices: View
    """[tiles]: each tile's key."""
    members: View
    """[tiles, height]: the index of each place's key."""
    sources: View
    """`members // share`: the row of data, where `share` consecutive keys belong to one row."""


def most_keys(limits: Limits) -> int:
    """A binary search can reach any key, so all must fit in one binding: 2^25 of them in 128 MiB."""
    size = min(limits.binding_bytes, limits.storage_cut_bytes, limits.dispatch_bytes // STORAGE_BUFFER_FLOOR)
    return min(size // BUFFER_GRAIN * BUFFER_GRAIN // 4, 1 << 28)


def sort_by_key(planner: Planner, keys: View, count: int) -> Groups:
    """Sorts i32 keys [N], of which those outside 0 to count - 1 go last. Up to 32 take two dispatches."""
    order, runs = _sort(planner, keys, count)
    bounds = planner.new((count + 1,), I32)
    operands = {"runs": read(runs, "places"), "bounds": write(bounds, "items")}
    planner.add(_searches("bounds", operands, keys.size.bit_length() + 1, count + 1, count=count))
    return Groups(order, bounds)


def sort_sparse_keys(planner: Planner, keys: View, count: int) -> tuple[Groups, View]:
    """For N keys, at least one, among many more: N groups, and the key of each, or -1 for an empty one."""
    order, runs = _sort(planner, keys, count)
    bounds, distinct = (planner.new((keys.size + 1,), I32) for _ in range(2))
    operands = {
        "runs": read(runs, "places"),
        "bounds": write(bounds, "items"),
        "distinct": write(distinct, "items"),
    }
    planner.add(_searches("distinct", operands, keys.size.bit_length() + 1, keys.size + 1, count=count))
    return Groups(order, bounds), distinct.index(slice(-1))


def _sort(planner: Planner, keys: View, count: int) -> tuple[View, View]:
    """The order of the keys, and the sorted keys."""
    (length,) = keys.shape
    if length > most_keys(planner.limits):
        raise LimitError(f"has {length} ids; the device sorts {most_keys(planner.limits)}; call it on slices")
    if count >= 2**31 - 1:
        raise LimitError(f"has {count} rows to choose from; 32-bit ids end at {2**31 - 2}")
    order = planner.new((length,), I32)
    # Each key starts as a sorted run of one. Ranks are taken modulo the run's length, so any values will do.
    runs = ranks = keys
    run = 1
    while run == 1 or run < length:
        ways = _FIRST_WAYS if run == 1 else _WAYS
        merged, new_ranks = planner.new((length,), I32), planner.new((length,), I32)
        operands = {
            "keys": read(keys, "items"),
            "old_ranks": read(ranks, "items"),
            "runs": read(runs, "places"),
            "ranks": write(new_ranks, "items"),
            "merged": scatter(merged, "places"),
            "order": scatter(order, "places"),
        }
        steps = ways * (run.bit_length() + 2) + 1
        planner.add(_searches("merge", operands, steps, length, count=count, run=run, ways=ways))
        runs, ranks, run = merged, new_ranks, run * ways
    return order, runs


def tile_groups(planner: Planner, groups: Groups, height: int, share: int = 1) -> Tiles:
    """For at least one key, and a height up to 128."""
    keys = groups.bounds.size - 1
    count = (groups.order.size - 1) // height + keys
    tiles = Tiles(*(planner.new(shape, I32) for shape in ((count,), (count, height), (count, height))))
    operands = {
        "bounds": read(groups.bounds, "keys"),
        "order": read(groups.order, "places"),
        "choices": write(tiles.choices, "picks"),
        "members": write(tiles.members, "picks rows"),
        "sources": write(tiles.sources, "picks rows"),
    }
    search = Reduction("keys", lambda n: n.bit_length() + 1)
    tiling = Tiling(128, {"picks": 1})
    planner.add(
        Kernel(
            "grouping/tiles.wgsl.j2", tiling, operands, search, params={"share": share}, positions=("picks",)
        )
    )
    return tiles


def _searches(name: str, operands: dict[str, Operand], steps: int, items: int, **params: int) -> Kernel:
    return Kernel(
        f"grouping/{name}.wgsl.j2",
        _SEARCHERS,
        operands,
        Reduction("places", lambda _: steps),
        params=params,
        positions=("items",),
        flops=_FLOPS_PER_PROBE * steps * items,
    )


def add_group_sums(planner: Planner, rows: View, groups: Groups, result: View) -> None:
    """result[key, :], in f32, is the sum of the rows [N, D] that have that key, in a fixed order.

    The rows in sorted order are level 0 of a tree, in which each block of rows is summed into one row of the
    next level. As in a segment tree, a key takes from each level only the rows that the next level does not
    cover, so no sum or loop is long.
    """
    assert result.dtype == F32
    order: View | None = groups.order
    unit = 1
    while rows.shape[0] > 2 * _BLOCK:
        blocks = planner.new((rows.shape[0] // _BLOCK, rows.shape[1]))
        planner.add(
            _sums(planner.limits, rows, order, blocks),
            _sums(planner.limits, rows, order, result, groups.bounds, unit, _BLOCK),
        )
        rows, order, unit = blocks, None, unit * _BLOCK
    # No key covers a block that is longer than the top level.
    planner.add(_sums(planner.limits, rows, order, result, groups.bounds, unit, 4 * _BLOCK))


def _sums(
    limits: Limits,
    level: View,
    order: View | None,
    result: View,
    bounds: View | None = None,
    unit: int = 1,
    block: int = _BLOCK,
) -> Kernel:
    """Sums each block of a level or, with `bounds`, each key's rows. A level's row sums `unit` input rows."""
    operands = {
        "level": read(level, "terms cols", vector=True),
        "result": scatter(result, "rows cols", vector=True),
    }
    if order:
        operands["order"] = read(order, "places")
    if bounds:
        operands["starts"] = read(bounds.index(slice(-1)), "rows")
        operands["ends"] = read(bounds.index(slice(1, None)), "rows")
    steps = 2 * _BLOCK + 2
    iterations = max(1, min(vectors_per_lane(limits), (limits.loop_steps - 1) // steps))
    tiling, across = row_tiling(result.shape[1], iterations)
    return Kernel(
        "grouping/sums.wgsl.j2",
        tiling,
        operands,
        Reduction("terms", lambda _: iterations * steps + 1),
        constants={"ACROSS": across},
        params={"unit": unit, "block": block},
        positions=("rows", "terms"),
        flops=level.size,
        may_idle=True,
    )
