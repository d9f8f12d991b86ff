"""The type that tensors and Python numbers give together, and numbers as kernel parameters."""

from functools import reduce
from typing import Any

import numpy as np

from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, DType, promote
from shadegrad.core.view import View
from shadegrad.ops import checks


def common_type(*values: Any) -> DType:
    """Of views and numbers. A number takes a float tensor's type."""
    types = [value.dtype for value in values if isinstance(value, View)]
    dtype = reduce(promote, types, BOOL)
    for value in values:
        if not isinstance(value, View) and dtype not in FLOATS:
            dtype = promote(
                dtype, BOOL if isinstance(value, bool) else I32 if isinstance(value, int) else F32
            )
    return dtype


def scalar(name: str, value: Any, dtype: DType, rounded_to: DType = F32) -> int | float:
    """The parameter for a kernel that computes in `dtype`."""
    if dtype not in FLOATS:
        return checks.whole(name, int(value))
    with np.errstate(over="ignore"):
        return float(
            rounded_to.numpy.type(checks.number(name, int(value)) if isinstance(value, int) else value)
        )
