"""Saves and loads named tensors as safetensors files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import safetensors
import safetensors.numpy

from shadegrad.core.dtypes import BF16, Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, DataError
from shadegrad.core.files import as_path, replacing
from shadegrad.runtime import discovery, host
from shadegrad.runtime.creation import from_blocks
from shadegrad.runtime.device import Device
from shadegrad.runtime.tensor import Tensor, upload

_QUANTIZED = "shadegrad.quantized"
"""The format has no block types, so their tensors are stored as bytes. This metadata names their types."""
_STORED_TYPES = {
    "F64",
    "F32",
    "F16",
    "BF16",
    "BOOL",
    *(f"{kind}{n}" for kind in "IU" for n in (8, 16, 32, 64)),
}
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull` there",
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write; save it as safetensors",
    b"GGUF": "a GGUF file; open it with shadegrad.models.load",
}


def save(
    path: str | os.PathLike[str], tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes tensors or arrays to a safetensors file. An earlier file stays until the new one is whole."""
    if isinstance(path, Mapping):
        raise ArgumentTypeError("save: path is a dict; the path comes first, and then the tensors")
    target = as_path("save: path", path)
    if not isinstance(tensors, Mapping):
        raise ArgumentTypeError(
            f"save: tensors is a {type(tensors).__name__}; give a dict of names and tensors"
        )
    notes = {} if metadata is None else metadata
    if not isinstance(notes, Mapping) or not all(map(_is_text, [*notes, *notes.values()])):
        raise ArgumentTypeError(
            "save: metadata must be a dict of strings; convert values with str or json.dumps"
        )
    if _QUANTIZED in notes:
        raise ArgumentError(f"save: the metadata key {_QUANTIZED!r} is reserved; choose another")
    arrays = {name: _stored(name, value) for name, value in tensors.items()}
    if types := {name: x.dtype for name, x in tensors.items() if isinstance(x, Tensor) and x.dtype.quantized}:
        notes = {**notes, _QUANTIZED: json.dumps(types)}
    try:
        data = safetensors.numpy.save(arrays, dict(notes) or None)
        with replacing(target) as file:
            file.write(data)
    except (OSError, safetensors.SafetensorError) as error:
        raise DataError(
            f"save: {target} could not be written: {getattr(error, 'strerror', None) or error}"
        ) from None


def _is_text(value: Any) -> bool:
    """A lone surrogate, as in a file name that is not UTF-8, cannot be stored."""
    return isinstance(value, str) and value == value.encode(errors="ignore").decode()


def _stored(name: Any, value: Any) -> Array:
    if not _is_text(name) or name == "__metadata__":
        raise ArgumentTypeError(f"save: a name is {name!r}; give any string but '__metadata__'")
    if not isinstance(value, Tensor):
        array = host.as_array(value, f"save: {name}")
    elif not value.dtype.quantized:
        array = value.numpy()
    elif value.dtype.nbits or value._view.raw() is None:
        raise ArgumentError(
            f"save: {name} is {value.dtype}, and is not made of whole ggml blocks; save its astype('f32')"
        )
    else:
        array = value.blocks()
    # The library takes an array's memory as it lies, whatever its strides.
    return np.asarray(array, order="C")


@overload
def load(
    path: str | os.PathLike[str],
    device: Device | str | None = None,
    *,
    return_metadata: Literal[False] = False,
) -> dict[str, Tensor]: ...
@overload
def load(
    path: str | os.PathLike[str], device: Device | str | None = None, *, return_metadata: Literal[True]
) -> tuple[dict[str, Tensor], dict[str, str]]: ...
def load(
    path: str | os.PathLike[str], device: Device | str | None = None, *, return_metadata: bool = False
) -> dict[str, Tensor] | tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of a safetensors file by name, with types as in `tensor`, and if asked its metadata."""
    source, on = as_path("load: path", path), discovery.device(device)
    with _opened(source) as file:
        metadata = dict(file.metadata() or {})
        types = _quantized_types(source, metadata.pop(_QUANTIZED, "{}"))
        tensors = {name: _read(source, file, name, types.get(name), on) for name in file.keys()}  # noqa: SIM118
    return (tensors, metadata) if return_metadata else tensors


def _opened(path: Path) -> Any:
    try:
        if not path.is_file():
            raise DataError(f"load: {path} is {'not a file' if path.exists() else 'missing'}")
        with path.open("rb") as file:
            start = file.read(32)
        return safetensors.safe_open(path, "numpy")
    except OSError as error:
        raise DataError(f"load: {path} cannot be read: {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        damaged = f"truncated, damaged or not a safetensors file ({error}); save or download it again"
        what = next((what for magic, what in _OTHER_FILES.items() if start.startswith(magic)), damaged)
        raise DataError(f"load: {path} is {what}") from None


def _quantized_types(path: Path, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError, RecursionError):
        raise DataError(f"load: {path} has a damaged {_QUANTIZED!r} in its metadata; save it again") from None


def _read(path: Path, file: Any, name: str, quantized: Any, device: Device) -> Tensor:
    what, stored = f"load: {name} in {path}", file.get_slice(name).get_dtype()
    if stored not in _STORED_TYPES:
        raise DataError(f"{what} has the type {stored}; convert it to F32, F16 or BF16 where it was made")
    if stored == "BF16":
        # NumPy knows the type only once this has been asked for.
        _ = BF16.numpy
    array = file.get_tensor(name)
    if quantized is None:
        return upload(array, None, device, what)
    try:
        return from_blocks(array, quantized, device)
    except (ArgumentError, ArgumentTypeError) as error:
        raise DataError(f"{what} is not the {quantized} that the metadata says it is ({error})") from None
