"""The patterns that move a scale, a sum or an adapter's update into the matmul before it."""

from dataclasses import replace

from shadegrad.core.dtypes import F32, F32_MAX, FLOATS
from shadegrad.ops.frames.matmul_schedules import MOST_THIN_ROWS
from shadegrad.ops.fused.lifetimes import may_wait
from shadegrad.ops.fused.matmul_calls import Terms, as_matrix, in_place_of, is_all_of, terms_of
from shadegrad.runtime.graph import Call, Graph, Value
from shadegrad.runtime.passes.fusion import fusion
from shadegrad.runtime.passes.rewriting import replace as rewrite


def _matmul_behind(graph: Graph, reader: Call, value: Value) -> tuple[Call, Terms] | None:
    """The matmul whose whole result `reader` alone takes as `value`, for a result of that shape and type."""
    call, result = graph.producer(value), reader.outputs[0]
    if not call or (result.shape, result.dtype) != (value.shape, value.dtype):
        return None
    terms = terms_of(call)
    if terms and is_all_of(value, call.made[0]) and graph.readers(value) == [reader]:
        return (call, terms) if may_wait(graph, call, reader) else None
    return None


def _fuse(graph: Graph, old: list[Call], terms: Terms) -> bool:
    fused = terms.call(graph, old[0])
    return rewrite(graph, old, [fused], {} if terms.into else in_place_of(old[-1].made[0], fused.made[0]))


@fusion("mul")
def scale(graph: Graph, mul: Call) -> bool:
    if len(mul.inputs) != 1:
        return False
    (value,), (factor,) = mul.inputs.values(), mul.options.values()
    if not (found := _matmul_behind(graph, mul, value)):
        return False
    call, terms = found
    both = terms.scale * float(factor)
    in_range = 1 / F32_MAX < abs(both) < F32_MAX
    return in_range and not terms.residual and _fuse(graph, [call, mul], replace(terms, scale=both))


@fusion("add")
def low_rank(graph: Graph, add: Call) -> bool:
    """x @ w + t @ b, where t has few columns. One of the two may have a residual already."""
    found = [each for value in add.inputs.values() if (each := _matmul_behind(graph, add, value))]
    if len(found) < 2:
        return False
    (low_call, low), (call, terms) = sorted(found, key=lambda each: each[1].left.shape[1])
    if (
        low.left.shape[1] > MOST_THIN_ROWS
        or low_call is call
        or (low.shape, terms.dtype, terms.scale) != (terms.shape, F32, 1)
        or not (low.left.dtype in FLOATS and low.right.dtype in FLOATS)
        or (low.bias or low.low_left or terms.low_left or (low.residual and terms.residual))
    ):
        return False
    terms = replace(
        terms,
        low_left=low.left,
        low_right=low.right,
        low_scale=low.scale,
        residual=terms.residual or low.residual,
    )
    return _fuse(graph, [call, low_call, add], terms)


@fusion("add")
def residual(graph: Graph, add: Call) -> bool:
    if len(add.inputs) != 2:
        return False
    a, b = add.inputs.values()
    found = [(*each, other) for mine, other in ((a, b), (b, a)) if (each := _matmul_behind(graph, add, mine))]
    # The later matmul is the one that has to wait less.
    for call, terms, other in sorted(found, key=lambda each: -each[0].order):
        spread = Value(other.storage, other.view.broadcast(add.outputs[0].shape))
        added = other.dtype in FLOATS and not terms.residual and as_matrix(spread, terms.shape)
        if added and _fuse(graph, [call, add], replace(terms, residual=added)):
            return True
    return False


@fusion("accumulate", phase=1)
def gradient_sum(graph: Graph, accumulate: Call) -> bool:
    """By this phase the sum of the input's gradients, which would lie between the two calls, has moved on."""
    into, source = accumulate.inputs["into"], accumulate.inputs["source"]
    if into.dtype != F32 or not (found := _matmul_behind(graph, accumulate, source)):
        return False
    call, terms = found
    place = as_matrix(into, terms.shape)
    return place is not None and _fuse(graph, [call, accumulate], replace(terms, into=place))
