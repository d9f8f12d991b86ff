"""Elementwise choices between tensors and numbers, with NumPy's broadcasting."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, integers, normal
from shadegrad.core.dtypes import FLOATS, PLAIN, Q8_0, Array, DType
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.promotion import combine, common_type
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """`a` where the condition is not zero, and `b` elsewhere."""
    result: Tensor = WHERE.run({"condition": condition, "a": a, "b": b})
    return result


def maximum(a: Any, b: Any) -> Tensor:
    """The larger of each pair, or NaN if either is."""
    result: Tensor = MAXIMUM.run({"a": a, "b": b})
    return result


def minimum(a: Any, b: Any) -> Tensor:
    """The smaller of each pair, or NaN if either is."""
    result: Tensor = MINIMUM.run({"a": a, "b": b})
    return result


def clip(x: Any, low: Any = None, high: Any = None) -> Tensor:
    """minimum(maximum(x, low), high). A bound that is None is not applied."""
    result: Tensor = CLIP.run({"x": x, "low": low, "high": high})
    return result


def _plan(planner: Planner, operation: str, dtype: DType, **values: Any) -> View:
    return combine(planner, "select.wgsl.j2", operation, values, dtype, rounded_to=dtype)


def _draw_value(draw: Draw, name: str, shape: Shape) -> Any:
    if draw.choice(f"{name}_number", (False, False, True)):
        return draw.choice(name, (2, -0.5))
    return draw.tensor(name, draw.broadcast(name, shape), (*PLAIN, Q8_0), normal(3))


class Where(Op):
    name = "where"
    numbers = ("condition", "a", "b")
    saves = {"a": ("condition",), "b": ("condition",)}

    def plan(self, planner: Planner, condition: Any, a: Any, b: Any) -> View:
        condition = condition if isinstance(condition, View) else bool(condition)
        return _plan(planner, self.name, common_type(a, b), condition=condition, a=a, b=b)

    def reference(self, condition: Array, a: Any, b: Any) -> Array:
        return np.asarray(np.where(condition, a, b))

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], condition: Any, a: Any, b: Any
    ) -> dict[str, Tensor]:
        return {name: where(condition, *((grad, 0) if name == "a" else (0, grad))) for name in wanted}

    def cases(self) -> Iterator[Case]:
        yield Case(condition=Input((4, 64), "bool", integers(0, 1)), a=Input((4, 64)), b=-math.inf)
        yield Case(
            condition=Input((5, 1), "i32", integers(-1, 1)), a=7, b=Input((3, 5, 7), "i32", normal(1e8))
        )

    def grad_cases(self) -> Iterator[Case]:
        yield Case(condition=Input((3, 8), "bool", integers(0, 1)), a=Input((3, 8)), b=Input((3, 8)))

    def draw(self, draw: Draw) -> Case:
        shape = draw.shape()
        condition = draw.tensor("condition", draw.broadcast("condition", shape), PLAIN, integers(0, 1))
        return Case(condition=condition, a=_draw_value(draw, "a", shape), b=_draw_value(draw, "b", shape))


class Extremum(Op):
    numbers = ("a", "b")
    saves = {"a": ("a", "b", "result"), "b": ("a", "b", "result")}

    def __init__(self, name: str) -> None:
        self.name = name

    def plan(self, planner: Planner, a: Any, b: Any) -> View:
        return _plan(planner, self.name, common_type(a, b), a=a, b=b)

    def reference(self, a: Any, b: Any) -> Array:
        return np.asarray(getattr(np, self.name)(a, b))

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], result: Tensor, **sides: Any
    ) -> dict[str, Tensor]:
        # A tie gives each side half, as in PyTorch.
        share = where(sides["a"] == sides["b"], grad * 0.5, grad)
        return {name: where(result == sides[name], share, 0) for name in wanted}

    def cases(self) -> Iterator[Case]:
        yield Case(a=Input((4, 64)), b=Input((4, 64)))

    def grad_cases(self) -> Iterator[Case]:
        yield Case(a=Input((3, 8)), b=Input((3, 8)))

    def draw(self, draw: Draw) -> Case:
        shape = draw.shape()
        return Case(a=draw.tensor("a", shape, PLAIN, normal(3)), b=_draw_value(draw, "b", shape))


class Clip(Op):
    name = "clip"
    aliases = ("CLAMP",)
    numbers = ("x", "low", "high")
    saves = {"x": ("result", "x"), "high": ("result", "x", "high"), "low": ("result", "x", "high")}

    def plan(self, planner: Planner, x: Any, low: Any = None, high: Any = None) -> View:
        dtype = common_type(*(value for value in (x, low, high) if value is not None))
        least, most = (-math.inf, math.inf) if dtype in FLOATS else (-checks.I32_MAX - 1, checks.I32_MAX)
        low, high = least if low is None else low, most if high is None else high
        return _plan(planner, self.name, dtype, x=x, low=low, high=high)

    def reference(self, x: Array, low: Any = None, high: Any = None) -> Array:
        raised = x if low is None else np.maximum(x, low)
        return np.asarray(raised if high is None else np.minimum(raised, high))

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], result: Tensor, x: Any, low: Any = None, high: Any = None
    ) -> dict[str, Tensor]:
        # The gradient goes to the first of x, high and low that the result equals.
        inside = result == x
        if wanted == {"x"}:
            return {"x": where(inside, grad, 0)}
        capped, rest = high is not None and result == high, where(inside, 0, grad)
        return {"x": where(inside, grad, 0), "high": where(capped, rest, 0), "low": where(capped, 0, rest)}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((4, 64)), low=-0.5, high=1)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 8)), low=Input((3, 8), fill=normal(1, -1)), high=Input((3, 8)))

    def draw(self, draw: Draw) -> Case:
        shape = draw.shape()
        bounds = {
            name: _draw_value(draw, name, shape) for name in ("low", "high") if not draw.flag(f"no_{name}")
        }
        return Case(x=draw.tensor("x", shape, PLAIN, normal(3)), **bounds)


WHERE = register(Where())
MAXIMUM = register(Extremum("maximum"))
MINIMUM = register(Extremum("minimum"))
CLIP = register(Clip())
