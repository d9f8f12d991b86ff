"""The one matmul: the Python side of matmul/frame.wgsl.j2."""

import math
from dataclasses import dataclass, replace

from shadegrad.core.dtypes import F16, F32
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import LOOKED_UP, Kernel, Operand, Reduction, Tiling, read, scatter, update, write
from shadegrad.core.planner import Planner
from shadegrad.core.splitting import FLOPS_PER_BYTE
from shadegrad.core.view import View
from shadegrad.ops.frames import matmul_schedules as schedules
from shadegrad.ops.frames.matmul_streams import packed
from shadegrad.ops.frames.rows import Rows
from shadegrad.ops.frames.sums import sum_parts

_LONGEST_SUM = 2048
"""With more equal terms than this, a sum drifts past the tolerance of an f32 result."""
_LONGEST_ROUGH_SUM = 1 << 15
_THIN = 16


@dataclass(frozen=True)
class TiledMatmul:
    """result [..., rows, cols] = left [..., rows, inner] @ right [..., inner, cols] + bias [cols]."""

    left: View
    right: View
    result: View
    bias: View | None = None
    choices: View | None = None
    """[picks]: which matrix of right [experts, inner, cols] each one of left [picks, rows, inner] takes.

    A choice out of range costs nothing, and leaves its result unset.
    """
    bounds: View | None = None
    """[picks + 1]: each of result [picks, rows, cols] is summed over its own stretch of inner.

    Both operands have inner as their slower axis.
    """
    skipped: int = 0
    """Where inner starts, as `bounds` counts."""
    accumulate: bool = False
    """Adds to what an f32 result holds."""

    def add_to(self, planner: Planner) -> None:
        rows, cols = self.result.shape[-2:]
        if cols < rows and cols <= _THIN and not (self.bias or self.choices or self.bounds):
            # Tiles come in small heights, but not in small widths.
            left, right, result = (view.transpose(-2, -1) for view in (self.right, self.left, self.result))
            replace(self, left=left, right=right, result=result).add_to(planner)
            return
        kernels = _Kernels(self, planner)
        if self.accumulate:
            planner.add(kernels.in_place())
        elif self.result.dtype != F32 and (self.choices or self.bounds):
            planner.add(*kernels.split_k(1))
        else:
            whole = kernels.in_place() if self.choices or self.bounds else kernels.direct()
            # On a CPU the second dispatch costs as much as a few thousand steps.
            shortest = max(2048 if planner.limits.software else 256, 2 * kernels.schedule.depth)
            planner.add_reduction(
                whole,
                kernels.split_k,
                shortest=shortest,
                state_bytes=4 * cols,
                weight=kernels.schedule.weight,
            )


def _inner_is_fast(view: View) -> bool:
    """Whether the elements of [..., outer, inner] lie closest along inner."""
    outer, inner = (
        abs(stride) if length > 1 else math.inf
        for length, stride in zip(view.shape[-2:], view.strides[-2:], strict=True)
    )
    return inner <= outer


def _as_halves(planner: Planner, left: View, choices: View | None) -> tuple[View, View]:
    """Rounded to f16 once for all the tiles that read it, and the unit in which each row counts."""
    halves, units = planner.new(left.shape, F16), planner.new((*left.shape[:-1], 1))
    Rows(
        "matmul/to_halves.wgsl.j2",
        left.shape,
        {"x": left},
        {"halves": halves},
        row_outputs={"units": units},
        present=choices and choices.insert(-1).insert(-1),
    ).add_to(planner)
    return halves, units.index((..., 0))


