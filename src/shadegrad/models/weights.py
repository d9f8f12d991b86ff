"""Puts a model's weights on a device, if they fit."""

from contextlib import closing

from rich.filesize import decimal

import shadegrad as sg
from shadegrad.core.dtypes import WRITABLE, DType, as_dtype
from shadegrad.core.errors import OutOfMemoryError
from shadegrad.models.formats.conversion import byte_sizes, choose_types, converted
from shadegrad.models.sources.opening import Source
from shadegrad.ops import checks
from shadegrad.runtime.device import free_bytes
from shadegrad.runtime.tensor import empty, from_bytes


def quantized_type(quantize: str | None) -> DType | None:
    return None if quantize is None else as_dtype(checks.one_of("quantize", str(quantize).lower(), WRITABLE))


def unwritten_weights(source: Source, device: sg.Device, quantize: str | None = None) -> dict[str, sg.Tensor]:
    """For a dry run: tensors of the shapes and types that `upload_weights` gives. It reads no values."""
    types = choose_types(source.tensors, quantized_type(quantize))
    return {name: empty(device, stored.shape, types[name]) for name, stored in source.tensors.items()}


def upload_weights(
    source: Source,
    device: sg.Device,
    *,
    quantize: str | None = None,
    reserved_bytes: int = 0,
    progress: bool = True,
) -> dict[str, sg.Tensor]:
    """`quantize` applies to float matrices. `reserved_bytes` must fit on the device as well."""
    types = choose_types(source.tensors, quantized_type(quantize))
    needed, free = sum(byte_sizes(source.tensors, types).values()), free_bytes(device)

    def too_large(room: str) -> OutOfMemoryError:
        cache = f" and its KV cache {decimal(reserved_bytes)}" if reserved_bytes else ""
        return OutOfMemoryError(
            f"{source.name} is too large for {device.name}: its weights take {decimal(needed)}{cache}, "
            f"{room}; quantise it further, or use a shorter context or another device"
        )

    if needed + reserved_bytes > free:
        raise too_large(f"and {decimal(free)} are free")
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
