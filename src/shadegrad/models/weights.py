"""Chooses the type in which each weight is kept, converts it, and puts it on a device."""

import math
import sys
from collections.abc import Generator, Mapping
from contextlib import closing

import numpy as np
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

import shadegrad as sg
from shadegrad.core.cases import Array
from shadegrad.core.dtypes import F16, F32, Q8_0, WRITABLE, DType, as_dtype
from shadegrad.core.errors import ArgumentError, ModelError, OutOfMemoryError
from shadegrad.models.architectures import part_of
from shadegrad.models.description import Stored, Tensors
from shadegrad.models.source import Source
from shadegrad.ops import checks
from shadegrad.runtime import host
from shadegrad.runtime.tensor import from_bytes

_PIECE = 1 << 18
"""Elements that are converted at once."""


def choose_types(tensors: Tensors, wanted: DType | None) -> dict[str, DType]:
    """As llama-quantize chooses, but with a Q8_0 head where it would take Q6_K, which nothing here writes."""
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"

    def choose(name: str, stored: Stored) -> DType:
        if len(stored.shape) == 1 or name.endswith(".bias") or part_of(name) == "ffn_gate_inp":
            return F32
        if wanted is None or stored.dtype.quantized:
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


def _free_bytes(device: sg.Device) -> int:
    pool, adapter = device._connection.pool, device._adapter
    # The heaps of other devices say little: they go on into host memory.
    heap = adapter.memory_bytes if adapter.kind == "discrete" else None
    return min(pool.capacity, heap or pool.capacity) - pool.memory().in_use


def upload_weights(
    source: Source,
    device: sg.Device,
    *,
    quantize: str | None = None,
    reserved_bytes: int = 0,
    progress: bool = True,
) -> dict[str, sg.Tensor]:
    """`quantize` applies to float matrices. `reserved_bytes` must fit on the device as well."""
    wanted = (
        None if quantize is None else as_dtype(checks.one_of("quantize", str(quantize).lower(), WRITABLE))
    )
    types = choose_types(source.tensors, wanted)
    needed, free = sum(byte_sizes(source.tensors, types).values()), _free_bytes(device)

    def too_large(room: str) -> OutOfMemoryError:
        cache = f" and its cache {decimal(reserved_bytes)}" if reserved_bytes else ""
        return OutOfMemoryError(
            f"{source.name} is too large for {device.name}: its weights take {decimal(needed)}{cache}, "
            f"{room}; quantise it further, or use a shorter context or another device"
        )

    if needed + reserved_bytes > free:
        raise too_large(f"and {decimal(max(free, 0))} are free")
    weights: dict[str, sg.Tensor] = {}
    try:
        with closing(converted(source.name, source.tensors, types, "Loading", progress)) as pieces:
            for name, data in pieces:
                weights[name] = from_bytes(device, source.tensors[name].shape, types[name], data)
    except OutOfMemoryError:
        done = sum(size for name, size in byte_sizes(source.tensors, types).items() if name in weights)
        # The traceback would keep them on the device.
        weights.clear()
        raise too_large(f"and memory ran out after {decimal(done)}") from None
    return weights
