"""Reads the GGUF container. `gguf.GGUFReader` takes seconds over a vocabulary, and trusts any count."""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from shadegrad.core.dtypes import FLOATS, QUANTIZED, DType
from shadegrad.core.errors import ModelError
from shadegrad.core.view import Shape
from shadegrad.models.formats.disk import first_bytes
from shadegrad.models.formats.tensors import MappedFile, Stored
from shadegrad.models.formats.values import Values

MAGIC = b"GGUF"
MAX_ENTRIES = 1 << 16
"""The most keys, and the most tensors, in a file."""
MAX_ITEMS = 1 << 23
"""The most items in all arrays together."""
MAX_HEADER_BYTES = 1 << 28
GGML_TYPES = {dtype: GGMLQuantizationType[dtype.upper()] for dtype in (*FLOATS, *QUANTIZED)}
_DTYPES = {int(code): dtype for dtype, code in GGML_TYPES.items()}
_TYPE_NAMES = {int(code): code.name for code in GGMLQuantizationType}
_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")

Field = tuple[Any, GGUFValueType, GGUFValueType | None]
"""A value, its type and, for an array, the type of its items."""


class GgufFile(NamedTuple):
    fields: dict[str, Field]
    tensors: dict[str, Stored]
    paths: tuple[Path, ...]

    @property
    def values(self) -> dict[str, Any]:
        return {key: field[0] for key, field in self.fields.items()}


class _Header:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at, self.items = path, data, len(MAGIC), 0
        self.end = min(len(data), MAX_HEADER_BYTES)

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {cause}")

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > self.end:
            if self.at > MAX_HEADER_BYTES:
                raise self.damaged(
                    f"its header claims {self.at:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
                )
            raise ModelError(f"{self.path} is truncated: it ends within its header; download it again")
        return self.data[start : self.at]

    def number(self, kind: struct.Struct) -> int:
        return int(kind.unpack(self.take(kind.size))[0])

    def count(self, what: str, most: int, kind: struct.Struct = _U64) -> int:
        count = self.number(kind)
        if count > most:
            raise self.damaged(f"its header claims {count:,} {what}, and the limit is {most:,}")
        return count

    def string(self, errors: str = "strict") -> str:
        try:
            return self.take(_U64.unpack(self.take(8))[0]).decode(errors=errors)
        except UnicodeDecodeError:
            raise self.damaged(f"the text before byte {self.at:,} is not UTF-8") from None

    def field(self, key: str) -> Field:
        kind, item, count = self.number(_U32), None, 1
        if kind == GGUFValueType.ARRAY:
            item, count = self.number(_U32), self.count(f"items in {key}", MAX_ITEMS - self.items)
            self.items += count
        each: Any = kind if item is None else item
        if each == GGUFValueType.STRING:
            # Names and descriptions may be in any encoding, as nothing is computed from them.
            errors = "replace" if key.startswith(("general.", "quantize.")) else "strict"
            values = [self.string(errors) for _ in range(count)]
        elif each in GGUFReader.gguf_scalar_to_np:
            dtype = np.dtype(GGUFReader.gguf_scalar_to_np[each])
            values = np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        else:
            raise self.damaged(f"{key} has the unknown value type {each}")
        if item is None:
            return values[0], GGUFValueType(kind), None
        return values, GGUFValueType.ARRAY, GGUFValueType(item)

    def tensor(self, name: str) -> tuple[DType, Shape, int]:
        shape = tuple(self.number(_U64) for _ in range(self.count(f"axes for {name}", 4, _U32)))[::-1]
        code, offset = self.number(_U32), self.number(_U64)
        if code not in _DTYPES:
            raise ModelError(
                f"{self.path}: {name} has the tensor type {_TYPE_NAMES.get(code, code)}; "
                f"shadegrad reads {', '.join(GGML_TYPES).upper()}. Choose another file of this model, "
                "such as its Q4_K_M or Q8_0, or its safetensors"
            )
        if not shape or not 0 < math.prod(shape) < 1 << 40 or shape[-1] % _DTYPES[code].block:
            raise self.damaged(f"{name} claims the shape {shape} in {_DTYPES[code]}")
        return _DTYPES[code], shape, offset

    def entries(self, count: int, read: Any) -> dict[str, Any]:
        entries = {}
        for _ in range(count):
            name = self.string()
            if name in entries or not (0 < len(name) < 1024 and name.isprintable()):
                raise self.damaged(f"the name {name[:80]!r} is malformed or comes twice")
            entries[name] = read(name)
        return entries


def _read_one(path: Path) -> GgufFile:
    if not first_bytes(path).startswith(MAGIC):
        raise ModelError(f"{path} is not a GGUF file: it does not start with {MAGIC.decode()}")
    mapped = MappedFile(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = _Header(path, data)
        if (version := header.number(_U32)) not in (2, 3):
            came = "is big-endian" if version >> 24 in (2, 3) else f"has GGUF version {version}"
            raise ModelError(f"{path} {came}; shadegrad reads little-endian files of versions 2 and 3")
        tensor_count, key_count = header.count("tensors", MAX_ENTRIES), header.count("keys", MAX_ENTRIES)
        fields = header.entries(key_count, header.field)
        places = header.entries(tensor_count, header.tensor)
    result = GgufFile(fields, {}, (path,))
    alignment = Values(result.values, path).whole("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    start = end = header.at + -header.at % alignment
    for name, (dtype, shape, offset) in sorted(places.items(), key=lambda entry: entry[1][2]):
        if start + offset != end + -end % alignment:
            raise header.damaged(f"{name} does not start where the tensor before it ends")
        end = start + offset + dtype.nbytes(math.prod(shape))
        result.tensors[name] = mapped.tensor(dtype, shape, start + offset)
    if places and end > mapped.size:
        raise ModelError(
            f"{path} is truncated: it has {mapped.size:,} bytes, but needs {end:,}; download it again"
        )
    return result


def read_gguf(path: Path) -> GgufFile:
    """A file or, given any shard of a split one, all of them."""
    given = _read_one(path)
    count = Values(given.values, path).whole("split.count", 1, 99_999, 0)
    if count <= 1:
        return given
    if not (match := _SHARD.fullmatch(path.name)):
        raise ModelError(
            f"{path} is one of {count} shards, whose names must end as -00001-of-{count:05}.gguf"
        )
    paths = tuple(path.with_name(f"{match[1]}-{index + 1:05}-of-{count:05}.gguf") for index in range(count))
    fields, tensors = given.fields, dict[str, Stored]()
    for index, each in enumerate(paths):
        shard = given if each == path else _read_one(each)
        if shard.values.get("split.no") != index or tensors.keys() & shard.tensors.keys():
            raise ModelError(f"{each} is not shard {index + 1} of this model, though its name says so")
        fields = shard.fields if index == 0 else fields
        tensors |= shard.tensors
    return GgufFile(fields, tensors, paths)
