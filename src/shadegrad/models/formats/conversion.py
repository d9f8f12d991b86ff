"""Chooses the type in which each weight is kept, and converts it."""

import math
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from shadegrad.core.dtypes import F16, F32, Q8_0, Array, DType
from shadegrad.core.errors import ArgumentError, ModelError
from shadegrad.models.formats.tensors import Stored, Tensors
from shadegrad.runtime import host

_PIECE = 1 << 18
"""Elements that are converted at once."""
_ALWAYS_F32 = (".ffn_gate_inp.weight", ".ffn_gate_inp_shexp.weight", ".ssm_conv1d.weight")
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


def row_runs(stored: Stored) -> Iterator[tuple[int, slice, Array]]:
    """A few rows at a time, as they are stored, with their expert (0 in a plain matrix) and their place."""
    values = np.atleast_2d(stored.read())
    step = max(_PIECE // stored.shape[-1], 1)
    for expert, matrix in enumerate(values.reshape(-1, *values.shape[-2:])):
        for start in range(0, len(matrix), step):
            rows = slice(start, start + step)
            yield expert, rows, np.ascontiguousarray(matrix[rows])


def decode_rows(data: Array, dtype: DType) -> Array:
    """In f32, from rows of values or of bytes."""
    values = host.dequantize(data, dtype) if dtype.quantized else data.view(dtype.numpy)
    return values.astype(np.float32, copy=False).reshape(len(data), -1)


def encode_rows(rows: Array, dtype: DType, what: str) -> Array:
    """Rows of bytes, from rows in f32."""
    if dtype == F16 and np.any(np.abs(rows) > np.finfo(np.float16).max):
        raise ModelError(f"{what} holds values too large for f16; use bf16")
    try:
        return host.encode(rows, dtype, what)[1].reshape(len(rows), -1)
    except ArgumentError as error:
        raise ModelError(str(error)) from None


def pieces(stored: Stored, dtype: DType, what: str) -> Iterator[Array]:
    """A tensor's bytes in `dtype`, a few rows at a time."""
    for _, _, data in row_runs(stored):
        same = dtype == stored.dtype
        yield data.view(np.uint8) if same else encode_rows(decode_rows(data, stored.dtype), dtype, what)


def _convert(stored: Stored, dtype: DType, what: str) -> Array:
    if dtype == stored.dtype:
        return np.ascontiguousarray(stored.read()).reshape(-1).view(np.uint8)
    data, done = np.empty(dtype.nbytes(math.prod(stored.shape)), np.uint8), 0
    for piece in pieces(stored, dtype, what):
        data[done : done + piece.size] = piece.reshape(-1)
        done += piece.size
    return data


@contextmanager
def progress_bar(label: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Counts bytes, on a terminal. It gives the function that advances it."""
    with Progress(
        TextColumn(label),
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not (shown and sys.stderr and sys.stderr.isatty()),
    ) as bar:
        yield partial(bar.advance, bar.add_task("", total=total))


def converted(
    model: str, tensors: Tensors, types: Mapping[str, DType], label: str, progress: bool
) -> Generator[tuple[str, Array], None, None]:
    """Each tensor's bytes in turn, with a progress bar."""
    sizes = byte_sizes(tensors, types)
    with progress_bar(label, sum(sizes.values()), progress) as advance:
        for name, stored in tensors.items():
            yield name, _convert(stored, types[name], f"{model}: {name}")
            advance(sizes[name])
