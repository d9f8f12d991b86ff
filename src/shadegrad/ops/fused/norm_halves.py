"""RMS normalisation straight to the f16 rows that tensor cores take."""

from collections.abc import Iterator

from shadegrad.core.cases import Case, Draw, Input
from shadegrad.core.dtypes import Array
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops.frames import halves
from shadegrad.ops.frames.halves import Halves, new_halves
from shadegrad.ops.frames.rows import Rows
from shadegrad.ops.fused.halves import rounded_in_place_of
from shadegrad.ops.norm import RMS_NORM, norm_parameters, uneven_rows
from shadegrad.runtime.graph import Call, Graph
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.passes.fusion import fusion

_MARGIN = 1.1
"""A row's peak is often 1 to within rounding. This keeps such a row's unit from depending on the last bit."""
_LEAST_PEAK = 2.0**-80
"""A compiler may multiply 1 / rms by 1 / unit first, and in a row of zeros that must not overflow."""


class RmsNormHalves(Op):
    name = "rms_norm_halves"
    schedules = SCHEDULES

    def plan(self, planner: Planner, x: View, weight: View | None = None, eps: float = 1e-6) -> Halves:
        params, result = norm_parameters(x, weight, eps), new_halves(planner, x.shape)
        Rows(
            "rms_norm.wgsl.j2",
            x.shape,
            {"x": x, "weight": weight} if weight else {"x": x},
            {"y": result.values},
            row_outputs={"units": result.units},
            constants={"to_halves": True},
            params={**params, "margin": _MARGIN, "least_peak": _LEAST_PEAK},
            flops=8,
        ).add_to(planner)
        return result

    def reference(self, x: Array, weight: Array | None = None, eps: float = 1e-6) -> tuple[Array, Array]:
        return halves.reference(RMS_NORM.reference(x, weight, eps), _MARGIN, _LEAST_PEAK)

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((10, 128), fill=uneven_rows, note="uneven"), weight=Input((128,)))

    def perf_cases(self) -> Iterator[Case]:
        yield Case(x=Input((512, 4096)), weight=Input((4096,)))

    def draw(self, draw: Draw) -> Case:
        return RMS_NORM.draw(draw)


RMS_NORM_HALVES = register(RmsNormHalves())


@fusion("to_halves", phase=2)
def norm_halves(graph: Graph, rounding: Call) -> bool:
    norm = graph.producer(rounding.inputs["x"])
    return bool(norm and norm.op is RMS_NORM and rounded_in_place_of(graph, norm, RMS_NORM_HALVES))
