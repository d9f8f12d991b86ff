"""The copies of the embedding and the head that PEFT saves beside an adapter of either."""

import numpy as np

from shadegrad.core.dtypes import BF16, F16, FLOATS, Array, DType
from shadegrad.core.errors import ModelError
from shadegrad.models.adapters.token_rows import float_rows
from shadegrad.models.formats.tensors import Stored

_SMALLEST_HALF = 2.0**-24


def _differing(copy: Array, base: Array, copy_type: DType, base_type: DType) -> Array:
    """The rows that rounding to either type does not explain."""
    if base_type.quantized:
        share = min(2 ** (3 - 8 * base_type.block_bytes / base_type.block), 0.7)
        lengths = np.linalg.norm(base, axis=1)
        close = np.linalg.norm(copy - base, axis=1) <= share * np.maximum(lengths, lengths.mean())
    else:
        types = copy_type, base_type
        share = 2.0 ** (-7 if BF16 in types else -10 if F16 in types else -23)
        close = np.isclose(copy, base, share, _SMALLEST_HALF).all(1)
    return np.flatnonzero(~close)


def check_copy(name: str, copy: Stored, base: Stored) -> None:
    """PEFT loads the copy in place of the base's matrix, so one that differs makes another model."""
    cure = "merge the adapter with PEFT, and give the merged model"
    if copy.shape != base.shape or copy.dtype not in FLOATS:
        raise ModelError(
            f"{name} is {copy.dtype} of shape {copy.shape}, but the base's matrix has shape {base.shape}; "
            f"if tokens were added, {cure}"
        )
    first = 0
    for ours, theirs in zip(float_rows(copy), float_rows(base), strict=True):
        with np.errstate(all="ignore"):
            rows = _differing(ours, theirs, copy.dtype, base.dtype)
        if len(rows):
            raise ModelError(
                f"{name} differs from the base's matrix, first for token {first + rows[0]}; "
                f"give the model that the adapter was trained on, or {cure}"
            )
        first += len(ours)
