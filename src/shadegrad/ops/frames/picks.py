"""Picks elements along an axis by NumPy's indices, which may be negative, and sums gradients back."""

import math
from collections.abc import Sequence

from shadegrad.core.dtypes import I32
from shadegrad.core.errors import LimitError, OutOfRangeError
from shadegrad.core.kernel import LOOKED_UP, Kernel, Tiling, read, scatter, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View, merge_axes
from shadegrad.ops import checks
from shadegrad.ops.copy import COPY
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.elementwise import elementwise, row_tiling, vectors_per_lane
from shadegrad.ops.frames.grouping import add_group_sums, most_keys, sort_by_key, sort_sparse_keys
from shadegrad.ops.frames.lookup import add_scatter

_SPARSE = 8
"""With this many entries for each key, filling them with zeros is cheaper than a search for each."""


def bad_index(op: str, length: int) -> str:
    """The `problem` to report, with `{}` for the index."""
    return f"{op}: {{}} is outside an axis whose length is {length}"


def check_entries(entries: int, picks: int) -> None:
    if picks and not entries:
        raise OutOfRangeError("the indexed axis is empty, so every index is outside it")
    if entries >= checks.I32_MAX:
        raise LimitError(f"has {entries} entries to choose from; 32-bit indices end at {checks.I32_MAX - 1}")


def add_picks(planner: Planner, x: View, ids: View, result: View, problem: str) -> None:
    """result[i...] = x[ids[i...], i...], where `ids` and the later axes of `x` broadcast to the result.

    An index out of range gives 0, and raises `problem`, if given, at the next read-back.
    """
    if not result.size:
        return
    named = [x.index(0).broadcast(result.shape), ids.broadcast(result.shape), result]
    first, ids, result = (view.pad(2) for view in merge_axes(named))
    table = first.restride((x.shape[0], *first.shape), (x.strides[0], *first.strides))
    table = table.permute([*range(1, first.ndim - 1), 0, -2, -1])
    # Where a row has one index, it is copied four elements at a time.
    by_row = ids.strides[-1] == 0
    operands = {
        "x": read(table, "... entries rows cols", vector=by_row),
        "ids": read(ids, "... rows cols"),
        "result": scatter(result, "... rows cols", vector=by_row),
    }
    if problem:
        operands["error_flag"] = scatter(planner.error_flag(problem), "words")
    tiling, across = row_tiling(result.shape[-1], vectors_per_lane(planner.limits))
    planner.add(
        Kernel(
            "picks/take.wgsl.j2",
            Tiling(tiling.workgroup, {"entries": LOOKED_UP, **tiling.tile}),
            operands,
            constants={"ACROSS": across, "WIDTH": 4 if by_row else 1},
            params={"extent": x.shape[0]},
            positions=("entries",),
            may_idle=True,
        )
    )


def flat_keys(planner: Planner, op: str, indices: Sequence[View], lengths: Shape, shape: Shape) -> View:
    """Of `shape`: where the indices point in a dense array of `lengths`, or past its end if out of range."""
    check_entries(math.prod(lengths), math.prod(shape))
    earlier = None
    for ids, length in zip(indices, lengths, strict=True):
        keys = planner.new(shape, I32)
        named = {"ids": ids, **({"earlier": earlier} if earlier else {}), "keys": keys}
        views = [view.pad(2) for view in merge_axes([view.broadcast(shape) for view in named.values()])]
        operands = {
            name: (write if name == "keys" else read)(view, "... rows cols", vector=True)
            for name, view in zip(named, views, strict=True)
        }
        operands["error_flag"] = scatter(planner.error_flag(bad_index(op, length)), "words")
        tiling, across = row_tiling(views[0].shape[-1], vectors_per_lane(planner.limits))
        planner.add(
            Kernel("picks/keys.wgsl.j2", tiling, operands, None, {"ACROSS": across}, {"extent": length})
        )
        earlier = keys
    assert earlier
    return earlier


def add_sums_by_key(planner: Planner, rows: View, keys: View, result: View) -> None:
    """result[key, :] is the sum of the rows [N, D] with that key, in a fixed order. N may pass one sort's."""
    most = most_keys(planner.limits)
    for start in range(0, max(1, keys.size), most):
        piece = slice(start, start + most)
        sums = planner.new(result.shape) if start else result
        # A sort binds all its keys at once, so they must lie in one buffer.
        own = COPY.plan(planner, keys.index(piece)) if keys.cut else keys.index(piece)
        _add_piece(planner, rows.index(piece), own, sums)
        if start:
            planner.add(
                elementwise(
                    "accumulate.wgsl.j2", planner.limits, {"source": sums}, {"into": result}, in_place=True
                )
            )


def _add_piece(planner: Planner, rows: View, keys: View, result: View) -> None:
    count = result.shape[0]
    if not 0 < _SPARSE * keys.size < count:
        add_group_sums(planner, rows, sort_by_key(planner, keys, count), result)
        return
    groups, distinct = sort_sparse_keys(planner, keys, count)
    sums = planner.new(rows.shape)
    add_group_sums(planner, rows, groups, sums)
    add_fill(planner, result, 0)
    add_scatter(planner, sums, distinct, result)
