"""Elementwise +, -, *, / and comparisons between tensors and numbers, with NumPy's broadcasting."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Array, Case, Draw, Input, integers, normal, uniform
from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, PLAIN, QUANTIZED, DType, promote
from shadegrad.core.errors import ArgumentTypeError
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames.elementwise import elementwise
from shadegrad.runtime.op import Op, register

RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _common_type(a: Any, b: Any) -> DType:
    view, other = (a, b) if isinstance(a, View) else (b, a)
    if isinstance(other, View):
        return promote(view.dtype, other.dtype)
    number = BOOL if isinstance(other, bool) else I32 if isinstance(other, int) else F32
    return view.dtype if view.dtype in FLOATS else promote(view.dtype, number)


def _plan(planner: Planner, operation: str, a: Any, b: Any, dtype: DType, result_type: DType) -> View:
    views = {name: value for name, value in (("a", a), ("b", b)) if isinstance(value, View)}
    params = {name: _scalar(name, value, dtype) for name, value in (("a", a), ("b", b)) if name not in views}
    result = planner.new(checks.common_shape(**views), result_type)
    constants: dict[str, str | bool] = {"operation": operation, "floats": dtype in FLOATS}
    planner.add(
        elementwise("arithmetic.wgsl.j2", planner.limits, views, {"result": result}, constants, params, 1)
    )
    return result


class Compare(Op):
    name = "compare"
    numbers = ("b",)

    def plan(self, planner: Planner, a: View, b: Any, relation: str) -> View:
        dtype = _common_type(a, b)
        if isinstance(b, float) and dtype in FLOATS:
            # As in NumPy, so that a tensor made from 0.1 equals 0.1.
            b = _scalar("b", b, dtype, rounded_to=dtype)
        return _plan(planner, checks.one_of("relation", relation, RELATIONS), a, b, dtype, BOOL)

    def reference(self, a: Array, b: Any, relation: str) -> Array:
        return np.asarray(getattr(operator, relation)(a, b))

    def cases(self) -> Iterator[Case]:
        yield Case(a=Input((9, 33), "i32", normal(2)), b=0, relation="ne")
        yield Case(a=Input((9, 64)), b=Input((9, 1), "f16"), relation="le")

    def draw(self, draw: Draw) -> Case:
        shape = draw.shape()
        a, b = (draw.tensor(name, draw.broadcast(name, shape), PLAIN, integers(0, 2)) for name in "ab")
        return Case(a=a, b=b, relation=draw.choice("relation", RELATIONS))


class Arithmetic(Op):
    numbers = ("a", "b")

    def __init__(self, name: str, function: Callable[[Any, Any], Any]) -> None:
        self.name, self._function = name, function

    def plan(self, planner: Planner, a: Any, b: Any) -> View:
        dtype = _common_type(a, b)
        if self.name == "sub" and dtype == BOOL:
            raise ArgumentTypeError("both sides are bool; convert one with astype('i32')")
        dtype = F32 if self.name == "div" and dtype not in FLOATS else dtype
        return _plan(planner, self.name, a, b, dtype, dtype)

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
        shape = draw.shape()
        a = draw.tensor("a", draw.broadcast("a", shape), (*FLOATS, I32, BOOL, *QUANTIZED), normal(9))
        if draw.flag("scalar"):
            return Case(a=a, b=draw.choice("b", (3, -0.5)))
        return Case(a=a, b=draw.tensor("b", draw.broadcast("b", shape), (*FLOATS, I32), uniform(1, 9)))


def _scalar(name: str, value: Any, dtype: DType, rounded_to: DType = F32) -> int | float:
    if dtype not in FLOATS:
        return checks.whole(name, int(value))
    if isinstance(value, int):
        return checks.number(name, int(value))
    with np.errstate(over="ignore"):
        return float(rounded_to.numpy.type(value))


register(Compare())
for _name, _function in (("add", np.add), ("sub", np.subtract), ("mul", np.multiply), ("div", np.divide)):
    register(Arithmetic(_name, _function))
