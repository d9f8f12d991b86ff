"""Element types, and how many bytes they take."""

import importlib
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shadegrad.core import tables
from shadegrad.core.errors import ArgumentTypeError
from shadegrad.core.integers import ceil_div

Array = NDArray[Any]

BFLOAT16 = "bfloat16"
F32_MAX = float(np.finfo(np.float32).max)
_FIELD_BYTES = {"": 0, "u8": 1, "f16": 2, "f32": 4}


class NBits(NamedTuple):
    """A layout of MatMulNBits weights. A block holds its codes, its scale and its zero point, if any."""

    bits: int
    block: int
    scale: str
    zero: str

    @property
    def name(self) -> str:
        return f"nbits{self.bits}x{self.block}_{self.scale}" + (self.zero and f"_{self.zero}")

    @property
    def code_bytes(self) -> int:
        return self.block * self.bits // 8

    @property
    def zero_offset(self) -> int:
        return self.code_bytes + _FIELD_BYTES[self.scale]


class DType(str):
    """An element type. It is its own lower-case name, and it equals the NumPy type of the same values."""

    block: int
    """Elements that are stored together."""
    block_bytes: int
    decoder: str
    """The file in shaders/templates/formats that decodes a quantised type."""
    bits: int
    """Those of a code, where one template serves several widths."""
    run: int
    """How many consecutive elements share a scale, so that kernels can decode them at once."""
    twin: int
    """How far on a second run lies that is decoded from the same loads, or 0."""
    has_base: bool
    """A run adds a value of its own to its scaled codes."""
    f16_gain: float
    """The power of two that brings its usual values well within f16's range, for matrix units."""
    table: tables.Table | None
    scales: tuple[int, ...]
    """Where a ggml block keeps its f16 scales, in bytes."""
    nbits: NBits | None
    _numpy: str

    def __new__(
        cls,
        name: str,
        block: int,
        block_bytes: int,
        numpy: str = "float32",
        *,
        decoder: str = "",
        bits: int = 0,
        run: int = 32,
        twin: int = 0,
        has_base: bool = False,
        f16_gain: float = 512.0,
        table: tables.Table | None = None,
        scales: tuple[int, ...] = (),
        nbits: NBits | None = None,
    ) -> "DType":
        self = super().__new__(cls, name)
        self.block, self.block_bytes, self._numpy = block, block_bytes, numpy
        self.run, self.scales, self.nbits = min(run, block), scales, nbits
        self.decoder, self.bits, self.twin, self.has_base = decoder, bits, twin, has_base
        self.f16_gain, self.table = f16_gain, table
        return self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return str.__eq__(self, other) or (self.block == 1 and str.__eq__(self._numpy, other))
        if self.quantized or not isinstance(other, np.dtype | type):
            return False
        try:
            return bool(np.dtype(other).name == self._numpy)
        except TypeError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (str(self),)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type of its values when they are read back."""
        if self._numpy == BFLOAT16:
            # It teaches NumPy the name, and takes over a second to load.
            importlib.import_module("ml_dtypes")
        return np.dtype(self._numpy)

    @property
    def quantized(self) -> bool:
        return self.block > 1

    def nbytes(self, elements: int) -> int:
        return ceil_div(elements, self.block) * self.block_bytes


F32 = DType("f32", 1, 4, "float32")
F16 = DType("f16", 1, 2, "float16")
BF16 = DType("bf16", 1, 2, BFLOAT16)
I32 = DType("i32", 1, 4, "int32")
BOOL = DType("bool", 1, 1, "bool")
Q8_0 = DType("q8_0", 32, 34, decoder="q8_0", bits=8, scales=(0,))
Q4_0 = DType("q4_0", 32, 18, decoder="nibbles", bits=4, scales=(0,))
RAW8 = DType("u8", 1, 1, "uint8")
RAW16 = DType("u16", 1, 2, "uint16")
"""Bits that kernels move without reading them as numbers; no tensor has these types."""

FLOATS = (F32, F16, BF16)
CACHE_TYPES = (Q8_0, Q4_0)
"""What kernels can quantise to."""
WRITABLE = (
    *CACHE_TYPES,
    DType("q4_1", 32, 20, decoder="nibbles", bits=4, has_base=True, scales=(0, 2)),
    DType("q5_0", 32, 22, decoder="nibbles", bits=5, scales=(0,)),
    DType("q5_1", 32, 24, decoder="nibbles", bits=5, has_base=True, scales=(0, 2)),
    DType("mxfp4", 32, 17, decoder="mxfp4"),
)
"""What the host can quantise to."""
QUANTIZED = (
    *WRITABLE,
    DType("q2_k", 256, 84, decoder="q2_k", run=16, twin=64, has_base=True, scales=(80, 82)),
    DType("q3_k", 256, 110, decoder="q3_k", run=16, twin=64, scales=(108,)),
    DType("q4_k", 256, 144, decoder="k_nibbles", bits=4, has_base=True, scales=(0, 2)),
    DType("q5_k", 256, 176, decoder="k_nibbles", bits=5, has_base=True, scales=(0, 2)),
    DType("q6_k", 256, 210, decoder="q6_k", run=16, twin=64, scales=(208,)),
    DType("iq4_nl", 32, 18, decoder="iq4", table=tables.IQ4_VALUES, scales=(0,)),
    DType("iq4_xs", 256, 136, decoder="iq4", table=tables.IQ4_VALUES, scales=(0,)),
    DType("iq3_s", 256, 110, decoder="iq3_s", table=tables.IQ3_S_GRID, scales=(0,)),
    DType("iq3_xxs", 256, 98, decoder="iq3_xxs", table=tables.IQ3_XXS_GRID, scales=(0,)),
    DType("iq2_s", 256, 82, decoder="iq2_s", run=16, twin=16, table=tables.IQ2_S_GRID, scales=(0,)),
    DType("iq2_xs", 256, 74, decoder="iq2_xs", run=16, twin=16, table=tables.IQ2_XS_GRID, scales=(0,)),
    DType("iq2_xxs", 256, 66, decoder="iq2_xxs", table=tables.IQ2_XXS_GRID, scales=(0,)),
    DType("iq1_s", 256, 50, decoder="iq1_s", table=tables.IQ1_GRID, scales=(0,)),
    DType("iq1_m", 256, 56, decoder="iq1_m", run=16, twin=16, table=tables.IQ1_GRID),
    DType("tq1_0", 256, 54, decoder="tq1_0", run=16, scales=(52,)),
    DType("tq2_0", 256, 66, decoder="tq2_0", scales=(64,)),
    # Its values reach 2688, as a model keeps one more scale for each matrix.
    DType("nvfp4", 64, 36, decoder="nvfp4", run=16, twin=16, f16_gain=16.0),
)
PLAIN = (*FLOATS, I32, BOOL)
DTYPES: dict[str, DType] = {dtype: dtype for dtype in (*PLAIN, *QUANTIZED)}

NBITS_BLOCKS = (16, 32, 64, 128, 256, 512)
NBITS = {
    each.name: DType(
        each.name, each.block, each.zero_offset + _FIELD_BYTES[each.zero], decoder="nbits", nbits=each
    )
    for each in map(NBits._make, product((4, 8), NBITS_BLOCKS, ("f16", "f32"), _FIELD_BYTES))
}
WEIGHTS = (
    *FLOATS,
    *QUANTIZED,
    "nbits4x16_f16_u8",
    "nbits4x128_f32",
    "nbits8x32_f16_f16",
    "nbits8x512_f32_f32",
)
"""What the fuzzer draws weights from: every type, with a sample of the layouts of MatMulNBits."""
_NAMED = {str(name): dtype for name, dtype in (DTYPES | NBITS | {BFLOAT16: BF16}).items()}
"""Plain strings are quicker to compare than types."""


def as_dtype(given: Any, op: str = "dtype") -> DType:
    """The type for one of our names, in any letter case, or for a NumPy type."""
    if isinstance(given, str) and given.lower() in _NAMED:
        return _NAMED[given.lower()]
    if isinstance(given, int):
        raise ArgumentTypeError(
            f"{op}: got {given} as the type; give a shape as one tuple, and a type by name"
        )
    try:
        # NumPy would read None as float64, and "i8" or "f8" as eight bytes where ggml means bits.
        short = given is None or (isinstance(given, str) and len(given) < 4)
        numpy = np.dtype(object if short else given.lower() if isinstance(given, str) else given)
    except (TypeError, ValueError):
        numpy = np.dtype(object)
    # The size is tested first because `name` is slow, and every upload comes through here.
    if numpy.itemsize == 2 and numpy.name == BFLOAT16:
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
