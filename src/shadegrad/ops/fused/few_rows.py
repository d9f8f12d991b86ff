"""The patterns that put `linear_gated` and `linear_group` in the place of `linear` calls on a few rows."""

import math

from shadegrad.core.view import merge_axes
from shadegrad.ops.frames.matmul_streams import PACKING_STREAM
from shadegrad.ops.frames.norm_pack import NORM_PACK
from shadegrad.ops.fused.linear_gated import LINEAR_GATED, UNITS
from shadegrad.ops.fused.linear_group import LINEAR_GROUP, MOST_WEIGHTS
from shadegrad.ops.matmul import LINEAR
from shadegrad.ops.norm import RMS_NORM
from shadegrad.runtime.graph import Call, Graph, Value
from shadegrad.runtime.passes.fusion import fusion
from shadegrad.runtime.passes.rewriting import replace

_STREAMS = ("matmul/stream.wgsl.j2", f"matmul/{PACKING_STREAM}.wgsl.j2")
_MOST_READERS = 64
"""Of one input, that are looked at for siblings. It keeps the pass linear."""
_MOST_ROWS = 8
"""A stream over more rows than this is a transposed matmul, in which x is read as the weight."""


def _streams(call: Call) -> bool:
    """Whether it is a `linear` of a few rows by one matrix, which fills the device without split-K."""
    if call.op is not LINEAR or call.inputs["weight"].view.ndim != 2:
        return False
    few = 0 < math.prod(call.inputs["x"].shape[:-1]) <= _MOST_ROWS
    return few and any(stage.shader.template in _STREAMS for stage in call.plan.stages[-1:])


def _are_siblings(first: Call, second: Call) -> bool:
    """Quantised types may differ, as their loops suit the same teams and the same packed x."""
    if not (_streams(first) and _streams(second)):
        return False
    types = [call.inputs["weight"].dtype for call in (first, second)]
    alike = types[0] == types[1] or all(each.quantized for each in types)
    same_settings = (first.target, first.scope) == (second.target, second.scope)
    return alike and same_settings and first.inputs["x"] == second.inputs["x"]


def _projection(call: Call, weight: str, bias: str) -> dict[str, Value | None]:
    return {"x": call.inputs["x"], weight: call.inputs["weight"], bias: call.inputs.get("bias")}


@fusion(*UNITS, phase=0)
def gate_in_epilogue(graph: Graph, unit: Call) -> bool:
    gate, up = (graph.producer(unit.inputs[name]) for name in ("gate", "up"))
    if not (gate and up and _are_siblings(gate, up)):
        return False
    if (gate.outputs[0], up.outputs[0]) != (unit.inputs["gate"], unit.inputs["up"]):
        return False
    inputs = _projection(gate, "gate", "gate_bias") | _projection(up, "up", "up_bias")
    fused = graph.call(gate.target, LINEAR_GATED, inputs, unit=unit.op.name, **unit.options)
    return replace(graph, [gate, up, unit], [fused], {unit.outputs[0]: fused.outputs[0]})


@fusion("linear", phase=1)
def group_siblings(graph: Graph, first: Call) -> bool:
    if not _streams(first):
        return False
    later = [call for call in graph.readers(first.inputs["x"]) if call.order > first.order][:_MOST_READERS]
    group = [first, *(call for call in later if _are_siblings(first, call))][:MOST_WEIGHTS]
    # The last of three may depend on the others, or have a result that must stay where it is.
    while len(group) > 1:
        inputs: dict[str, Value | None] = {}
        for n, call in enumerate(group):
            inputs |= _projection(call, f"weight{n}", f"bias{n}")
        fused = graph.call(first.target, LINEAR_GROUP, inputs)
        results = {call.outputs[0]: result for call, result in zip(group, fused.outputs, strict=True)}
        if replace(graph, group, [fused], results):
            return True
        group.pop()
    return False


@fusion("linear", "linear_group", "linear_gated", phase=2)
def pack_in_norm(graph: Graph, call: Call) -> bool:
    """Where the rows are rounded to 8 bits, the norm that makes them does that too."""
    x = call.inputs["x"]
    norm = graph.producer(x)
    if not (norm and norm.op is RMS_NORM) or "eps" in call.options:
        return False
    source, y = norm.inputs["x"], norm.outputs[0]
    rows = source.view.reshape(x.shape) if x.view.size == y.view.size else None
    if rows is None or x.shape[-1] != y.shape[-1] or merge_axes([x.view]) != merge_axes([y.view]):
        return False
    if call.op is LINEAR and not _streams(call):
        return False
    op, inputs = call.op, dict[str, Value | None](call.inputs)
    if op is LINEAR:
        op, inputs = LINEAR_GROUP, _projection(call, "weight0", "bias0")
    inputs |= {"x": Value(source.storage, rows), "norm": norm.inputs.get("weight")}
    fused = graph.call(call.target, op, inputs, eps=norm.options.get("eps", 1e-6), **call.options)
    *_, normalised = fused.outputs
    as_y = normalised.view.reshape(y.shape)
    if as_y is None or fused.plan.stages[0].shader.template != NORM_PACK:
        return False
    # A group's results share one storage, which moves as a whole.
    was, now = (call.outputs[0], fused.outputs[0]) if call.op is LINEAR else (call.made[0], fused.made[0])
    return replace(graph, [norm, call], [fused], {y: Value(normalised.storage, as_y), was: now})
