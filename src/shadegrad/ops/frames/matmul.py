"""The one matmul: the Python side of matmul/frame.wgsl.j2."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from shadegrad.core.dtypes import F16, F32
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import LOOKED_UP, Kernel, Operand, Reduction, Tiling, read, scatter, update, write
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Planner
from shadegrad.core.splitting import FLOPS_PER_BYTE
from shadegrad.core.view import View
from shadegrad.ops.frames import matmul_schedules as schedules
from shadegrad.ops.frames.halves import add_halves
from shadegrad.ops.frames.matmul_streams import packed
from shadegrad.ops.frames.sums import sum_parts

_LONGEST_SUM = 2048
"""With more equal terms than this, a sum drifts past the tolerance of an f32 result."""
_LONGEST_ROUGH_SUM = 1 << 15
_NARROW = 16
"""A result with up to this many columns is computed transposed, as tiles come in small heights only."""


class LowRank(NamedTuple):
    """scale * left [rows, rank] @ right [rank, cols], such as an adapter's update."""

    left: View
    right: View
    scale: float = 1.0


@dataclass(frozen=True)
class TiledMatmul:
    """result = (left [..., rows, inner] @ right [..., inner, cols] + bias [cols]) * scale + residual."""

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
    scale: float = 1.0
    residual: View | None = None
    """It broadcasts to the result."""
    low_rank: LowRank | None = None
    """Added beside the bias, to an f32 result."""
    units: View | None = None
    """[length]: factors along the axis `units_along`, which belong to an f16 operand. See `Halves`."""
    units_along: str = "rows"

    def add_to(self, planner: Planner) -> None:
        if self._is_better_transposed(planner.limits):
            self._transposed().add_to(planner)
            return
        kernels = _Kernels(self, planner)
        if self.choices or self.bounds:
            if self.result.dtype != F32:
                planner.add(*kernels.split_k(1))
                return
            if self.accumulate:
                planner.add(kernels.in_place())
                return
        in_place = self.choices or self.bounds or self.accumulate
        schedule = kernels.schedule
        # On a CPU the second dispatch costs as much as a few thousand steps.
        shortest = max(2048 if planner.limits.software else schedule.shortest, 2 * schedule.depth)
        planner.add_reduction(
            kernels.in_place() if in_place else kernels.direct(),
            kernels.split_k,
            shortest=shortest,
            state_bytes=4 * self.result.shape[-1],
            weight=schedule.weight,
        )
        if self.low_rank and not kernels.takes_low_rank:
            left, right, scale = self.low_rank
            TiledMatmul(left, right, self.result, accumulate=True, scale=scale * self.scale).add_to(planner)

    def _is_better_transposed(self, limits: Limits) -> bool:
        rows, cols = self.result.shape[-2:]
        thin = schedules.suits_thin(limits, cols, self.left.shape[-1]) and not self.left.dtype.quantized
        fixed = self.bias or self.choices or self.bounds or self.low_rank
        return cols < rows and (cols <= _NARROW or (thin and self.right.dtype == F32)) and not fixed

    def _transposed(self) -> "TiledMatmul":
        left, right, result = (view.transpose(-2, -1) for view in (self.right, self.left, self.result))
        return replace(
            self,
            left=left,
            right=right,
            result=result,
            residual=self.residual and self.residual.pad(2).transpose(-2, -1),
            units_along={"rows": "cols", "cols": "rows", "inner": "inner"}[self.units_along],
        )


def _inner_is_fast(view: View) -> bool:
    """Whether the elements of [..., outer, inner] lie closest along inner."""
    outer, inner = (
        abs(stride) if length > 1 else math.inf
        for length, stride in zip(view.shape[-2:], view.strides[-2:], strict=True)
    )
    return inner <= outer


