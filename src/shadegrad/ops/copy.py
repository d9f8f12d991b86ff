"""Copies and casts between any two views, quantising on the device where the destination asks for it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import LAYOUTS, Case, Draw, Input, normal
from shadegrad.core.dtypes import BOOL, CACHE_TYPES, DTYPES, F32, I32, PLAIN, RAW16, Array, DType, as_dtype
from shadegrad.core.errors import ArgumentError
from shadegrad.core.kernel import Kernel, Tiling, read, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View, merge_axes
from shadegrad.ops import checks
from shadegrad.ops.frames.elementwise import blockwise, elementwise
from shadegrad.runtime.host import check_blocks
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_BUS_LANES, _BUS_DEPTH = 128, 4
_BUS_TILE = 1 << 18
"""1 MiB. A workgroup has 8 KiB in flight, so a dozen fill the bus, and leave the cores to a matmul."""
_BUS_WORK = 256
"""A GPU does about this many FLOPs, without tensor cores, in the time that a byte takes over PCIe."""


def whole_blocks(name: str, view: View) -> View:
    """A quantised view as raw words."""
    raw = view.raw()
    if raw is None:
        raise ArgumentError(
            f"{name} cuts through {view.dtype} blocks; its last axis must be contiguous, "
            f"and start and end on multiples of {view.dtype.block}"
        )
    return raw


def add_copy(planner: Planner, source: View, result: View) -> None:
    if result.size == 0:
        return
    source = source.broadcast(result.shape)
    if result.dtype.quantized:
        words = whole_blocks("the destination", result)
        same = source.raw() if source.dtype == result.dtype else None
        if same is None:
            planner.add(_quantize(source, words, result.dtype))
            return
        source, result = same, words
    elif source.dtype == result.dtype and result.dtype.block_bytes == 2:
        # As bits, so that no driver flushes a subnormal or changes a NaN.
        source, result = source._replace(dtype=RAW16), result._replace(dtype=RAW16)
    planner.add(elementwise("copy.wgsl.j2", planner.limits, {"source": source}, {"result": result}))


def _quantize(source: View, words: View, dtype: DType) -> Kernel:
    if dtype not in CACHE_TYPES:
        raise ArgumentError(
            f"the device quantises to {' and '.join(CACHE_TYPES)}, not {dtype}; use shadegrad.quantize"
        )
    divisor = 127.0 if dtype.bits == 8 else -8.0
    return blockwise(
        "quantize.wgsl.j2", source, words, dtype.block, {"bits": dtype.bits}, {"divisor": divisor}
    )


def reshaped(planner: Planner, view: View, shape: Shape) -> View:
    """A view in another shape, through a copy if its strides call for one."""
    result = view.reshape(shape) or COPY.plan(planner, view).reshape(shape)
    assert result is not None
    return result


class Copy(Op):
    name = "copy"
    aliases = ("CPY", "CONT", "DUP", "REPEAT", "SET", "astype")
    saves = {"source": ()}

    def plan(
        self, planner: Planner, source: View, into: View | None = None, dtype: str | None = None
    ) -> View:
        if into:
            while source.ndim > into.ndim and source.shape[0] == 1:
                source = source.index(0)
            checks.broadcasts("the source", source, into.shape, "the destination")
        else:
            # Quantising again would change the values of a view that cuts through blocks.
            kept = F32 if source.dtype.quantized and source.raw() is None else source.dtype
            stored = as_dtype(dtype) if dtype else kept
            if stored.quantized:
                check_blocks(source.shape, stored, "the tensor")
            into = planner.new(source.shape, stored)
        add_copy(planner, source, into)
        return into

    def reference(self, source: Array, into: Array | None = None, dtype: str | None = None) -> Array:
        like = source if into is None else into
        stored = as_dtype(dtype or like.dtype)
        values = np.broadcast_to(source, like.shape)
        return values.astype(stored.numpy) if stored in (I32, BOOL) else values

    def gradient(self, grad: Tensor, **_: Any) -> dict[str, Tensor]:
        return {"source": grad}

    def cases(self) -> Iterator[Case]:
        for dtype in map(str, (*PLAIN, *CACHE_TYPES)):
            yield Case(source=Input((3, 64), fill=normal(9)), dtype=dtype)
            yield Case(source=Input((5, 33), dtype, normal(9), "offset"), dtype="f32")
        for dtype in ("f16", "bool"):
            yield Case(source=Input((7,), fill=normal(9)), into=Input((5, 7), dtype, layout="offset"))
        yield Case(source=Input((2, 65, 70), "f16", layout="transposed"))
        for dtype in ("q4_0", "mxfp4"):
            yield Case(source=Input((4, 96), dtype))

    def grad_cases(self) -> Iterator[Case]:
        yield Case(source=Input((3, 8), "f16"), dtype="f32")

    def perf_cases(self) -> Iterator[Case]:
        for dtype in ("f32", "f16", "q8_0"):
            yield Case(source=Input((512, 4096)), dtype=dtype)

    def draw(self, draw: Draw) -> Case:
        shape = draw.shape()
        dtype: Any = draw.choice("dtype", (*PLAIN, *CACHE_TYPES))
        if dtype.quantized:
            # Coarser types often fall exactly between two codes, where a GPU's division decides.
            return Case(
                source=draw.tensor("source", (*shape[:-1], shape[-1] // 32 * 32), [F32]), dtype=str(dtype)
            )
        if draw.flag("in_place"):
            source = draw.tensor("source", draw.broadcast("source", shape), list(DTYPES), normal(9))
            return Case(
                source=source, into=Input(shape, str(dtype), layout=draw.choice("into_layout", LAYOUTS))
            )
        return Case(source=draw.tensor("source", shape, list(DTYPES), normal(9)), dtype=str(dtype))


class Transfer(Op):
    """A copy to or from host memory, on few enough workgroups to run beside other work."""

    name = "transfer"

    def plan(self, planner: Planner, source: View, to_host: bool = False) -> View:
        """Without host memory, the copy stays on the device."""
        checks.typed("source", source, [F32])
        host = checks.flag("to_host", to_host) and "host_memory" in planner.limits.features
        result = planner.new(source.shape, F32, host=host)
        if result.size:
            loaded, stored = (view.pad(1) for view in merge_axes([source, result]))
            operands = {
                "source": read(loaded, "... items", vector=True),
                "result": write(stored, "... items", vector=True),
            }
            # A tile cannot be cut, so one must fit the work budget.
            work = min(_BUS_WORK, planner.limits.work // (4 * F32.nbytes(_BUS_TILE))) * F32.nbytes(
                result.size
            )
            tiling = Tiling(_BUS_LANES, {"items": _BUS_TILE})
            planner.add(
                Kernel("transfer.wgsl.j2", tiling, operands, constants={"DEPTH": _BUS_DEPTH}, flops=work)
            )
        return result

    def reference(self, source: Array, to_host: bool = False) -> Array:
        return source

    def cases(self) -> Iterator[Case]:
        yield Case(source=Input((3, _BUS_TILE // 2 + 100)), to_host=True)
        yield Case(source=Input((5, 12)))

    def perf_cases(self) -> Iterator[Case]:
        yield Case(source=Input((4096, 4096)), to_host=True)

    def draw(self, draw: Draw) -> Case:
        return Case(source=draw.tensor("source", draw.shape(), [F32]), to_host=draw.flag("to_host"))


COPY = register(Copy())
TRANSFER = register(Transfer())
