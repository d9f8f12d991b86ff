"""Makes tensors from host data."""

from typing import Any

import numpy as np

from shadegrad.core.arguments import integer
from shadegrad.core.dtypes import QUANTIZED, WRITABLE, DType, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.runtime import discovery, dlpack, host, nbits
from shadegrad.runtime.device import Device
from shadegrad.runtime.tensor import Tensor, converted, from_bytes, upload


def tensor(
    array: Any, dtype: Any = None, device: Device | str | None = None, requires_grad: bool = False
) -> Tensor:
    """A copy of `array` on a device. float64 becomes f32, and other integers i32."""
    stored = None if dtype is None else as_dtype(dtype, "tensor")
    if isinstance(array, Tensor):
        place = array.device if device is None else discovery.device(device)
        result = converted(array.detach(), stored, place)
    else:
        result = upload(array, stored, discovery.device(device), "tensor: array")
    return result.requires_grad_(requires_grad)


def from_dlpack(x: Any, *, device: Device | str | None = None, requires_grad: bool = False) -> Tensor:
    """A copy of any array that has `__dlpack__`, with types as in `tensor`. It passes through the host."""
    if isinstance(x, Tensor):
        return tensor(x, None, device, requires_grad)
    result = upload(dlpack.borrow(x), None, discovery.device(device), "from_dlpack: x")
    return result.requires_grad_(requires_grad)


def _one_of(dtype: Any, allowed: tuple[DType, ...], op: str, otherwise: str = "") -> DType:
    if not isinstance(dtype, str) or dtype.lower() not in allowed:
        raise ArgumentError(f"{op}: the type is {dtype!r}; use one of {', '.join(allowed)}{otherwise}")
    return as_dtype(dtype)


def quantize(array: Any, dtype: str, device: Device | str | None = None) -> Tensor:
    """`array` in ggml blocks along its last axis, rounded as ggml does."""
    stored = _one_of(dtype, WRITABLE, "quantize", ", or give from_blocks the blocks that llama.cpp made")
    if isinstance(array, Tensor):
        return tensor(array, stored, device)
    return upload(array, stored, discovery.device(device), "quantize: array")


def from_blocks(blocks: Any, dtype: str, device: Device | str | None = None) -> Tensor:
    """A quantised tensor from raw ggml blocks: bytes, with whole blocks on the last axis."""
    stored, array = _one_of(dtype, QUANTIZED, "from_blocks"), host.as_array(blocks, "from_blocks: blocks")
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


def from_nbits(
    packed: Any,
    scales: Any,
    zero_points: Any = None,
    *,
    k: int,
    block_size: int,
    bits: int = 4,
    device: Device | str | None = None,
) -> Tensor:
    """The quantised weight [N, k] of an ONNX MatMulNBits node, from its inputs and attributes."""
    stored, blocks = nbits.repack(
        host.as_array(packed, "from_nbits: packed"),
        host.as_array(scales, "from_nbits: scales"),
        None if zero_points is None else host.as_array(zero_points, "from_nbits: zero_points"),
        integer(k, "from_nbits: k"),
        integer(block_size, "from_nbits: block_size"),
        integer(bits, "from_nbits: bits"),
    )
    shape = (len(blocks), blocks.shape[1] * stored.block)
    return from_bytes(discovery.device(device), shape, stored, blocks.reshape(-1))[:, :k]
