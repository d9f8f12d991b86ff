"""Chooses the type in which each weight is kept, and converts it."""

import math
import sys
from collections.abc import Generator, Mapping

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from shadegrad.core.dtypes import F16, F32, Q8_0, Array, DType
from shadegrad.core.errors import ArgumentError, ModelError
from shadegrad.models.formats.tensors import Stored, Tensors
from shadegrad.runtime import host

_PIECE = 1 << 18
"""Elements that are converted at once."""
_ALWAYS_F32 = (".ffn_gate_inp.weight", ".ssm_conv1d.weight")
_NEVER_QUANTIZED = ("per_layer_model_proj.weight",)


def choose_types(tensors: Tensors, wanted: DType | None) -> dict[str, DType]:
    """As llama-quantize chooses, but with a Q8_0 head where it would take Q6_K, which nothing here writes."""
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"

    def choose(name: str, stored: Stored) -> DType:
        if len(stored.shape) == 1 or not name.endswith(".weight") or name.endswith(_ALWAYS_F32):
            return F32
        if wanted is None or stored.dtype.quantized or (wanted.quantized and name in _NEVER_QUANTIZED):
            return stored.dtype
        if stored.shape[-1] % wanted.block:
            return F16
        return Q8_0 if name == head and wanted.quantized else wanted

    return {name: choose(name, stored) for name, stored in tensors.items()}


def byte_sizes(tensors: Tensors, types: Mapping[str, DType]) -> dict[str, int]:
    return {name: types[name].nbytes(math.prod(stored.shape)) for name, stored in tensors.items()}


def _convert(stored: Stored, dtype: DType, what: str) -> Array:
    values = stored.read()
    if dtype == stored.dtype:
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if stored.dtype.quantized:
        values = host.dequantize(values, stored.dtype).reshape(stored.shape)
    data, done = np.empty(dtype.nbytes(values.size), np.uint8), 0
    step = max(_PIECE // values.shape[-1], 1)
    for matrix in values if values.ndim == 3 else [np.atleast_2d(values)]:
        for start in range(0, len(matrix), step):
            rows = matrix[start : start + step].astype(np.float32)
            if dtype == F16 and np.any(np.abs(rows) > np.finfo(np.float16).max):
                raise ModelError(f"{what} holds values too large for f16; use bf16")
            try:
                _, piece = host.encode(rows, dtype, what)
            except ArgumentError as error:
                raise ModelError(str(error)) from None
            data[done : done + len(piece)] = piece
            done += len(piece)
    return data


def converted(
    model: str, tensors: Tensors, types: Mapping[str, DType], label: str, progress: bool
) -> Generator[tuple[str, Array], None, None]:
    """Each tensor's bytes in turn, with a progress bar on a terminal."""
    sizes = byte_sizes(tensors, types)
    with Progress(
        TextColumn(label),
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not (progress and sys.stderr and sys.stderr.isatty()),
    ) as bar:
        task = bar.add_task("", total=sum(sizes.values()))
        for name, stored in tensors.items():
            yield name, _convert(stored, types[name], f"{model}: {name}")
            bar.advance(task, sizes[name])
