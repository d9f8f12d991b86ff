"""A few rows by several weights in one kernel: the Python side of fused/shared_input.wgsl.j2."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shadegrad.core.cases import Draw, Input, normal
from shadegrad.core.dtypes import FLOATS, WEIGHTS, Array
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Constant, Kernel, Operand, Reduction, Tiling, read
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View, merge_axes
from shadegrad.ops import checks
from shadegrad.ops.frames.matmul_schedules import choose
from shadegrad.ops.frames.matmul_streams import LANES_PER_GROUP, PACKING_STREAM, Stream, most_rows, packed
from shadegrad.ops.frames.matmul_tiling import Schedule, Sizes
from shadegrad.ops.frames.norm_pack import norm_and_pack
from shadegrad.ops.frames.rows import LONGEST_RUN
from shadegrad.ops.norm import RMS_NORM

STREAM_SCHEDULES = (*SCHEDULES, "packed")


class Projection(NamedTuple):
    weight: View
    """[cols, inner]."""
    bias: View | None
    axis: str
    """The kernel's name for its columns."""


def projection(x: View, name: str, weight: View, bias: View | None, axis: str) -> Projection:
    """Checks a weight and its bias."""
    checks.typed("x", x)
    checks.with_axes("x", x, 1, "[..., K]")
    checks.weights(name, weight)
    checks.with_axes(name, weight, 2, "[M, K]", most=2)
    checks.shaped(name, weight, (weight.shape[0], x.shape[-1]), "with rows as long as those of x")
    if bias:
        checks.typed(f"the bias of {name}", bias)
        checks.shaped(f"the bias of {name}", bias, weight.shape[:1], "one per row of that")
    return Projection(weight, bias, axis)


class SharedInput:
    """Adds what prepares x, once for all the weights: its RMS norm if there is an `eps`, and its packing.

    `result` is [..., cols], with the leading axes of x.
    """

    def __init__(
        self,
        planner: Planner,
        x: View,
        projections: Sequence[Projection],
        result: View,
        norm: View | None,
        eps: float | None,
    ) -> None:
        self.projections = projections
        rows = merge_axes([x, result], keep=1)[0].pad(2)
        self.schedules = _schedules(planner, rows, [each.weight for each in projections], result.shape[-1])
        self.tiling = self.schedules[0].tiling
        # Types with shorter runs share a scale of x between two of theirs.
        runs = [each.runs for each in self.schedules if each.packs]
        self.normalised: View | None = None
        if eps is not None and runs:
            self.normalised, x = norm_and_pack(planner, x, norm, eps, max(runs))
        elif eps is not None:
            self.normalised = x = RMS_NORM.plan(planner, x, norm, eps)
        elif runs:
            x = packed(planner, x, max(runs))
        left, self.result = (view.pad(2) for view in merge_axes([x, result], keep=1))
        self.left = read(left, "... rows inner", vector=True)._replace(runs=min(runs, default=0))

    def kernel(
        self,
        template: str,
        tiling: Tiling,
        result: Operand,
        constants: Mapping[str, Constant] | None = None,
        params: Mapping[str, float] | None = None,
        positions: tuple[str, ...] = (),
    ) -> Kernel:
        first, schedules = self.schedules[0], self.schedules
        operands, twins = {"left": self.left, "result": result}, {}
        for n, ((weight, bias, axis), schedule) in enumerate(zip(self.projections, schedules, strict=True)):
            operands[f"weight{n}"] = read(weight, f"{axis} inner", vector=True)._replace(runs=schedule.runs)
            twins[f"twin{n}"] = schedule.constants["twin"]
            if bias:
                operands[f"bias{n}"] = read(bias, axis, vector=True)
        common = {name: first.constants[name] for name in ("TEAM", "decodes", "shuffled")}
        return Kernel(
            template,
            tiling,
            operands,
            Reduction(
                "inner",
                lambda n: sum(ceil_div(n, each.depth) + 2 + each.closing for each in schedules),
                longest=LONGEST_RUN * min(each.terms for each in schedules),
            ),
            constants={"weights": len(schedules), **common, **twins, **(constants or {})},
            params=params or {},
            positions=positions,
            flops=2 * self.left.view.size * sum(each.weight.shape[0] for each in self.projections),
            subgroups=first.subgroups,
        )


def _schedules(planner: Planner, rows: View, weights: Sequence[View], cols: int) -> list[Schedule]:
    """Each weight's stream, with the teams that `linear` would give the first if it had all the columns."""
    limits, inner = planner.limits, rows.shape[-1]
    few = rows.index((..., slice(most_rows(limits)), slice(None)))
    alone = [choose(planner, few, each.restride((cols, inner), each.strides), True) for each in weights]
    packs = all(each.packs or each.template == PACKING_STREAM for each in alone)
    first, team = alone[0], int(alone[0].constants["TEAM"])
    workgroup = min(first.tiling.workgroup, LANES_PER_GROUP)
    sizes = Sizes(math.prod(rows.shape[:-2]), rows.shape[-2], cols, inner)
    streams = [Stream.of(limits, sizes, w.dtype, s.runs, packs) for w, s in zip(weights, alone, strict=True)]
    return [stream.schedule(limits, workgroup, team, first.subgroups) for stream in streams]


def reference(
    x: Array, projections: Sequence[tuple[Array, Array | None]], norm: Array | None, eps: float | None
) -> tuple[list[Array], list[Array]]:
    """Each projection in float64, and a list that holds the normalised x if there is one."""
    normalised = [] if eps is None else [RMS_NORM.reference(x, norm, eps)]
    rows = normalised[0] if normalised else x
    return [rows @ weight.T + (0 if bias is None else bias) for weight, bias in projections], normalised


def draw_input(draw: Draw) -> dict[str, Any]:
    """x, and perhaps its norm."""
    inner = draw.length("inner", 1500, huge=1 << 18)
    # Whole runs of a quantised type have a loop of their own.
    inner += -inner % draw.choice("inner_grain", (32, 256, 1))
    leading = (*draw.batch()[:1], draw.length("rows", 9)) if draw.flag("several_rows") else ()
    # A norm in a narrower type rounds its result, which the reference does not.
    normed = draw.flag("normed")
    return {
        "x": draw.tensor("x", (*leading, inner), ("f32",) if normed else FLOATS),
        "norm": draw.tensor("norm", (inner,)) if normed and draw.flag("weighted") else None,
        "eps": draw.choice("eps", (1e-6, 0.5)) if normed else None,
    }


def draw_projection(draw: Draw, name: str, cols: int, x: Input) -> tuple[Input, Input | None]:
    inner = x.shape[-1]
    weight = draw.tensor(name, (cols, inner), WEIGHTS, normal(max(1, inner) ** -0.5))
    return weight, draw.tensor(f"{name}_bias", (cols,)) if draw.flag(f"{name}_biased") else None
