"""Turns host values into the bytes that a device stores, and back."""

from typing import Any

import gguf
import numpy as np

from shadegrad.core.dtypes import BFLOAT16, I32, WRITABLE, Array, DType, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.view import MAX_AXES, View
from shadegrad.runtime import nbits


def as_array(values: Any, what: str) -> Array:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(f"{what} cannot be read as an array of numbers: {error}") from None
    if array.dtype.kind not in "fiub" and array.dtype.name != BFLOAT16:
        came = array.dtype if isinstance(values, np.ndarray) else type(values).__name__
        raise ArgumentTypeError(f"{what} is {came}; give a tensor or an array of real numbers")
    if array.ndim > MAX_AXES:
        raise ArgumentError(f"{what} has {array.ndim} axes; the limit is {MAX_AXES}")
    return array


def encode(array: Array, dtype: DType | None, what: str) -> tuple[DType, Array]:
    """The stored type, and the array's values as a flat run of bytes."""
    dtype = dtype or as_dtype(array.dtype)
    if dtype == I32 and array.size and not np.can_cast(array.dtype, np.int32):
        for extreme in (array.min(), array.max()):
            if not -(2**31) <= float(extreme) < 2**31:
                raise ArgumentError(
                    f"{what} holds {extreme}, which does not fit i32; convert it to a float type"
                )
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(array, dtype.numpy)
    if dtype.quantized:
        check_blocks(array.shape, dtype, what)
        values = _quantize(values, dtype, what)
    return dtype, values.reshape(-1).view(np.uint8)


def check_blocks(shape: tuple[int, ...], dtype: DType, what: str) -> None:
    if not shape or shape[-1] % dtype.block:
        raise ArgumentError(
            f"{what} has shape {shape}; {dtype} needs a last axis that is a multiple of {dtype.block}"
        )


def _quantize(values: Array, dtype: DType, what: str) -> Array:
    if dtype not in WRITABLE:
        raise ArgumentError(
            f"{what} cannot be quantised to {dtype}; use one of {', '.join(WRITABLE)}, or give from_blocks "
            "the blocks that llama.cpp made"
        )
    if values.size == 0:
        return np.empty(0, np.uint8)
    with np.errstate(all="ignore"):
        blocks: Array = gguf.quants.quantize(values, gguf.GGMLQuantizationType[dtype.upper()])
    # One bad value would spoil its whole block.
    if not all(np.isfinite(each).all() for each in (values, *scale_fields(blocks, dtype))):
        raise ArgumentError(f"{what} holds NaN, infinity or a value too large for the scales of {dtype}")
    return blocks


def scale_fields(data: Array, dtype: DType) -> list[Array]:
    """Views of the f16 scales in a run of ggml blocks."""
    blocks = data.reshape(-1, dtype.block_bytes)
    return [blocks[:, at : at + 2].view(np.float16)[:, 0] for at in dtype.scales]


def dequantize(data: Array, dtype: DType) -> Array:
    blocks = data.reshape(-1, dtype.block_bytes)
    if dtype.nbits:
        return nbits.dequantize(blocks, dtype.nbits).reshape(-1)
    values: Array = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[dtype.upper()])
    return values.reshape(-1)


def byte_range(view: View) -> tuple[int, int]:
    """The bytes of storage that hold a view which is not empty."""
    low, high = view.span
    return low // view.dtype.block * view.dtype.block_bytes, view.dtype.nbytes(high)


def decode(data: Array, view: View) -> Array:
    """A view's values, from the bytes of its `byte_range`."""
    dtype = view.dtype
    flat = dequantize(data, dtype) if dtype.quantized else data.view(dtype.numpy)
    first = view.offset - view.span[0] // dtype.block * dtype.block
    strides = [stride * flat.itemsize for stride in view.strides]
    values: Array = np.ndarray(view.shape, flat.dtype, flat.view(np.uint8), first * flat.itemsize, strides)
    # An axis of one element may have any stride, and PyTorch refuses a negative one.
    return values.ravel().reshape(view.shape)
