"""Writes the GGUF container."""

import struct
from collections.abc import Iterable, Mapping
from io import BufferedWriter
from pathlib import Path
from typing import Any, cast

from gguf import GGUFValueType, GGUFWriter, WriterState

from shadegrad.core.dtypes import F32, Array, DType
from shadegrad.core.files import replacing
from shadegrad.models.formats.conversion import byte_sizes, pieces, progress_bar
from shadegrad.models.formats.disk import writing
from shadegrad.models.formats.gguf_reader import GGML_TYPES, Field
from shadegrad.models.formats.tensors import Tensors

_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
}
_ITEM_TYPES = _VALUE_TYPES | {int: GGUFValueType.INT32}
"""As llama.cpp's converter writes arrays."""
_OF_THE_CONTAINER = ("split.", "general.alignment", "general.architecture")


class _Writer(GGUFWriter):
    def _pack_val(
        self, val: Any, vtype: GGUFValueType, add_vtype: bool, sub_type: GGUFValueType | None = None
    ) -> bytes:
        # The library refuses an empty array, but llama.cpp needs the merges' key even with no merges.
        if val == []:
            return struct.pack("<IIQ", vtype, sub_type, 0)
        return super()._pack_val(val, vtype, add_vtype, sub_type)


def as_field(value: Any) -> Field:
    if isinstance(value, list):
        return value, GGUFValueType.ARRAY, _ITEM_TYPES[type(value[0])]
    return value, _VALUE_TYPES[type(value)], None


def write_file(
    output: Path,
    architecture: str,
    fields: Mapping[str, Field],
    tensors: Tensors,
    types: Mapping[str, DType],
    *,
    model: str,
    progress: bool = False,
    computed: Mapping[str, Iterable[Array]] | None = None,
) -> None:
    """The file appears whole or not at all. `model` is what messages call the tensors' owner.

    `computed` has the bytes, piece by piece, of tensors that are more than a conversion of what is stored.
    """
    writer, sizes = _Writer(None, architecture), byte_sizes(tensors, types)
    for key, (value, kind, item) in fields.items():
        if not key.startswith(_OF_THE_CONTAINER):
            writer.add_key_value(key, value, kind, item)
    for name, size in sizes.items():
        writer.add_tensor_info(name, tensors[name].shape, F32.numpy, size, GGML_TYPES[types[name]])
    bar = progress_bar("Writing", sum(sizes.values()), progress)
    with writing(output), replacing(output) as file, bar as advance:
        writer.fout, writer.state = [cast(BufferedWriter, file)], WriterState.EMPTY
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, stored in tensors.items():
            writer.write_padding(file, file.tell())
            for piece in (computed or {}).get(name) or pieces(stored, types[name], f"{model}: {name}"):
                # The writer would use NumPy's `tofile`, which can overlook a full disk.
                advance(file.write(piece.data))
        writer.write_padding(file, file.tell())
