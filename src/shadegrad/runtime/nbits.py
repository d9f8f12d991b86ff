"""ONNX Runtime's MatMulNBits weights, repacked so that a block holds its codes, scale and zero point.

Of four-bit codes, each word holds eight: byte j has the elements j and j + 4.
"""

import numpy as np

from shadegrad.core.dtypes import NBITS, NBITS_BLOCKS, Array, DType, NBits, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.integers import ceil_div

FIELD_TYPES = {"u8": np.uint8, "f16": np.float16, "f32": np.float32}


def repack(
    packed: Array, scales: Array, zero_points: Array | None, k: int, block: int, bits: int
) -> tuple[DType, Array]:
    """The type, and its blocks as bytes [N, blocks, bytes]."""
    if bits not in (4, 8):
        raise ArgumentError(f"from_nbits: bits is {bits}; use 4 or 8")
    if block not in NBITS_BLOCKS:
        raise ArgumentError(f"from_nbits: block_size is {block}; use a power of two from 16 to 512")
    if k < 0:
        raise ArgumentError(f"from_nbits: k is {k}; it must be 0 or more")
    if packed.dtype != np.uint8:
        raise ArgumentTypeError(f"from_nbits: packed is {packed.dtype}; give uint8")
    count, code_bytes = ceil_div(k, block), block * bits // 8
    if packed.shape[1:] not in ((count, code_bytes), (count * code_bytes,)):
        raise ArgumentError(
            f"from_nbits: packed has shape {packed.shape}; "
            f"{k} codes of {bits} bits in blocks of {block} need [N, {count}, {code_bytes}]"
        )
    rows = len(packed)
    codes = packed.reshape(rows, count, code_bytes)
    scale_type = _float_type("scales", scales, "float16 or float32")
    fields = [_regroup(codes) if bits == 4 else codes, _field("scales", scales, scale_type, rows, count)]
    zero_type = ""
    if zero_points is not None and zero_points.dtype == np.uint8:
        zero_type = "u8"
        points = _per_row("packed zero_points", zero_points, rows, ceil_div(count * bits, 8))
        fields.append((_nibbles(points) if bits == 4 else points)[:, :count, None])
    elif zero_points is not None:
        zero_type = _float_type("zero_points", zero_points, "packed uint8, float16 or float32")
        fields.append(_field("zero_points", zero_points, zero_type, rows, count))
    return NBITS[NBits(bits, block, scale_type, zero_type).name], np.concatenate(fields, -1)


def _float_type(name: str, values: Array, allowed: str) -> str:
    if values.dtype.kind != "f":
        raise ArgumentTypeError(f"from_nbits: {name} is {values.dtype}; give {allowed}")
    return as_dtype(values.dtype)


def _per_row(name: str, values: Array, rows: int, count: int) -> Array:
    # Older ONNX files keep these flat.
    if values.shape not in ((rows, count), (rows * count,), (rows, count, 1)):
        raise ArgumentError(f"from_nbits: {name} has shape {values.shape}; it must be [{rows}, {count}]")
    return values.reshape(rows, count)


def _field(name: str, values: Array, kind: str, rows: int, count: int) -> Array:
    stored: Array = np.ascontiguousarray(_per_row(name, values, rows, count)[..., None], FIELD_TYPES[kind])
    return stored.view(np.uint8)


def _nibbles(packed: Array) -> Array:
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])


def _regroup(packed: Array) -> Array:
    codes = _nibbles(packed).reshape(-1, 2, 4)
    words: Array = codes[:, 0] | codes[:, 1] << 4
    return words.reshape(packed.shape)


def dequantize(blocks: Array, layout: NBits) -> Array:
    """The values of blocks [count, bytes]."""

    def field(offset: int, kind: str) -> Array:
        size = np.dtype(FIELD_TYPES[kind]).itemsize
        return blocks[:, offset : offset + size].copy().view(FIELD_TYPES[kind]).astype(np.float32)

    codes = blocks[:, : layout.code_bytes]
    if layout.bits == 4:
        words = codes.reshape(-1, 4)
        codes = np.concatenate([words & 15, words >> 4], -1).reshape(-1, layout.block)
    zero = field(layout.zero_offset, layout.zero) if layout.zero else np.float32(1 << layout.bits - 1)
    values: Array = (codes - zero) * field(layout.code_bytes, layout.scale)
    return values.astype(np.float32, copy=False)
