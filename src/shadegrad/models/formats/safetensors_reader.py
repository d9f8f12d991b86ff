"""Reads safetensors files, whole or in shards."""

import json
from collections.abc import Callable
from pathlib import Path

import safetensors

from shadegrad.core.dtypes import BF16, F16, F32, RAW8
from shadegrad.core.errors import ModelError
from shadegrad.models.formats.disk import first_bytes, read_json
from shadegrad.models.formats.fp8 import E4M3
from shadegrad.models.formats.tensors import MappedFile, Stored
from shadegrad.models.formats.values import Values

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"F32": F32, "F16": F16, "BF16": BF16, "U8": RAW8, "F8_E4M3": E4M3}
_MAX_HEADER_BYTES = 100_000_000


def read_safetensors(path: Path, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Stored]:
    start, mapped = 8 + int.from_bytes(first_bytes(path)[:8], "little"), MappedFile(path)
    if start > _MAX_HEADER_BYTES:
        raise ModelError(f"{path} is damaged or not a safetensors file: its header claims {start:,} bytes")
    try:
        # The library checks the header against the file, but hands out only copies of the tensors.
        safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error}); download it again") from None
    tensors = {}
    for name, entry in json.loads(first_bytes(path, start)[8:]).items():
        if name != "__metadata__" and wanted(name):
            if entry["dtype"] not in _DTYPES:
                raise ModelError(
                    f"{path}: {name} has the tensor type {entry['dtype']}; give F32, F16 or BF16 weights"
                )
            offset = start + entry["data_offsets"][0]
            tensors[name] = mapped.tensor(_DTYPES[entry["dtype"]], tuple(entry["shape"]), offset)
    return tensors


def read_metadata(path: Path) -> dict[str, str]:
    """Of a file whose tensors have been read."""
    with safetensors.safe_open(path, "numpy") as file:
        return dict(file.metadata() or {})


def shard_names(index: Path) -> list[str]:
    values = Values(read_json(index), index)
    names = list(values.section("weight_map").values.values())
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        values.refuse("weight_map", "it must name a file in the same folder for each tensor")
    return sorted(set(names))
