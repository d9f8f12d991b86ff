"""transformers' FP8 checkpoints, whose matrices come with a scale for the whole or for each block."""

import importlib
from functools import partial

import numpy as np

from shadegrad.core.dtypes import F16, FLOATS, Array, DType
from shadegrad.core.errors import ModelError
from shadegrad.models.formats.tensors import Stored, Tensors

QUANT_METHOD = "fp8"
E4M3 = DType("f8_e4m3", 1, 1, "uint8")
"""Only files have this type. Its values are read as their bits."""
_SCALE = "_scale_inv"
"""Despite its name, it multiplies the weight."""
_ACTIVATION_SCALE = ".activation_scale"
"""For kernels that round their inputs to FP8 as well."""
_BAND = 128
"""Rows that are converted at once."""


def dequantized(model: object, found: Tensors) -> Tensors:
    """With f16 in place of FP8. It takes as much memory as bf16, and rounds the products 8 times finer."""
    tensors = {name: stored for name, stored in found.items() if not name.endswith(_ACTIVATION_SCALE)}
    for name, weight in found.items():
        if weight.dtype != E4M3 or (scales := tensors.pop(name + _SCALE, None)) is None:
            continue
        grid = scales.shape if len(scales.shape) > 1 else (1,) * len(weight.shape)
        fits = len(grid) == len(weight.shape) > 1 and np.prod(grid) == np.prod(scales.shape) > 0
        if not fits or scales.dtype not in FLOATS or np.any(np.mod(weight.shape, grid)):
            raise ModelError(
                f"{model}: {name}{_SCALE} is {scales.dtype} {scales.shape}; it must hold a float for each "
                f"of some equal blocks of {weight.shape}"
            )
        tensors[name] = Stored(F16, weight.shape, partial(_read, f"{model}: {name}", weight, scales, grid))
    return tensors


def _read(what: str, weight: Stored, scales: Stored, grid: tuple[int, ...]) -> Array:
    # Only now, as it takes over a second to load.
    e4m3 = importlib.import_module("ml_dtypes").float8_e4m3fn
    values = np.arange(256, dtype=np.uint8).view(e4m3).astype(np.float32)
    by_row = scales.read().astype(np.float32).reshape(grid)
    for axis, size in enumerate(weight.shape[:-1]):
        by_row = by_row.repeat(size // grid[axis], axis)
    by_row = by_row.reshape(-1, grid[-1], 1)
    codes = weight.read().reshape(len(by_row), grid[-1], -1)
    result = np.empty(codes.shape, np.float16)
    for at in range(0, len(codes), _BAND):
        band = values[codes[at : at + _BAND]] * by_row[at : at + _BAND]
        if not np.all(np.abs(band) <= np.finfo(np.float16).max):
            raise ModelError(f"{what} holds values that are NaN or too large for f16; give the BF16 weights")
        result[at : at + _BAND] = band
    return result.reshape(weight.shape)
