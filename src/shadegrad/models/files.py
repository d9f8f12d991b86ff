"""What the readers of model files share."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shadegrad.core.cases import Array
from shadegrad.core.dtypes import DType
from shadegrad.core.errors import ModelError
from shadegrad.core.view import Shape
from shadegrad.models.description import Stored

_MAX_JSON_BYTES = 64 << 20
_LFS_POINTER = b"version https://git-lfs"


def first_bytes(path: Path, count: int = 64) -> bytes:
    """Raises for a file that is missing or only a placeholder."""
    if not path.is_file():
        raise ModelError(f"{path} is {'not a file' if path.exists() else 'missing'}")
    try:
        with path.open("rb") as file:
            start = file.read(count)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None
    if not start:
        raise ModelError(f"{path} is empty; download it again")
    if start.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")
    return start


def read_json(path: Path) -> dict[str, Any]:
    data = first_bytes(path, _MAX_JSON_BYTES + 1)
    if len(data) > _MAX_JSON_BYTES:
        raise ModelError(f"{path} is larger than the limit of {_MAX_JSON_BYTES >> 20} MiB")
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return values


class MappedFile:
    """Maps each tensor on its own, so that its pages leave the process with it."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path.absolute(), path.stat().st_size
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, int] | None:
        return (self.path.stat().st_size, self.path.stat().st_mtime_ns) if self.path.exists() else None

    def tensor(self, dtype: DType, shape: Shape, offset: int) -> Stored:
        def read() -> Array:
            if self._current_stamp() != self._stamp:
                raise ModelError(f"{self.path} has changed since it was opened")
            data = np.asarray(np.memmap(self.path, np.uint8, "r", offset, dtype.nbytes(math.prod(shape))))
            return data.reshape(*shape[:-1], -1) if dtype.quantized else data.view(dtype.numpy).reshape(shape)

        return Stored(dtype, shape, read)


def check_tensors(model: object, found: Mapping[str, Stored], wanted: Mapping[str, Shape]) -> None:
    def some(names: list[str]) -> str:
        return names[0][:200] + (f" and {len(names) - 1} more" if names[1:] else "")

    if missing := [name for name in wanted if name not in found]:
        raise ModelError(f"{model} lacks the tensor {some(missing)}")
    if extra := [name for name in found if name not in wanted]:
        raise ModelError(f"{model} has the tensor {some(extra)}, for which its architecture has no place")
    for name, shape in wanted.items():
        if found[name].shape != shape:
            raise ModelError(
                f"{model}: {name} has shape {found[name].shape}, but its settings call for {shape}"
            )
