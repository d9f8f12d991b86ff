"""Kernels that follow indices held on the device, and the error flag for one that is out of range."""

from shadegrad.core.kernel import LOOKED_UP, Kernel, Tiling, read, scatter
from shadegrad.core.planner import Planner
from shadegrad.core.view import View, merge_axes
from shadegrad.ops.frames.elementwise import row_tiling, vectors_per_lane


def bad_id(op: str, counted: str, entries: int) -> str:
    """The `problem` to report for an id outside a table's rows."""
    return f"{op}: ids holds {{}}; it must be at least 0 and below {entries}, {counted}"


def check_range(planner: Planner, values: View, most: int, problem: str) -> None:
    """Raises `problem` at the next read-back if any value is outside 0 to `most`."""
    operands = {
        "values": read(merge_axes([values])[0].pad(1), "... items"),
        "error_flag": scatter(planner.error_flag(problem), "words"),
    }
    planner.add(
        Kernel(
            "check_range.wgsl.j2", Tiling(64, {"items": 64}), operands, params={"most": most}, may_idle=True
        )
    )


def add_gather(
    planner: Planner, table: View, ids: View, result: View, *, addend: View | None = None, problem: str = ""
) -> None:
    """result[..., :] = table[ids[...], :] + addend[..., :], in one dispatch if the table fits a binding.

    An id outside the table stands for a row of zeros, and raises `problem`, if given, at the next read-back.
    """
    entries, cols = table.shape
    if problem and not cols:
        check_range(planner, ids, entries - 1, problem)
        return
    named = {"ids": ids.insert(-1), "result": result}
    if addend:
        named["addend"] = addend.broadcast(result.shape)
    merged = merge_axes(list(named.values()), keep=1)
    views = {name: view.pad(2) for name, view in zip(named, merged, strict=True)}
    operands = {
        "ids": read(views["ids"].index((..., 0)), "... rows"),
        "result": scatter(views["result"], "... rows cols", vector=True),
    }
    if entries:
        operands["table"] = read(table, "entries cols", vector=True)
    if addend:
        operands["addend"] = read(views["addend"], "... rows cols", vector=True)
    if problem:
        operands["error_flag"] = scatter(planner.error_flag(problem), "words")
    tiling, across = row_tiling(cols, vectors_per_lane(planner.limits))
    looked_up = {"entries": LOOKED_UP} if entries else {}
    planner.add(
        Kernel(
            "gather.wgsl.j2",
            Tiling(tiling.workgroup, {**looked_up, **tiling.tile}),
            operands,
            constants={"ACROSS": across},
            params={"most": min(entries, 2**31) - 1},
            positions=tuple(looked_up),
            flops=result.size * bool(addend),
            may_idle=True,
        )
    )


def add_scatter(planner: Planner, source: View, ids: View, table: View) -> None:
    """table[ids[...], :] = source[..., :], for distinct ids. An id outside the table is skipped."""
    source, ids = (view.pad(2) for view in merge_axes([source, ids.insert(-1)], keep=1))
    tiling, across = row_tiling(table.shape[1], vectors_per_lane(planner.limits))
    operands = {
        "ids": read(ids.index((..., 0)), "... rows"),
        "source": read(source, "... rows cols", vector=True),
        "table": scatter(table, "entries cols", vector=True),
    }
    planner.add(
        Kernel(
            "scatter.wgsl.j2",
            Tiling(tiling.workgroup, {"entries": LOOKED_UP, **tiling.tile}),
            operands,
            constants={"ACROSS": across},
            positions=("entries",),
            may_idle=True,
        )
    )