class _Kernels:
    def __init__(self, matmul: TiledMatmul, planner: Planner) -> None:
        self.matmul, self.planner = matmul, planner
        self.inner = matmul.left.shape[-1]
        left, right = matmul.left, matmul.right.transpose(-2, -1)
        left_fast, right_fast = (_inner_is_fast(view) and not matmul.bounds for view in (left, right))
        units, along = matmul.units, matmul.units_along
        if units and along != "rows":
            # Only an adapter's matmuls have these units. Each line of right has one of those along inner.
            right_fast = right_fast and along != "inner"
            schedule = schedules.thin(planner.limits, left.shape[-2], right_fast)
        else:
            schedule = schedules.choose(planner, left, right, right_fast)
        self.schedule = schedule
        left_fast = left_fast or schedule.packs or schedule.template in ("stream", "broadcast_rows")
        left_runs = 0
        if schedule.packs:
            left, left_runs = packed(planner, left, schedule.runs), schedule.runs
        elif schedule.template == "matrix":
            if left_fast and left.dtype != F16 and left.size and self.inner % 8 == 0:
                # It is rounded once, for all the tiles that read it.
                halves = add_halves(planner, left, matmul.choices and matmul.choices.insert(-1).insert(-1))
                left, units, along = halves.values, halves.units.index((..., 0)), "rows"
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
            self.inputs["units"] = read(units, f"{'picks' if matmul.choices else '...'} {along}")
        # The other schedules would need a second main loop, and are slow enough to hide a second pass.
        self.takes_low_rank = schedule.template == "matrix"
        if matmul.low_rank and self.takes_low_rank:
            low_left, low_right, _ = matmul.low_rank
            across = low_right.transpose(0, 1)
            self.inputs["low_left"] = read(low_left, "rows rank", vector=True)
            self.inputs["low_right"] = (
                read(across, "cols rank", vector=True)
                if _inner_is_fast(across)
                else read(low_right, "rank cols", vector=True)
            )
        self.tile: dict[str, int] = {}
        self.positions: tuple[str, ...] = ()
        if matmul.choices:
            self.inputs["choices"] = read(matmul.choices, "picks")
            self.tile, self.positions = {"experts": LOOKED_UP, "picks": 1}, ("experts",)
        elif matmul.bounds:
            self.inputs["starts"] = read(matmul.bounds.index(slice(-1)), "picks")
            self.inputs["ends"] = read(matmul.bounds.index(slice(1, None)), "picks")
            self.tile, self.positions = {"picks": 1}, ("inner",)

    def direct(self) -> Kernel:
        return self._kernel({"result": write(self.matmul.result, "... rows cols", vector=True)})

    def in_place(self) -> Kernel:
        """An f32 result holds its own running sums."""
        return self._kernel(self._state(self.matmul.result.insert(-2)), 1)

    def split_k(self, parts: int) -> list[Kernel]:
        matmul, result = self.matmul, self.matmul.result
        if parts == 1 and result.dtype == F32:
            return [self.in_place()]
        sums = self.planner.new((*result.shape[:-1], parts, result.shape[-1]))
        merge = sum_parts(sums, result, matmul.bias, matmul.scale, matmul.residual, matmul.accumulate)
        return [self._kernel(self._state(sums), parts, epilogue=False), merge]

    def _state(self, sums: View) -> dict[str, Operand]:
        access = scatter if self.matmul.choices else update
        return {"sums": access(sums, f"{'picks' if self.tile else '...'} rows parts cols", vector=True)}

    def _kernel(self, outputs: dict[str, Operand], parts: int = 0, epilogue: bool = True) -> Kernel:
        matmul, schedule = self.matmul, self.schedule
        operands, closing = self.inputs | outputs, schedule.closing
        params: dict[str, int | float] = {
            "all_parts": parts,
            "accumulate": int(epilogue and matmul.accumulate),
            "skipped": matmul.skipped,
        }
        if epilogue and matmul.bias:
            operands["bias"] = read(matmul.bias, "cols", vector=True)
        if epilogue and matmul.residual:
            operands["residual"] = read(matmul.residual.pad(2), "... rows cols", vector=True)
        if epilogue and matmul.scale != 1:
            params["scale"] = float(matmul.scale)
        if matmul.low_rank and self.takes_low_rank:
            params["low_scale"] = float(matmul.low_rank.scale)
            vectors = math.prod(schedule.tiling.tile.values()) // (4 * schedule.tiling.workgroup)
            closing += (vectors + 1) * (matmul.low_rank.left.shape[-1] // 4 + 2)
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
            operands,
            Reduction(
                "inner",
                lambda n: (ceil_div(n, shares * schedule.depth) + 2) * schedule.loops + closing,
                longest=(_LONGEST_SUM if exact else _LONGEST_ROUGH_SUM) * shares * schedule.terms,
            ),
            constants={"DEPTH": schedule.depth, "has_scale": "scale" in params, **schedule.constants},
            params=params,
            positions=self.positions + ("parts",) * bool(parts),
            flops=2 * matmul.result.size * self.inner / max(1, picks),
            unevenness=unevenness,
            subgroups=schedule.subgroups,
            may_idle=bool(matmul.choices),
            matrices=self.planner.limits.matrix_unit if schedule.template == "matrix" else None,
        )
