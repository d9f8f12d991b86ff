"""Makes tensors from host data."""

from typing import Any

import numpy as np

from shadegrad.core.dtypes import QUANTIZED, DType, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.runtime import discovery, host
from shadegrad.runtime.device import Device
from shadegrad.runtime.tensor import Tensor, from_bytes, upload


def tensor(
    array: Any, dtype: Any = None, device: Device | str | None = None, requires_grad: bool = False
) -> Tensor:
    """A copy of `array` on a device. float64 becomes f32, and other integers i32."""
    if requires_grad:
        raise ArgumentError(
            "tensor: requires_grad is True, but nothing records gradients; call the backward ops"
        )
    stored = None if dtype is None else as_dtype(dtype, "tensor")
    if not isinstance(array, Tensor):
        return upload(array, stored, discovery.device(device), "tensor: array")
    target = array.device if device is None else discovery.device(device)
    copy = array.clone() if stored is None else array.astype(stored)
    if target is array.device:
        return copy
    return (
        from_blocks(copy.blocks(), copy.dtype, target)
        if copy.dtype.quantized
        else tensor(copy.numpy(), None, target)
    )


def _quantized_type(dtype: Any, op: str) -> DType:
    if not isinstance(dtype, str) or dtype.lower() not in QUANTIZED:
        raise ArgumentError(f"{op}: the type is {dtype!r}; use one of {', '.join(QUANTIZED)}")
    return as_dtype(dtype)


def quantize(array: Any, dtype: str, device: Device | str | None = None) -> Tensor:
    """`array` in ggml blocks along its last axis, rounded as ggml does."""
    stored = _quantized_type(dtype, "quantize")
    if isinstance(array, Tensor):
        return tensor(array, stored, device)
    return upload(array, stored, discovery.device(device), "quantize: array")


def from_blocks(blocks: Any, dtype: str, device: Device | str | None = None) -> Tensor:
    """A quantised tensor from raw ggml blocks: bytes, with whole blocks on the last axis."""
    stored, array = _quantized_type(dtype, "from_blocks"), host.as_array(blocks, "from_blocks: blocks")
    if array.dtype != np.uint8:
        raise ArgumentTypeError(
            f"from_blocks: blocks is {array.dtype}; give uint8, or use quantize for values"
        )
    if array.ndim == 0 or array.shape[-1] % stored.block_bytes:
        raise ArgumentError(
            f"from_blocks: blocks has shape {array.shape}; "
            f"{stored} needs a last axis that is a multiple of {stored.block_bytes} bytes"
        )
    shape = (*array.shape[:-1], array.shape[-1] // stored.block_bytes * stored.block)
    return from_bytes(discovery.device(device), shape, stored, np.ascontiguousarray(array).reshape(-1))
