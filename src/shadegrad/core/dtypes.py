"""Element types, and how many bytes they take."""

import importlib
from functools import cached_property
from typing import Any

import numpy as np

from shadegrad.core.errors import ArgumentTypeError

BFLOAT16 = "bfloat16"
F32_MAX = float(np.finfo(np.float32).max)


class DType(str):
    """An element type. It is its own lower-case name, so `x.dtype == "f16"` holds."""

    block: int
    """Elements that are stored together."""
    block_bytes: int
    _numpy: str

    def __new__(cls, name: str, block: int, block_bytes: int, numpy: str) -> "DType":
        self = super().__new__(cls, name)
        self.block, self.block_bytes, self._numpy = block, block_bytes, numpy
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (str(self),)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The type in which its values come back."""
        if self._numpy == BFLOAT16:
            # It teaches NumPy the name, and takes over a second to load.
            importlib.import_module("ml_dtypes")
        return np.dtype(self._numpy)

    @property
    def quantized(self) -> bool:
        return self.block > 1

    def nbytes(self, elements: int) -> int:
        return -(-elements // self.block) * self.block_bytes


F32 = DType("f32", 1, 4, "float32")
F16 = DType("f16", 1, 2, "float16")
BF16 = DType("bf16", 1, 2, BFLOAT16)
I32 = DType("i32", 1, 4, "int32")
BOOL = DType("bool", 1, 1, "bool")
Q8_0 = DType("q8_0", 32, 34, "float32")
Q4_0 = DType("q4_0", 32, 18, "float32")
RAW16 = DType("u16", 1, 2, "uint16")
"""Bits that kernels move without reading them as numbers; no tensor has this type."""

FLOATS = (F32, F16, BF16)
QUANTIZED = (Q8_0, Q4_0)
PLAIN = (*FLOATS, I32, BOOL)
DTYPES: dict[str, DType] = {dtype: dtype for dtype in (*PLAIN, *QUANTIZED)}


def as_dtype(given: Any, op: str = "dtype") -> DType:
    """The type for one of our names, in any letter case, or for a NumPy type."""
    if isinstance(given, str) and given.lower() in DTYPES:
        return DTYPES[given.lower()]
    if isinstance(given, str) and given.lower() == BFLOAT16:
        return BF16
    try:
        # NumPy would read None as float64, and "i8" or "f8" as eight bytes where ggml means bits.
        short = given is None or (isinstance(given, str) and len(given) < 4)
        numpy = np.dtype(object if short else given.lower() if isinstance(given, str) else given)
    except (TypeError, ValueError):
        numpy = np.dtype(object)
    if numpy.name == BFLOAT16:
        return BF16
    if numpy.kind == "f":
        return F16 if numpy.itemsize == 2 else F32
    if numpy.kind in "iu":
        return I32
    if numpy.kind == "b":
        return BOOL
    raise ArgumentTypeError(f"{op}: the type {given!r} is not supported; use one of {', '.join(DTYPES)}")


def promote(a: DType, b: DType) -> DType:
    """The narrowest type that holds both. Quantised values count as f32."""
    if a == b and not a.quantized:
        return a
    if BOOL in (a, b):
        other = b if a == BOOL else a
        return F32 if other.quantized else other
    return F32
