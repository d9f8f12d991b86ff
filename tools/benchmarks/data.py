"""Random inputs, quick to make at any size, and the choice of which results to check."""

import math
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

DRAWN_VALUES, DRAWN_BLOCKS = 1_048_573, 8191
"""Larger inputs repeat. These are primes, so that their rows still differ."""
CHECKED = 1 << 22
"""Roughly how many float64 values a formula may work through."""
SCALE_OFFSETS = {"q4_k": (0, 2), "q5_k": (0, 2), "q6_k": (208,)}
"""Where the f16 scales lie in the blocks that `gguf` cannot write; any other byte is valid."""


def ggml_type(dtype: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[dtype.upper()]


@dataclass(frozen=True)
class Blocks:
    """A quantised array, as ggml's bytes."""

    data: Array
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __getitem__(self, rows: Any) -> Array:
        return gguf.dequantize(self.data[rows], ggml_type(self.dtype))


Inputs = dict[str, Array | Blocks]


def normal(rng: np.random.Generator, *shape: int, dtype: str = "f32") -> Array | Blocks:
    """Values of about unit size, of a float or a quantised type."""
    if dtype in ("f32", "f16"):
        drawn = rng.standard_normal(min(math.prod(shape), DRAWN_VALUES), dtype=np.float32)
        return np.resize(drawn.astype(f"float{dtype[1:]}"), shape)
    values, size = gguf.GGML_QUANT_SIZES[ggml_type(dtype)]
    if dtype in SCALE_OFFSETS:
        drawn = rng.integers(0, 256, (DRAWN_BLOCKS, size), np.uint8)
        for offset in SCALE_OFFSETS[dtype]:
            scales = rng.uniform(5e-4, 2e-3, (DRAWN_BLOCKS, 1)).astype(np.float16)
            drawn[:, offset : offset + 2] = scales.view(np.uint8)
    else:
        drawn = gguf.quantize(normal(rng, DRAWN_BLOCKS, values), ggml_type(dtype))
    return Blocks(np.resize(drawn, (*shape[:-1], shape[-1] // values * size)), dtype)


def chosen_experts(rng: np.random.Generator, tokens: int, experts: int, used: int) -> Array:
    return rng.random((tokens, experts)).argsort()[:, :used].astype(np.int32)


def spread(count: int, values_each: int) -> Array:
    """The indices to check: all where that is quick, else the first, the last and some at random."""
    most = max(16, CHECKED // values_each)
    if count <= most:
        return np.arange(count)
    return np.unique([0, count - 1, *np.random.default_rng(0).choice(count, most - 2, replace=False)])
