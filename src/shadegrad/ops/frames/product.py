"""The one tiled matrix product: the Python side of matmul.wgsl.j2."""

import math
from typing import NamedTuple

from shadegrad.core.dtypes import F32
from shadegrad.core.kernel import Kernel, Operand, Reduction, Tiling, ceil_div, read, update, write
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops.frames.elementwise import sum_parts

_LONGEST_SUM = {"f32": 2048, "f16": 1 << 15, "bf16": 1 << 15}
"""By result type: with more equal terms than this, an f32 sum drifts past the tolerance."""


class _Schedule(NamedTuple):
    tiling: Tiling
    constants: dict[str, int]
    loops: int
    """Loop iterations for each DEPTH steps along the inner axis."""


def _portable(limits: Limits, rows: int, cols: int) -> _Schedule:
    """Both operands pass through shared memory, and a lane keeps 8 x 8 sums: 16 multiply-adds a load."""
    depth, lane_rows, vectors = 16, 8, 2
    tile_rows = tile_cols = 64
    roomy = limits.invocations >= 256 and limits.shared_bytes >= 32768 and not limits.software
    if rows <= 16:
        tile_rows, lane_rows, vectors = 16, 4, 1
    elif roomy and min(rows, cols) >= 128 and rows * cols >= 128 * 128 * limits.busy_groups:
        tile_rows = tile_cols = 128
    # Two vectors of padding put the lines that one wave stores on different banks.
    left_pitch, right_pitch = tile_rows // 4 + 2, tile_cols // 4 + 2
    shared = {
        "left_tile": ("vec4<f32>", depth * left_pitch),
        "right_tile": ("vec4<f32>", depth * right_pitch),
    }
    workgroup = tile_rows // lane_rows * tile_cols // (4 * vectors)
    constants = {"DEPTH": depth, "ROWS": lane_rows, "VECTORS": vectors}
    constants |= {"LEFT_PITCH": left_pitch, "RIGHT_PITCH": right_pitch}
    return _Schedule(Tiling(workgroup, {"rows": tile_rows, "cols": tile_cols}, shared), constants, depth + 6)


def _subgroup(limits: Limits, rows: int) -> _Schedule:
    """No shared memory and no barriers. A CPU spills to its cache cheaply, so it keeps more rows."""
    tile_rows = 4 if rows <= 4 else min(4 * limits.subgroup_size, 32 if limits.software else 16)
    workgroup = max(limits.subgroup_size, 16 if limits.software else 64)
    constants = {"DEPTH": 4, "ROWS": tile_rows, "VECTORS": 1}
    return _Schedule(Tiling(workgroup, {"rows": tile_rows, "cols": 4 * workgroup}), constants, 1)


def _along_memory(view: View, first: str, second: str) -> Operand:
    """A matrix whose last axis is the one along which its elements lie closer."""
    pitches = [
        abs(stride) if length > 1 else math.inf
        for length, stride in zip(view.shape, view.strides, strict=True)
    ]
    if pitches[-2] < pitches[-1]:
        return read(view.transpose(-2, -1), f"... {second} {first}", vector=True)
    return read(view, f"... {first} {second}", vector=True)


def add_product(planner: Planner, left: View, right: View, result: View, bias: View | None = None) -> None:
    """result [..., rows, cols] = left [..., rows, inner] @ right [..., inner, cols] + bias [cols]."""
    limits, (rows, cols), inner = planner.limits, result.shape[-2:], left.shape[-1]
    # Wide subgroups come with fast shared memory, and then a broadcast per four multiply-adds is the slower.
    subgroups = planner.use_subgroups(preferred=limits.subgroup_size <= 16)
    tiling, constants, loops = _subgroup(limits, rows) if subgroups else _portable(limits, rows, cols)
    inputs = {"left": _along_memory(left, "rows", "inner"), "right": _along_memory(right, "inner", "cols")}

    def kernel(outputs: dict[str, Operand], parts: int = 0) -> Kernel:
        return Kernel(
            "matmul.wgsl.j2",
            Tiling(tiling.workgroup, {"parts": 1, **tiling.tile}, tiling.shared) if parts else tiling,
            inputs | outputs,
            Reduction(
                "inner",
                lambda n: (ceil_div(n, max(1, parts) * constants["DEPTH"]) + 2) * loops,
                longest=_LONGEST_SUM[result.dtype] * max(1, parts),
            ),
            constants=constants,
            params={"all_parts": parts},
            positions=("parts",) if parts else (),
            flops=2 * result.size * inner,
            subgroups=subgroups,
        )

    extra = {"bias": read(bias, "cols", vector=True)} if bias else {}

    def in_parts(parts: int) -> list[Kernel]:
        # An f32 result can hold its own running sums.
        in_place = parts == 1 and result.dtype == F32
        sums = result.insert(-2) if in_place else planner.new((*result.shape[:-1], parts, cols))
        state = {"sums": update(sums, "... rows parts cols", vector=True)}
        return (
            [kernel(state | extra, 1)] if in_place else [kernel(state, parts), sum_parts(sums, result, bias)]
        )

    whole = kernel({"result": write(result, "... rows cols", vector=True)} | extra)
    planner.add_reduction(whole, in_parts, shortest=256, state_bytes=4 * cols)
