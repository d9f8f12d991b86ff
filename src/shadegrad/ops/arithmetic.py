"""Elementwise +, -, * and / between tensors and numbers, with NumPy's broadcasting."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Array, Case, Draw, Input, normal, uniform
from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, QUANTIZED, DType, promote
from shadegrad.core.errors import ArgumentTypeError
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames.elementwise import elementwise
from shadegrad.runtime.op import Op, register


class Arithmetic(Op):
    numbers = ("a", "b")

    def __init__(self, name: str, function: Callable[[Any, Any], Any]) -> None:
        self.name, self._function = name, function

    def plan(self, planner: Planner, a: Any, b: Any) -> View:
        views = {name: value for name, value in (("a", a), ("b", b)) if isinstance(value, View)}
        dtype = self._result_type(a, b) if "a" in views else self._result_type(b, a)
        result = planner.new(checks.common_shape(**views), dtype)
        params = {
            name: _scalar(name, value, dtype) for name, value in (("a", a), ("b", b)) if name not in views
        }
        constants = {"operation": self.name}
        planner.add(
            elementwise("arithmetic.wgsl.j2", planner.limits, views, {"result": result}, constants, params, 1)
        )
        return result

    def _result_type(self, view: View, other: Any) -> DType:
        if isinstance(other, View):
            dtype = promote(view.dtype, other.dtype)
        elif view.dtype in FLOATS:
            dtype = view.dtype
        else:
            kind = (
                BOOL
                if isinstance(other, bool | np.bool_)
                else I32
                if isinstance(other, int | np.integer)
                else F32
            )
            dtype = promote(view.dtype, kind)
        if self.name == "sub" and dtype == BOOL:
            raise ArgumentTypeError("both sides are bool; convert one with astype('i32')")
        return F32 if self.name == "div" and dtype not in FLOATS else dtype

    def reference(self, a: Any, b: Any) -> Array:
        return np.asarray(self._function(a, b))

    def cases(self) -> Iterator[Case]:
        divisors = uniform(1, 9)
        yield Case(a=Input((4, 1024)), b=Input((4, 1024), fill=divisors))
        yield Case(a=Input((3, 5, 7), "f16", layout="transposed"), b=Input((5, 1), "f16", divisors))
        yield Case(a=Input((65,), "i32", normal(1000)), b=3)
        yield Case(a=2.5, b=Input((65,), "bf16", divisors))

    def perf_cases(self) -> Iterator[Case]:
        yield Case(a=Input((512, 4096)), b=Input((512, 4096), fill=uniform(1, 9)))

    def draw(self, draw: Draw) -> Case:
        shape = (*draw.batch(), draw.length("rows", 40, huge=1 << 20), draw.length("cols", 600, huge=1 << 20))
        a = draw.tensor("a", draw.broadcast("a", shape), (*FLOATS, I32, BOOL, *QUANTIZED), normal(9))
        if draw.flag("scalar"):
            return Case(a=a, b=draw.choice("b", (3, -0.5)))
        return Case(a=a, b=draw.tensor("b", draw.broadcast("b", shape), (*FLOATS, I32), uniform(1, 9)))


def _scalar(name: str, value: Any, dtype: DType) -> int | float:
    if dtype not in FLOATS:
        return checks.whole(name, int(value))
    if isinstance(value, int):
        return checks.number(name, int(value))
    if isinstance(value, np.complexfloating):
        raise ArgumentTypeError(f"{name} is {value!r}; give a real number")
    with np.errstate(over="ignore"):
        return float(np.float32(value))


for _name, _function in (("add", np.add), ("sub", np.subtract), ("mul", np.multiply), ("div", np.divide)):
    register(Arithmetic(_name, _function))
