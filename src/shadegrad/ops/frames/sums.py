"""Sums and extremes over any axes of any view, read in the order of memory, and sums of partial results."""

import math
from collections.abc import Collection

from shadegrad.core.dtypes import BOOL, F32, I32
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Kernel, Operand, Reduction, Tiling, read, update, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View, merge_axes
from shadegrad.ops.frames.elementwise import row_tiling
from shadegrad.ops.frames.rows import LONGEST_RUN, Rows

FEWEST_COLUMNS = 8
"""With fewer, a kernel that lays its lanes along the columns would leave most of them idle."""


def add_sum(
    planner: Planner, x: View, axes: Collection[int], result: View, divisor: float = 1.0, fold: str = "sum"
) -> None:
    """`x` is not empty, and `result` is new storage for its other axes. An i32 result is summed as i32.

    With the `fold` "max" or "min", that takes the place of the sum.
    """
    kept = result.reshape(tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)))
    assert kept is not None
    order = sorted(range(x.ndim), key=lambda axis: -(abs(x.strides[axis]) or math.inf))
    x, spread = merge_axes([x.permute(order), kept.broadcast(x.shape).permute(order)])
    if 0 not in spread.strides:
        x, spread = x.insert(0), spread.insert(0)
    # What is left to sum is where the result stands still. The longest goes first, to keep scratch small.
    while summed := [axis for axis, stride in enumerate(spread.strides) if stride == 0]:
        axis = max(summed, key=x.shape.__getitem__)
        spread = spread.index((*[slice(None)] * axis, 0))
        last = len(summed) == 1
        sums = spread if last else planner.new(spread.shape, _value_type(result))
        _sum_axis(planner, x, axis, sums, divisor if last else 1.0, fold)
        x = sums


def add_row_sums(planner: Planner, x: View, result: View, divisor: float = 1.0, fold: str = "sum") -> None:
    """The same over the last axis, which may be empty."""
    Rows(
        "sum_rows.wgsl.j2",
        x.shape,
        {"x": x},
        row_outputs={"result": result.insert(-1)},
        constants={"fold": fold, "floats": _value_type(result) == F32},
        params={"divisor": divisor},
        state=_state(result, fold),
    ).add_to(planner)


def sum_parts(
    sums: View,
    result: View,
    bias: View | None = None,
    scale: float = 1.0,
    residual: View | None = None,
    accumulate: bool = False,
) -> Kernel:
    """result = (the sum over part of sums[..., row, part, col] + bias[..., col]) * scale + residual.

    With `accumulate` that is added to what the result holds.
    """
    tiling, across = row_tiling(result.shape[-1], 1)
    operands = {
        "sums": read(sums, "... rows parts cols", vector=True),
        "result": (update if accumulate else write)(result, "... rows cols", vector=True),
    }
    if bias:
        operands["bias"] = read(bias, "... cols", vector=True)
    if residual:
        operands["residual"] = read(residual.pad(2), "... rows cols", vector=True)
    return Kernel(
        "sum_parts.wgsl.j2",
        tiling,
        operands,
        Reduction("parts", lambda parts: parts + 4),
        constants={"ACROSS": across, "has_scale": scale != 1},
        params={"scale": float(scale)},
        flops=sums.size,
    )


def _value_type(result: View) -> str:
    return I32 if result.dtype in (I32, BOOL) else F32


def _state(result: View, fold: str) -> str:
    """Extremes are found among integer keys."""
    return _value_type(result) if fold == "sum" else I32


def _sum_axis(planner: Planner, x: View, axis: int, result: View, divisor: float, fold: str) -> None:
    others = [each for each in range(x.ndim) if each != axis]
    if axis < x.ndim - 1 and x.shape[-1] >= FEWEST_COLUMNS:
        x = x.permute([*others[:-1], axis, others[-1]])
        _sum_columns(planner, x.pad(3), result.pad(2), divisor, fold)
    else:
        add_row_sums(planner, x.permute([*others, axis]), result, divisor, fold)


def _sum_columns(planner: Planner, x: View, result: View, divisor: float, fold: str) -> None:
    """[..., rows, terms, cols] to [..., rows, cols]."""
    state, values, software = _state(result, fold), _value_type(result), planner.limits.software

    def lines(source: View) -> int:
        # Joining lines takes barriers, which cost a CPU more than long loops do.
        return 1 if software or source.shape[-2] <= 32 else 16

    def kernel(source: View, output: dict[str, Operand], parts: int = 0) -> Kernel:
        down, workgroup = lines(source), 32 if software else 128
        across = workgroup if down == 1 and x.shape[-1] >= 2 * workgroup else 8
        shares = max(1, parts)
        return Kernel(
            "sum_columns.wgsl.j2",
            Tiling(
                workgroup,
                {"rows": workgroup // (across * down), **({"parts": 1} if parts else {}), "cols": 4 * across},
                {"exchange": (f"vec4<{state}>", workgroup)} if down > 1 else {},
            ),
            {"x": read(source, "... rows terms cols", vector=True)} | output,
            Reduction(
                "terms", lambda n: ceil_div(n, shares * down) + 10, longest=LONGEST_RUN * down * shares
            ),
            constants={
                "ACROSS": across,
                "DOWN": down,
                "state_type": str(state),
                "fold": fold,
                "floats": values == F32,
            },
            params={"divisor": divisor, "all_parts": parts},
            positions=("parts",) if parts else (),
            flops=source.size,
        )

    final = {"result": write(result, "... rows cols", vector=True)}

    def split(parts: int) -> list[Kernel]:
        sums = planner.new((*result.shape[:-1], parts, result.shape[-1]), values)
        return [
            kernel(x, {"sums": update(sums, "... rows parts cols", vector=True)}, parts),
            kernel(sums, final),
        ]

    planner.add_reduction(kernel(x, final), split, shortest=256, state_bytes=4 * x.shape[-1])
