"""Reads any matmul call of a graph as the arguments of `fused_matmul`, and makes that call."""

import math
from dataclasses import dataclass, fields

from shadegrad.core.view import View, dense_strides
from shadegrad.ops.fused.matmul import FUSED_MATMUL
from shadegrad.ops.matmul import LINEAR, MATMUL, OUT_PROD
from shadegrad.runtime.graph import Call, Graph, Value

MATMULS = tuple(op.name for op in (LINEAR, OUT_PROD, MATMUL, FUSED_MATMUL))


@dataclass(frozen=True)
class Terms:
    """The arguments of `fused_matmul`."""

    left: Value
    right: Value
    bias: Value | None = None
    residual: Value | None = None
    low_left: Value | None = None
    low_right: Value | None = None
    units: Value | None = None
    into: Value | None = None
    scale: float = 1.0
    low_scale: float = 1.0
    units_along: str = "rows"
    dtype: str = "f32"

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    def call(self, graph: Graph, like: Call) -> Call:
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        inputs = {name: value for name, value in given.items() if isinstance(value, Value)}
        options = {name: value for name, value in given.items() if isinstance(value, float | str)}
        return graph.call(like.target, FUSED_MATMUL, inputs, **options)


def transposed(value: Value) -> Value:
    return Value(value.storage, value.view.transpose(-2, -1))


def as_matrix(value: Value, shape: tuple[int, int] | None = None) -> Value | None:
    """With its leading axes as one, or in another shape of its size. None if that would take a copy."""
    view = value.view.reshape(shape or (math.prod(value.shape[:-1]), value.shape[-1]))
    return view and Value(value.storage, view)


def terms_of(call: Call) -> Terms | None:
    """None for another op, and for a batch of right operands. The result is dense, in the same order."""
    inputs = call.inputs
    if call.op is FUSED_MATMUL:
        return Terms(**inputs, **call.options)  # type: ignore[arg-type]
    if call.op is LINEAR:
        left, right = inputs["x"], transposed(inputs["weight"])
    elif call.op is OUT_PROD:
        left, right = transposed(inputs["b"]), inputs["a"]
    elif call.op is MATMUL and inputs["b"].view.ndim > 1:
        left, right = inputs["a"], inputs["b"]
    else:
        return None
    if math.prod(right.shape[:-2]) != 1 or not (left.view.size and right.view.size):
        return None
    rows, matrix = as_matrix(left), as_matrix(right)
    return rows and matrix and Terms(rows, matrix, inputs.get("bias"), dtype=str(call.outputs[0].dtype))


def is_all_of(value: Value, whole: Value) -> bool:
    """Whether it holds the elements of a dense value in their order, in any shape."""
    flat = value.view.reshape((value.view.size,))
    return (
        value.storage is whole.storage
        and value.dtype == whole.dtype
        and value.view.size == whole.view.size > 0
        and flat is not None
        and (flat.offset, flat.strides if flat.size > 1 else (1,)) == (whole.view.offset, (1,))
    )


def in_place_of(old: Value, new: Value) -> dict[Value, Value]:
    """For `replace`: two new storages whose elements lie in the same order."""
    view: View = new.view.restride(old.shape, dense_strides(old.shape))
    return {old: Value(new.storage, view)}
