"""Tensors and Python numbers in one call: their common type, and the kernel that takes both."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, DType, promote
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames.elementwise import elementwise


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


def combine(
    planner: Planner,
    template: str,
    operation: str,
    values: Mapping[str, Any],
    dtype: DType,
    *,
    result_type: DType | None = None,
    rounded_to: DType = F32,
    **more_params: int,
) -> View:
    """An elementwise `operation`, computed in `dtype`, of numbers and of views that broadcast together."""
    views = {name: value for name, value in values.items() if isinstance(value, View)}
    params = {name: scalar(name, values[name], dtype, rounded_to) for name in values if name not in views}
    params |= more_params
    result = planner.new(checks.common_shape(**views) if views else (), result_type or dtype)
    constants: dict[str, str | bool] = {"operation": operation, "floats": dtype in FLOATS}
    planner.add(elementwise(template, planner.limits, views, {"result": result}, constants, params, flops=1))
    return result
