"""A gated unit, or its backward, straight to the f16 rows that tensor cores take."""

from collections.abc import Iterator
from typing import Any

from shadegrad.core.cases import Case, Draw, Input, normal
from shadegrad.core.dtypes import F32, Array
from shadegrad.core.integers import ceil_div, ceil_pow2
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, write
from shadegrad.core.limits import Limits
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View, merge_axes
from shadegrad.ops import checks, geglu, reglu, swiglu
from shadegrad.ops.frames import halves
from shadegrad.ops.frames.halves import add_halves, new_halves
from shadegrad.ops.fused.halves import rounded_in_place_of
from shadegrad.runtime.graph import Call, Graph
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.passes.fusion import fusion

_OPS = {
    op.name: op
    for op in (
        swiglu.SWIGLU,
        swiglu.BACKWARD,
        swiglu.OAI,
        swiglu.OAI_BACKWARD,
        geglu.GEGLU,
        geglu.BACKWARD,
        reglu.REGLU,
        reglu.BACKWARD,
    )
}


def _room(limits: Limits) -> tuple[int, int]:
    """The widest workgroup to use, and how many vectors each of its lanes can keep without spilling."""
    if not limits.is_tight:
        return 512, 16
    # Apple's and Adreno's lanes get fewer registers in a wide workgroup. Intel's narrow subgroups do not.
    return 1024, 8 if limits.subgroup_size <= 16 else 4


class GatedHalves(Op):
    """The values and the units of each result of the op `of`, whose arguments it takes."""

    name = "gated_halves"
    schedules = SCHEDULES

    def plan(self, planner: Planner, of: str, **arguments: Any) -> list[View]:
        op, limits = _OPS[checks.one_of("of", of, list(_OPS))], planner.limits
        inputs = {name: arguments.pop(name) for name in op.tensors}
        shape = inputs["gate"].shape
        for name, view in inputs.items():
            checks.typed(name, view, (F32,))
            checks.with_axes(name, view, 1, "[..., columns]")
            checks.shaped(name, view, shape, "the shape of gate")
        # A workgroup keeps a row in registers until it knows the peak, as a second pass would miss the cache.
        widest, room = _room(limits)
        workgroup = min(max(64, ceil_pow2(ceil_div(shape[-1], 16))), widest, limits.invocations)
        vectors = max(4, ceil_div(shape[-1], 4 * workgroup))
        if vectors * len(op.results) > room or not shape[-1]:
            plain = op.plan(planner, **inputs, **arguments)
            return [view for each in plain for view in add_halves(planner, each)]

        results = [view for _ in op.results for view in new_halves(planner, shape)]
        views = [view.pad(2) for view in merge_axes([*inputs.values(), *results], keep=1)]
        operands = {name: read(views.pop(0), "... rows cols", vector=True) for name in inputs}
        for name in op.results:
            operands[name] = write(views.pop(0), "... rows cols", vector=True)
            operands[f"{name}_units"] = write(views.pop(0).index((..., 0)), "... rows")
        shuffled = min(limits.subgroup_size, 32) if planner.use_subgroups() else 1
        constants, params = op.unit.settings(**arguments)
        kernel = Kernel(
            "fused/gated_halves.wgsl.j2",
            Tiling(workgroup, {"rows": 1}, {"exchange": ("vec2<f32>", workgroup // shuffled)}),
            operands,
            Reduction("cols", lambda _: 16),
            constants={"unit": op.unit.name, "vectors": vectors, "shuffled": shuffled, **constants},
            params=params,
            flops=16 * len(op.results) * inputs["gate"].size,
            subgroups=shuffled > 1,
        )
        planner.add(kernel)
        return results

    def reference(self, of: str, **arguments: Any) -> list[Array]:
        results = _OPS[of].reference(**arguments)
        plain = results if isinstance(results, tuple) else [results]
        return [part for each in plain for part in halves.reference(each)]

    def _case(self, of: str, shape: tuple[int, ...]) -> Case:
        op = _OPS[of]
        return Case(**dict.fromkeys(op.tensors, Input(shape, fill=normal(2))), of=of, **op.unit.forms[0])

    def cases(self) -> Iterator[Case]:
        yield self._case("swiglu_backward", (2, 3, 600))
        yield self._case("geglu", (5, 67))

    def perf_cases(self) -> Iterator[Case]:
        return (self._case(of, (512, 14336)) for of in _OPS)

    def draw(self, draw: Draw) -> Case:
        of, shape = draw.choice("of", list(_OPS)), draw.shape()
        if draw.flag("long"):
            shape = draw.length("few_rows", 3, huge=1 << 8), draw.length("many_cols", 40000, huge=1 << 20)
        inputs = {name: draw.tensor(name, shape, (F32,), normal(2)) for name in _OPS[of].tensors}
        return Case(**inputs, of=of, **draw.choice(f"{of}_form", _OPS[of].unit.forms))


GATED_HALVES = register(GatedHalves())


@fusion("to_halves", phase=2)
def gated_halves(graph: Graph, rounding: Call) -> bool:
    call = graph.producer(rounding.inputs["x"])
    if not (call and _OPS.get(call.op.name) is call.op and all(v.dtype == F32 for v in call.inputs.values())):
        return False
    return rounded_in_place_of(graph, call, GATED_HALVES, of=call.op.name)