class _Kernels:
    def __init__(self, matmul: TiledMatmul, planner: Planner) -> None:
        self.matmul, self.planner = matmul, planner
        self.inner = matmul.left.shape[-1]
        left, right = matmul.left, matmul.right.transpose(-2, -1)
        left_fast, right_fast = (_inner_is_fast(view) and not matmul.bounds for view in (left, right))
        self.schedule = schedule = schedules.choose(planner, left, right, right_fast)
        left_fast = left_fast or schedule.packs or schedule.template == "stream"
        left_runs, units = 0, None
        if schedule.packs:
            left, left_runs = packed(planner, left, schedule.runs), schedule.runs
        elif schedule.template == "matrix":
            if left_fast and left.dtype != F16 and left.size and self.inner % 8 == 0:
                left, units = _as_halves(planner, left, matmul.choices)
            left_runs = 8 * schedules.loads_eight(
                planner.limits, left if left_fast else left.transpose(-2, -1)
            )

        def operand(view: View, leading: str, outer: str, inner_last: bool) -> Operand:
            leading = leading if matmul.choices else "" if matmul.bounds else "..."
            if inner_last:
                return read(view, f"{leading} {outer} inner".strip(), vector=True)
            return read(view.transpose(-2, -1), f"{leading} inner {outer}".strip(), vector=True)

        self.inputs = {
            "left": operand(left, "picks", "rows", left_fast)._replace(runs=left_runs),
            "right": operand(right, "experts", "cols", right_fast)._replace(runs=schedule.runs),
        }
        if units:
            self.inputs["units"] = read(units, "picks rows" if matmul.choices else "... rows")
        self.tile: dict[str, int] = {}
        self.positions: tuple[str, ...] = ()
        if matmul.choices:
            self.inputs["choices"] = read(matmul.choices, "picks")
            self.tile, self.positions = {"experts": LOOKED_UP, "picks": 1}, ("experts",)
        elif matmul.bounds:
            self.inputs["starts"] = read(matmul.bounds.index(slice(-1)), "picks")
            self.inputs["ends"] = read(matmul.bounds.index(slice(1, None)), "picks")
            self.tile, self.positions = {"picks": 1}, ("inner",)
        self.bias = {"bias": read(matmul.bias, "cols", vector=True)} if matmul.bias else {}

    def direct(self) -> Kernel:
        return self._kernel({"result": write(self.matmul.result, "... rows cols", vector=True)} | self.bias)

    def in_place(self) -> Kernel:
        """An f32 result holds its own running sums."""
        return self._kernel(self._state(self.matmul.result.insert(-2)) | self.bias, 1)

    def split_k(self, parts: int) -> list[Kernel]:
        result = self.matmul.result
        if parts == 1 and result.dtype == F32:
            return [self.in_place()]
        sums = self.planner.new((*result.shape[:-1], parts, result.shape[-1]))
        return [self._kernel(self._state(sums), parts), sum_parts(sums, result, self.matmul.bias)]

    def _state(self, sums: View) -> dict[str, Operand]:
        access = scatter if self.matmul.choices else update
        return {"sums": access(sums, f"{'picks' if self.tile else '...'} rows parts cols", vector=True)}

    def _kernel(self, outputs: dict[str, Operand], parts: int = 0) -> Kernel:
        matmul, schedule = self.matmul, self.schedule
        tiling, shares = schedule.tiling, max(1, parts)
        exact = matmul.result.dtype == F32 and self.planner.precision == "exact"
        picks = matmul.result.shape[0] if matmul.bounds else 1
        unevenness: float = picks
        if matmul.choices:
            # The planner cannot count the traffic of a looked-up matrix, which outweighs a few rows' FLOPs.
            dtype = matmul.right.dtype
            unevenness += FLOPS_PER_BYTE * dtype.block_bytes / dtype.block / (2 * matmul.result.shape[1])
        return Kernel(
            f"matmul/{schedule.template}.wgsl.j2",
            Tiling(
                tiling.workgroup,
                {**self.tile, **({"parts": 1} if parts else {}), **tiling.tile},
                tiling.shared,
            ),
            self.inputs | outputs,
            Reduction(
                "inner",
                lambda n: (ceil_div(n, shares * schedule.depth) + 2) * schedule.loops + schedule.closing,
                longest=(_LONGEST_SUM if exact else _LONGEST_ROUGH_SUM) * shares * schedule.terms,
            ),
            constants={"DEPTH": schedule.depth, **schedule.constants},
            params={"all_parts": parts, "accumulate": int(matmul.accumulate), "skipped": matmul.skipped},
            positions=self.positions + ("parts",) * bool(parts),
            flops=2 * matmul.result.size * self.inner / max(1, picks),
            unevenness=unevenness,
            subgroups=schedule.subgroups,
            may_idle=bool(matmul.choices),
            matrices=self.planner.limits.matrix_unit if schedule.template == "matrix" else None,
        )
