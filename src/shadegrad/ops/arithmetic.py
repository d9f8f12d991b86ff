"""Elementwise +, -, *, /, &, | and ^ between tensors and numbers, with NumPy's broadcasting."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, integers, normal, uniform
from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, QUANTIZED, Array
from shadegrad.core.errors import ArgumentTypeError
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames.elementwise import elementwise
from shadegrad.ops.promotion import combine, common_type
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_TEMPLATE = "arithmetic.wgsl.j2"
_SAVES: dict[str, dict[str, tuple[str, ...]]] = {
    "mul": {"a": ("b",), "b": ("a",)},
    "div": {"a": ("b",), "b": ("b", "result")},
}


class Arithmetic(Op):
    numbers = ("a", "b")

    def __init__(self, name: str, function: Callable[[Any, Any], Any], *aliases: str) -> None:
        self.name, self._function, self.aliases = name, function, aliases
        self.saves = _SAVES.get(name, {"a": (), "b": ()})

    def plan(self, planner: Planner, a: Any, b: Any) -> View:
        dtype = common_type(a, b)
        if self.name == "sub" and dtype == BOOL:
            raise ArgumentTypeError("both sides are bool; convert one with astype('i32')")
        dtype = F32 if self.name == "div" and dtype not in FLOATS else dtype
        return combine(planner, _TEMPLATE, self.name, {"a": a, "b": b}, dtype)

    def reference(self, a: Any, b: Any) -> Array:
        return np.asarray(self._function(a, b))

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], a: Any, b: Any, result: Tensor | None = None
    ) -> dict[str, Tensor]:
        if self.name == "mul":
            return {name: grad * other for name, other in (("a", b), ("b", a)) if name in wanted}
        of_a = grad / b if self.name == "div" else grad
        if self.name == "add" or "b" not in wanted:
            return {"a": of_a, "b": of_a}
        return {"a": of_a, "b": -(of_a if result is None else of_a * result)}

    def grad_cases(self) -> Iterator[Case]:
        yield Case(a=Input((3, 8)), b=Input((8,), fill=uniform(1, 9)))
        yield Case(a=2.5, b=Input((8,), fill=uniform(1, 9)))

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


class Bitwise(Op):
    """On bool it is the logical operator."""

    numbers = ("a", "b")

    def __init__(self, name: str) -> None:
        self.name = name

    def plan(self, planner: Planner, a: Any, b: Any) -> View:
        for name, value in (("a", a), ("b", b)):
            if common_type(value) in FLOATS:
                came = value.dtype if isinstance(value, View) else "a float"
                raise ArgumentTypeError(f"{name} is {came}; use bool or i32, such as a comparison's result")
        return combine(planner, _TEMPLATE, self.name, {"a": a, "b": b}, common_type(a, b))

    def reference(self, a: Any, b: Any) -> Array:
        return np.asarray(getattr(np, self.name)(a, b))

    def cases(self) -> Iterator[Case]:
        yield Case(a=Input((9, 33), "i32", normal(1e8)), b=Input((33,), "i32", normal(1e8)))

    def draw(self, draw: Draw) -> Case:
        shape = draw.shape()
        a, b = (draw.tensor(name, draw.broadcast(name, shape), (I32, BOOL), integers(-2, 2)) for name in "ab")
        return Case(a=a, b=draw.choice("b", (b, b, True, -6)))


class Accumulate(Op):
    """`into += source` in one pass, for gradients."""

    name = "accumulate"
    aliases = ("ACC",)

    def plan(self, planner: Planner, into: View, source: View) -> View:
        checks.typed("into", into)
        checks.broadcasts("source", source, into.shape, "into")
        inputs, state = {"source": source}, {"into": into}
        planner.add(elementwise("accumulate.wgsl.j2", planner.limits, inputs, state, flops=1, in_place=True))
        return into

    def reference(self, into: Array, source: Array) -> Array:
        return np.asarray(into + source)

    def cases(self) -> Iterator[Case]:
        yield Case(into=Input((4, 1024)), source=Input((4, 1024)))
        yield Case(into=Input((5, 7), "f16", layout="offset"), source=Input((7,)))

    def draw(self, draw: Draw) -> Case:
        shape = draw.shape()
        return Case(
            into=draw.tensor("into", shape), source=draw.tensor("source", draw.broadcast("source", shape))
        )


register(Accumulate())
register(Arithmetic("add", np.add, "ADD1"))
register(Arithmetic("sub", np.subtract))
register(Arithmetic("mul", np.multiply, "SCALE", "NEG"))
register(Arithmetic("div", np.divide))
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    register(Bitwise(_name))
