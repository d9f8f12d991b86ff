"""The rounding of activations to f16, done once for all the matmuls that read them."""

from collections.abc import Iterator
from dataclasses import replace

from shadegrad.core.cases import Case, Draw, Input, normal
from shadegrad.core.dtypes import F32, Array
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames import halves
from shadegrad.ops.frames.halves import Halves, add_halves
from shadegrad.ops.frames.matmul_schedules import MOST_THIN_ROWS
from shadegrad.ops.fused.matmul_calls import MATMULS, Terms, in_place_of, is_all_of, terms_of, transposed
from shadegrad.runtime.graph import Call, Graph, Value
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.passes.fusion import fusion
from shadegrad.runtime.passes.rewriting import replace as rewrite

_NEAR = 32
"""While other calls still need x itself, only the matmuls within this many calls share its rounded copy."""


class ToHalves(Op):
    """Each row as f16 values, and the power of two that they count in."""

    name = "to_halves"
    schedules = SCHEDULES

    def plan(self, planner: Planner, x: View) -> Halves:
        checks.typed("x", x)
        checks.with_axes("x", x, 1, "[..., columns]")
        return add_halves(planner, x)

    def reference(self, x: Array) -> tuple[Array, Array]:
        return halves.reference(x)

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((70, 96), fill=normal(1e-20)))

    def perf_cases(self) -> Iterator[Case]:
        yield Case(x=Input((512, 4096)))

    def draw(self, draw: Draw) -> Case:
        return Case(x=draw.tensor("x", draw.shape()))


TO_HALVES = register(ToHalves())


def _rounds(call: Call, left: Value) -> bool:
    """Whether its plan rounds these activations. A matmul that is done transposed rounds its other side."""
    slots = {slot for slot, each in enumerate(call.inputs.values()) if each.storage is left.storage}
    return not left.dtype.quantized and any(
        stage.kernel.template == halves.TEMPLATE and stage.kernel.operands["x"].view.slot in slots
        for stage in call.plan.stages
    )


def _on_halves(call: Call, x: Value, rounding: Call) -> Terms | None:
    """The same matmul on the results of `rounding`, if it would round x itself or is an adapter's."""
    terms = terms_of(call)
    may_round = call.target.precision == "fast" and call.target.schedule in (None, "matrix")
    if not terms or terms.units or not may_round:
        return None
    values, per_row = rounding.outputs
    units = Value(per_row.storage, per_row.view.index((..., 0)))
    rows, cols = terms.shape
    thin_right = cols <= MOST_THIN_ROWS and terms.right.dtype == F32
    if terms.left == x and (thin_right or _rounds(call, x)):
        return replace(terms, left=values, units=units)
    # The gradients of an adapter's matrices are sums over the rows of x.
    if terms.left == transposed(x) and thin_right:
        return replace(terms, left=transposed(values), units=units, units_along="inner")
    if terms.right == x and rows <= MOST_THIN_ROWS and terms.left.dtype == F32:
        return replace(terms, right=values, units=units, units_along="inner")
    return None


def _summed_rows(call: Call) -> Value | None:
    """The activations over whose rows it sums an adapter's gradient, if tensor cores are in use."""
    terms, (limits, precision, schedule, *_) = terms_of(call), call.target
    on_tensor_cores = "matrices" in limits.features and (
        schedule == "matrix" or not (schedule or limits.software)
    )
    if not (
        terms and precision == "fast" and on_tensor_cores and terms.left.dtype == terms.right.dtype == F32
    ):
        return None
    x = transposed(terms.left) if terms.shape[0] > terms.shape[1] else terms.right
    wide = min(terms.shape) <= MOST_THIN_ROWS < x.shape[1]
    return x if wide and x.shape[0] > 8 and x.view.aligned(8) else None


def _to_round(graph: Graph, call: Call) -> Value | None:
    """An adapter that is trained reads rounded rows with or without a base matmul beside it.

    The second run of `recompute` leaves out some of those, and must give the same bits.
    """
    if not (terms := terms_of(call)):
        return None
    x = terms.left
    trained = terms.shape[1] <= MOST_THIN_ROWS and x in map(_summed_rows, graph.readers(x))
    return x if trained or _rounds(call, x) else _summed_rows(call)


@fusion(*MATMULS, phase=2)
def shared_rounding(graph: Graph, matmul: Call) -> bool:
    """Where only matmuls read x, the backward pass then keeps the f16 copy in its place."""
    x = _to_round(graph, matmul)
    if x is None or (graph.writers(x.storage) and not graph.producer(x)):
        return False
    rounding, at = graph.call(matmul.target, TO_HALVES, {"x": x}), graph.position(matmul)
    found = {call: _on_halves(call, x, rounding) for call in graph.readers(x)}
    far = [call for call in found if graph.position(call) > at + _NEAR]
    outlives = not graph.is_temporary(x.storage) or any(found[call] is None for call in far)
    # All are planned first, since one that passes a limit must not leave the graph half rewritten.
    fused = {
        call: each.call(graph, call)
        for call, each in found.items()
        if each and graph.position(call) >= at - _NEAR and not (outlives and call in far)
    }
    first = [rounding]
    for call, new in fused.items():
        if rewrite(graph, [call], [*first, new], in_place_of(call.made[0], new.made[0]) if new.made else {}):
            first = []
    return not first


def rounded_in_place_of(graph: Graph, call: Call, op: Op, **options: object) -> bool:
    """Puts in `op`, which gives each result of `call` as f16 rows and units, if that is all that is read."""
    roundings = []
    for result in call.outputs:
        readers = graph.readers(result)
        if len(readers) != 1 or readers[0].op is not TO_HALVES:
            return False
        x = readers[0].inputs["x"]
        if not (is_all_of(x, result) and x.shape[-1:] == result.shape[-1:]):
            return False
        roundings += readers
    fused = graph.call(call.target, op, call.inputs, **call.options, **options)
    results: dict[Value, Value] = {}
    for was, now in zip([value for each in roundings for value in each.outputs], fused.outputs, strict=True):
        results |= in_place_of(was, now)
    return rewrite(graph, [call, *roundings], [fused], results)
