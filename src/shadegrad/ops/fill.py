"""Tensors of one value, filled on the device."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shadegrad.core.arguments import as_shape
from shadegrad.core.cases import LAYOUTS, Case, Draw, Input
from shadegrad.core.dtypes import BOOL, CACHE_TYPES, F32, I32, PLAIN, Array, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, LimitError
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.copy import add_copy, whole_blocks
from shadegrad.ops.frames.elementwise import elementwise
from shadegrad.ops.promotion import scalar
from shadegrad.runtime import discovery
from shadegrad.runtime.device import Device
from shadegrad.runtime.host import as_array, check_blocks
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor, empty

_TYPES = (*PLAIN, *CACHE_TYPES)
_MOST_ELEMENTS = 1 << 40
"""Beyond any device. Much further on, even the list of buffers would exhaust the host."""


def zeros(
    shape: Any, dtype: Any = "f32", device: Device | str | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of zeros, which may be q8_0 or q4_0 too."""
    return _filled("zeros", shape, 0, dtype, device, requires_grad)


def ones(
    shape: Any, dtype: Any = "f32", device: Device | str | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of ones."""
    return _filled("ones", shape, 1, dtype, device, requires_grad)


def full(
    shape: Any,
    value: float,
    dtype: Any = "f32",
    device: Device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor whose every element is the number `value`."""
    return _filled("full", shape, value, dtype, device, requires_grad)


def zeros_like(
    x: Any, dtype: Any = None, device: Device | str | None = None, requires_grad: bool = False
) -> Tensor:
    """Zeros with the shape of `x`, and by default its type and device. A quantised `x` gives f32."""
    return _filled_like("zeros_like", x, 0, dtype, device, requires_grad)


def ones_like(
    x: Any, dtype: Any = None, device: Device | str | None = None, requires_grad: bool = False
) -> Tensor:
    """As `zeros_like`, with ones."""
    return _filled_like("ones_like", x, 1, dtype, device, requires_grad)


def full_like(
    x: Any, value: float, dtype: Any = None, device: Device | str | None = None, requires_grad: bool = False
) -> Tensor:
    """As `zeros_like`, with the number `value`."""
    return _filled_like("full_like", x, value, dtype, device, requires_grad)


def _filled_like(
    op: str, x: Any, value: float, dtype: Any, spec: Device | str | None, requires_grad: bool
) -> Tensor:
    if isinstance(x, Tensor):
        own, spec = F32 if x.dtype.quantized else x.dtype, x.device if spec is None else spec
    else:
        x = as_array(x, f"{op}: x")
        own = as_dtype(x.dtype)
    return _filled(op, x.shape, value, own if dtype is None else dtype, spec, requires_grad)


def _filled(
    op: str, shape: Any, value: float, dtype: Any, spec: Device | str | None, requires_grad: bool
) -> Tensor:
    return unwritten(op, shape, dtype, spec).fill_(value).requires_grad_(requires_grad)


def unwritten(op: str, shape: Any, dtype: Any, spec: Device | str | None) -> Tensor:
    """A new tensor from a user's arguments, for `op` to fill."""
    lengths, stored, device = as_shape(shape, op), as_dtype(dtype, op), discovery.device(spec)
    if min(lengths, default=0) < 0:
        raise ArgumentError(f"{op}: the shape is {lengths}; a length cannot be negative")
    if math.prod(lengths) > _MOST_ELEMENTS:
        raise LimitError(f"{op}: the shape is {lengths}; a tensor may have up to {_MOST_ELEMENTS} elements")
    if stored.quantized:
        check_blocks(lengths, stored, f"{op}: the tensor")
    return empty(device, lengths, stored)


def add_fill(planner: Planner, into: View, value: float) -> None:
    if into.dtype.quantized:
        words = whole_blocks("the destination", into)
        if value:
            add_fill(planner, source := planner.new(()), value)
            add_copy(planner, source, into)
            return
        into = words
    if into.dtype == I32 and isinstance(value, float) and not math.isfinite(value):
        raise ArgumentError(f"value is {value}, which does not fit i32; use a float type")
    params = {"value": scalar("value", bool(value) if into.dtype == BOOL else value, into.dtype, into.dtype)}
    planner.add(elementwise("fill.wgsl.j2", planner.limits, {}, {"result": into}, params=params))


class Fill(Op):
    name = "fill"
    numbers = ("value",)

    def run(self, inputs: Mapping[str, Any], **options: Any) -> Any:
        value = options.pop("value", inputs.get("value"))
        if not isinstance(value, int | float | np.integer | np.floating | np.bool_):
            raise ArgumentTypeError(f"fill: value is {type(value).__name__}; give a number, or use copy_")
        # Among the inputs, 0.0 and -0.0 get plans of their own.
        return super().run({**inputs, "value": value}, **options)

    def plan(self, planner: Planner, into: View, value: float) -> View:
        checks.typed("the tensor", into, _TYPES)
        add_fill(planner, into, value)
        return into

    def reference(self, into: Array, value: float) -> Array:
        return np.full_like(into, value)

    def cases(self) -> Iterator[Case]:
        yield Case(into=Input((4, 1024)), value=-2.5)
        yield Case(into=Input((5, 7), "f16", layout="offset"), value=0.1)
        yield Case(into=Input((3, 128), "q4_0"), value=0)

    def perf_cases(self) -> Iterator[Case]:
        yield Case(into=Input((512, 4096)), value=1.0)

    def draw(self, draw: Draw) -> Case:
        shape, dtype = draw.shape(), draw.choice("dtype", _TYPES)
        if dtype.quantized:
            into = Input((*shape[:-1], shape[-1] // dtype.block * dtype.block), str(dtype))
        else:
            into = Input(shape, str(dtype), layout=draw.choice("into_layout", LAYOUTS))
        return Case(into=into, value=draw.choice("value", (0, 1, -2.5)))


register(Fill())
