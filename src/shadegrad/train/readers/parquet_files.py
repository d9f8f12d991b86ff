"""Reads the columns of a Parquet file that records use. It is imported only when there is such a file."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shadegrad.core.errors import DataError
from shadegrad.train.readers import data_files
from shadegrad.train.readers.layouts import Layout
from shadegrad.train.readers.record_values import is_absent, spelled, text_of

_BATCH = 1024
_VALUE_BYTES = 16
"""What each value counts towards the limit beside its text, about as much as its name would take in JSON."""
_UNREAD = object()
"""Stands for the value of a column that is not loaded, so that the column is listed as ignored."""


def parquet_values(path: Path, layout_of: Callable[[list[str]], Layout]) -> Iterator[tuple[str, Any]]:
    """Each row after its place."""
    try:
        # Given a name, pyarrow would take some for addresses.
        with path.open("rb") as stream:
            data_files.refuse_pointer(path, stream.read(64))
            yield from _rows(path, stream, layout_of)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if reason := getattr(error, "strerror", None):
            raise DataError(f"{path} cannot be read: {reason}") from None
        raise DataError(
            f"{path} is damaged or is not a Parquet file; fetch or write it again ({error})"
        ) from None


def _rows(
    path: Path, stream: BinaryIO, layout_of: Callable[[list[str]], Layout]
) -> Iterator[tuple[str, Any]]:
    file = pq.ParquetFile(stream)
    names = [each for each in file.schema_arrow.names if not each.startswith("__index_level_")]
    try:
        layout = layout_of(names)
        if not layout.formats:
            raise layout.unmet()
        needed = layout.needed()
        _check_size(stream, file.metadata, needed)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    unread, number = dict.fromkeys(names, _UNREAD), 0
    for batch in _batches(file, needed, _BATCH):
        columns = [_column(batch[name], name, path, number) for name in needed]
        for values in zip(*columns, strict=True):
            number += 1
            yield f"{path}, row {number}", unread | dict(zip(needed, values, strict=True))


def _batches(file: Any, names: list[str], size: int) -> Iterator[Any]:
    """Nested columns cannot be read across row groups if each group has its own dictionary."""
    for group in range(file.num_row_groups):
        yield from file.iter_batches(size, [group], names, use_threads=False)


def _check_size(stream: BinaryIO, metadata: Any, names: list[str]) -> None:
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    if max(metadata.num_rows, sum(each.num_rows for each in groups)) > data_files.MAX_RECORDS:
        raise data_files.too_many()
    leaves = {at: metadata.schema.column(at) for at in range(metadata.num_columns)}
    starts = tuple(f"{name}." for name in names)
    leaves = {at: leaf for at, leaf in leaves.items() if f"{leaf.path}.".startswith(starts)}
    chunks = [(leaf, group.column(at)) for group in groups for at, leaf in leaves.items()]
    size = sum(chunk.num_values * (_VALUE_BYTES + max(leaf.length, 0)) for leaf, chunk in chunks)
    _within_limit(max(size, sum(chunk.total_uncompressed_size for _, chunk in chunks)))
    # The metadata counts a repeated text once. As dictionaries, texts can be measured without being copied.
    # JSON and deltas cannot be read so, and are measured a few rows at a time.
    copied = {leaf.path for leaf, chunk in chunks if any("DELTA" in each for each in chunk.encodings)}
    copied |= {leaf.path for leaf in leaves.values() if leaf.logical_type.type == "JSON"}
    texts = {leaf.path for leaf in leaves.values() if leaf.physical_type == "BYTE_ARRAY"}
    file = pq.ParquetFile(stream, metadata=metadata, read_dictionary=sorted(texts - copied))
    for batch in _batches(file, names, 16 if texts & copied else 16 * _BATCH):
        size += sum(map(_text_bytes, batch.columns))
        _within_limit(size)


def _within_limit(size: int) -> None:
    if size > data_files.MAX_BYTES:
        raise DataError(
            f"unpacked, the data is larger than the limit of {data_files.MAX_BYTES >> 20} MiB; "
            "train on a part of it"
        )


def _text_bytes(array: Any) -> int:
    if isinstance(array, pa.ExtensionArray):
        return _text_bytes(array.storage)
    if pa.types.is_struct(array.type):
        return sum(map(_text_bytes, array.flatten()))
    if array.type.num_fields:
        return _text_bytes(array.values)
    if pa.types.is_dictionary(array.type) and not pa.types.is_primitive(array.type.value_type):
        return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices), min_count=0).as_py())
    return int(array.nbytes)


def _column(array: Any, name: str, path: Path, before: int) -> list[Any]:
    try:
        return list(map(_converter(array.type), array.to_pylist()))
    except (ValueError, OverflowError, RecursionError) as error:
        if len(array) == 1:
            raise DataError(f"{path}, row {before + 1}: {name} cannot be read: {error}") from None
    return [_column(array[at : at + 1], name, path, before + at)[0] for at in range(len(array))]


def _converter(kind: Any) -> Callable[[Any], Any]:
    """From a value of that type to what JSON would hold."""
    convert = _present(kind)
    return lambda value: None if is_absent(value) else convert(value)


def _present(kind: Any) -> Callable[[Any], Any]:
    if pa.types.is_struct(kind):
        # A struct has the fields of all the rows, with null for those that this row lacks.
        fields = {each.name: _converter(each.type) for each in kind}
        return lambda value: {name: fields[name](x) for name, x in value.items() if not is_absent(x)}
    if pa.types.is_map(kind):
        item = _converter(kind.item_type)
        return lambda value: {str(name): item(each) for name, each in value}
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda value: json.loads(value, parse_float=spelled)
    if kind.num_fields and hasattr(kind, "value_type"):
        item = _converter(kind.value_type)
        return lambda value: list(map(item, value))
    if pa.types.is_float32(kind) or pa.types.is_float16(kind):
        # As a double, 0.1 would be 0.10000000149.
        short = np.float32 if pa.types.is_float32(kind) else np.float16
        return lambda value: float(str(short(value)))
    if pa.types.is_duration(kind):
        return str
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        return lambda value: text_of(value, "the value")
    return lambda value: value
