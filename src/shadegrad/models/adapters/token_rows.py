"""The embedding and the head of a base: the two matrices that have a row for each token."""

from collections.abc import Iterator

from shadegrad.core.dtypes import Array
from shadegrad.models.adapters.lora import EMBEDDING, HEAD
from shadegrad.models.formats.conversion import decode_rows, row_runs
from shadegrad.models.formats.tensors import Stored
from shadegrad.models.sources.opening import Source


def is_tied(source: Source) -> bool:
    return f"{HEAD}.weight" not in source.tensors


def token_matrix(source: Source, name: str) -> Stored:
    """`EMBEDDING` or `HEAD`."""
    return source.tensors[f"{EMBEDDING if is_tied(source) else name}.weight"]


def float_rows(matrix: Stored) -> Iterator[Array]:
    """Its rows in f32, a few at a time."""
    return (decode_rows(data, matrix.dtype) for _, _, data in row_runs(matrix))
