"""The embedding and the head of a base: the two matrices that have a row for each token."""

from collections.abc import Iterator

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.models.adapters.lora import EMBEDDING, HEAD
from shadegrad.models.formats.tensors import Stored
from shadegrad.models.sources.opening import Source
from shadegrad.runtime import host

_PIECE = 1 << 20
"""Elements that are converted at once."""


def is_tied(source: Source) -> bool:
    return f"{HEAD}.weight" not in source.tensors


def token_matrix(source: Source, name: str) -> Stored:
    """`EMBEDDING` or `HEAD`."""
    return source.tensors[f"{EMBEDDING if is_tied(source) else name}.weight"]


def float_rows(matrix: Stored) -> Iterator[Array]:
    """Its rows in f32, a few at a time."""
    stored, (count, width) = matrix.read(), matrix.shape
    step = max(_PIECE // width, 1)
    for first in range(0, count, step):
        piece = stored[first : first + step]
        values = host.dequantize(piece, matrix.dtype) if matrix.dtype.quantized else piece
        yield values.astype(np.float32).reshape(-1, width)
