"""Tensors that are still in their files."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array, DType
from shadegrad.core.errors import ModelError
from shadegrad.core.view import Shape


class Stored(NamedTuple):
    """A tensor in a file."""

    dtype: DType
    shape: Shape
    read: Callable[[], Array]
    """Its values or, for a quantised type, its blocks as bytes on the last axis. Mapped where possible."""


Tensors = Mapping[str, Stored]
"""By GGUF's names and in its layout. The layers say which there are, and `blk.N.` goes before a block's."""


class MappedFile:
    """Maps each tensor separately, so that its pages are released when it is freed."""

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
