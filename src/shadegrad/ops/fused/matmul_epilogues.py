"""The patterns that move a scale, a sum or an adapter's update into the matmul before it."""

from dataclasses import replace
from typing import NamedTuple

from shadegrad.core.dtypes import F32, F32_MAX, FLOATS
from shadegrad.core.view import dense_strides
from shadegrad.ops.frames.matmul_schedules import MOST_THIN_ROWS
from shadegrad.ops.fused.lifetimes import may_wait
from shadegrad.ops.fused.matmul_calls import Terms, as_matrix, is_all_of, terms_of
from shadegrad.runtime.graph import Call, Graph, Value
from shadegrad.runtime.passes.fusion import fusion
from shadegrad.runtime.passes.rewriting import replace as rewrite

_LEAST_NORMAL = 2.0**-126
"""Devices may flush a smaller f32 to zero."""


class _Source(NamedTuple):
    """The matmul behind an operand of an elementwise call."""

    call: Call
    terms: Terms
    order: list[int]
    """The operand's axes as they lie in memory. Attention, for one, takes heads before tokens."""

    def beside(self, other: Value, reader: Call) -> Value | None:
        """Another operand of the reader, as a matrix like the matmul's result."""
        view = other.view.broadcast(reader.outputs[0].shape).permute(self.order)
        return as_matrix(Value(other.storage, view), self.terms.shape)


def _source(graph: Graph, reader: Call, value: Value) -> _Source | None:
    """If `reader` alone takes a matmul's whole result as `value`, for a result of that shape and type."""
    call, result, view = graph.producer(value), reader.outputs[0], value.view
    if not (
        call and (result.shape, result.dtype) == (value.shape, value.dtype) and (terms := terms_of(call))
    ):
        return None
    order = list(range(view.ndim))
    if not is_all_of(value, call.made[0]):
        order[:-1] = sorted(order[:-1], key=lambda axis: (view.shape[axis] > 1, -view.strides[axis]))
    whole = is_all_of(Value(value.storage, view.permute(order)), call.made[0])
    if whole and graph.readers(value) == [reader] and may_wait(graph, call, reader):
        return _Source(call, terms, order)
    return None


def _fuse(graph: Graph, sources: list[_Source], reader: Call, terms: Terms) -> bool:
    fused, order, results = terms.call(graph, sources[0].call), sources[0].order, {}
    for was, now in zip(reader.made, fused.made, strict=True):
        strides = dense_strides(was.view.permute(order).shape)
        view = now.view.restride(was.shape, [strides[order.index(axis)] for axis in range(len(order))])
        results[was] = Value(now.storage, view)
    return rewrite(graph, [*(each.call for each in sources), reader], [fused], results)


@fusion("mul")
def scale(graph: Graph, mul: Call) -> bool:
    if len(mul.inputs) != 1:
        return False
    (value,), (factor,) = mul.inputs.values(), mul.options.values()
    if not (source := _source(graph, mul, value)) or source.terms.residual:
        return False
    both = source.terms.scale * float(factor)
    # A low-rank term that takes a pass of its own is multiplied by both scales at once.
    fits = all(_LEAST_NORMAL <= abs(each) <= F32_MAX for each in (both, both * source.terms.low_scale))
    return fits and _fuse(graph, [source], mul, replace(source.terms, scale=both))


@fusion("add")
def low_rank(graph: Graph, add: Call) -> bool:
    """x @ w + t @ b, where t has few columns. One of the two may have a residual already."""
    sources = [each for value in add.inputs.values() if (each := _source(graph, add, value))]
    if len(sources) < 2 or sources[0].call is sources[1].call or sources[0].order != sources[1].order:
        return False
    # One call has one precision and one schedule.
    if sources[0].call.target != sources[1].call.target:
        return False
    sources.sort(key=lambda each: -each.terms.left.shape[1])
    base, low = (each.terms for each in sources)
    if (
        low.left.shape[1] > MOST_THIN_ROWS
        or (low.shape, base.dtype, base.scale) != (base.shape, F32, 1)
        or not (low.left.dtype in FLOATS and low.right.dtype in FLOATS)
        or (low.bias or low.low_left or base.low_left or (low.residual and base.residual))
    ):
        return False
    terms = replace(
        base,
        low_left=low.left,
        low_right=low.right,
        low_scale=low.scale,
        residual=base.residual or low.residual,
    )
    return _fuse(graph, sources, add, terms)


@fusion("add")
def residual(graph: Graph, add: Call) -> bool:
    if len(add.inputs) != 2:
        return False
    a, b = add.inputs.values()
    found = [(each, other) for mine, other in ((a, b), (b, a)) if (each := _source(graph, add, mine))]
    # The later matmul is the one that has to wait less.
    for source, other in sorted(found, key=lambda pair: -pair[0].call.order):
        added = other.dtype in FLOATS and not source.terms.residual and source.beside(other, add)
        if added and _fuse(graph, [source], add, replace(source.terms, residual=added)):
            return True
    return False


@fusion("accumulate", phase=1)
def gradient_sum(graph: Graph, accumulate: Call) -> bool:
    """It comes after phase 0, which has fused the adds that would otherwise lie between these two calls."""
    into = accumulate.inputs["into"]
    if into.dtype != F32 or not (source := _source(graph, accumulate, accumulate.inputs["source"])):
        return False
    place = source.beside(into, accumulate)
    return place is not None and _fuse(graph, [source], accumulate, replace(source.terms, into=place))
