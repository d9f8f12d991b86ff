"""RMS normalisation, or its backward, with the addition to the residual stream that follows it."""

from collections.abc import Iterator
from typing import Any

from shadegrad.core.cases import Case, Draw, Input
from shadegrad.core.dtypes import FLOATS, Array
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.fused.lifetimes import may_wait
from shadegrad.ops.norm import BACKWARD, RMS_NORM, RmsNorm, RmsNormBackward
from shadegrad.runtime.graph import Call, Graph
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.passes.fusion import fusion
from shadegrad.runtime.passes.rewriting import replace


class WithResidual(Op):
    """The op's results, with `residual` added to the first."""

    schedules = SCHEDULES

    def __init__(self, op: RmsNorm | RmsNormBackward) -> None:
        self._op, self.name = op, f"{op.name}_add"

    def plan(self, planner: Planner, residual: View, x: View, **arguments: Any) -> Any:
        checks.typed("residual", residual)
        checks.shaped("residual", residual, x.shape, "the shape of x")
        return self._op.plan(planner, x=x, residual=residual, **arguments)

    def reference(self, residual: Array, **arguments: Any) -> Any:
        results = self._op.reference(**arguments)
        return (results[0] + residual, *results[1:]) if isinstance(results, tuple) else results + residual

    def cases(self) -> Iterator[Case]:
        case = next(self._op.cases())
        yield Case(**case.inputs, **case.options, residual=case.inputs["x"])

    def perf_cases(self) -> Iterator[Case]:
        rows = Input((512, 4096))
        yield Case(**dict.fromkeys(self._op.tensors, rows), weight=Input((4096,)), residual=rows)

    def draw(self, draw: Draw) -> Case:
        case = self._op.draw(draw)
        return Case(**case.inputs, **case.options, residual=draw.tensor("residual", case.inputs["x"].shape))


_FUSED: dict[object, Op] = {op: register(WithResidual(op)) for op in (RMS_NORM, BACKWARD)}


@fusion("add")
def norm_residual(graph: Graph, add: Call) -> bool:
    if len(add.inputs) != 2:
        return False
    (a, b), result = add.inputs.values(), add.outputs[0]
    for value, other in ((a, b), (b, a)):
        norm = graph.producer(value)
        if not (norm and norm.op in _FUSED and value == norm.outputs[0] and value.view == result.view):
            continue
        if other.shape == value.shape and other.dtype in FLOATS and may_wait(graph, norm, add):
            fused = graph.call(
                norm.target, _FUSED[norm.op], {**norm.inputs, "residual": other}, **norm.options
            )
            pairs = zip([result, *norm.outputs[1:]], fused.outputs, strict=True)
            if replace(graph, [norm, add], [fused], {was: now for was, now in pairs if was}):
                return True
    return False
