"""Elementwise comparisons, and the tests for NaN and infinity. They give bool."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, integers, normal
from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, PLAIN, Array
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.frames.elementwise import elementwise
from shadegrad.ops.promotion import combine, common_type
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_OUTCOMES = {"eq": 0b0010, "ne": 0b1101, "lt": 0b0001, "le": 0b0011, "gt": 0b0100, "ge": 0b0110}
"""From the lowest bit, whether each holds for less, equal, greater and NaN. So all share one shader."""
RELATIONS = tuple(_OUTCOMES)
_I32_MIN = -checks.I32_MAX - 1
_BEYOND_F32 = 1e300
"""It stands for the Python integers that no float holds."""


def isnan(x: Any) -> Tensor:
    """Where `x` is NaN."""
    return _classify("isnan", x)


def isinf(x: Any) -> Tensor:
    """Where `x` is an infinity of either sign."""
    return _classify("isinf", x)


def isfinite(x: Any) -> Tensor:
    """Where `x` is neither NaN nor an infinity."""
    return _classify("isfinite", x)


def _classify(name: str, x: Any) -> Tensor:
    result: Tensor = _CLASSES[name].run({"x": x})
    return result


def _among_integers(relation: str, number: float) -> tuple[str, int]:
    """A comparison with an i32 that holds for the same integers as this one."""
    if not _I32_MIN <= number <= checks.I32_MAX or (number != int(number) and relation in ("eq", "ne")):
        # All integers give one answer.
        return "ge" if getattr(operator, relation)(0, number) else "lt", _I32_MIN
    return relation, math.ceil(number) if relation in ("lt", "ge") else math.floor(number)


def _among_floats(relation: str, number: float) -> tuple[str, float]:
    """The same with an f32."""
    near = float(np.float32(number))
    if near == number or math.isnan(number):
        return relation, near
    if relation in ("eq", "ne"):
        return relation, math.nan
    # No f32 lies between the two, so only an element that equals `near` needs thought.
    return relation[0] + ("e" if getattr(operator, relation)(near, number) else "t"), near


class Compare(Op):
    name = "compare"
    numbers = ("b",)

    def plan(self, planner: Planner, a: View, b: Any, relation: str, exact: bool = False) -> View:
        """As in NumPy, a Python number takes a float tensor's type, and NumPy's own are `exact`."""
        relation, dtype = checks.one_of("relation", relation, RELATIONS), common_type(a)
        if isinstance(b, View):
            dtype = common_type(a, b)
        elif dtype in FLOATS:
            b = max(-_BEYOND_F32, min(b, _BEYOND_F32)) if isinstance(b, int) else b
            with np.errstate(over="ignore"):
                relation, b = _among_floats(relation, b if exact else float(dtype.numpy.type(float(b))))
        else:
            relation, b = _among_integers(relation, b)
        dtype = F32 if dtype in FLOATS else I32
        return combine(
            planner,
            "compare.wgsl.j2",
            self.name,
            {"a": a, "b": b},
            dtype,
            result_type=BOOL,
            outcomes=_OUTCOMES[relation],
        )

    def reference(self, a: Array, b: Any, relation: str, exact: bool = False) -> Array:
        return np.asarray(getattr(operator, relation)(a, b))

    def cases(self) -> Iterator[Case]:
        yield Case(a=Input((9, 33), "i32", normal(2)), b=0, relation="ne")
        yield Case(a=Input((9, 64)), b=Input((9, 1), "f16"), relation="le")
        close = integers(2**24, 2**24 + 4)
        yield Case(a=Input((9, 64), "i32", close), b=Input((9, 64), fill=close), relation="gt")

    def draw(self, draw: Draw) -> Case:
        shape, least = draw.shape(), draw.choice("least", (0, 2**24))
        fill = integers(least, least + 2)
        a, b = (draw.tensor(name, draw.broadcast(name, shape), PLAIN, fill) for name in "ab")
        relation = draw.choice("relation", RELATIONS)
        if draw.choice("number", (False, False, True)):
            return Case(a=a, b=least + draw.choice("b", (1, 0.5, 1 + 1e-9)), relation=relation, exact=True)
        return Case(a=a, b=b, relation=relation)


def _special(rng: np.random.Generator, shape: Shape) -> Array:
    return np.asarray(rng.choice([0.0, -1.5, 3e38, math.inf, -math.inf, math.nan], shape))


class Classify(Op):
    def __init__(self, name: str) -> None:
        self.name = name

    def plan(self, planner: Planner, x: View) -> View:
        result = planner.new(x.shape, BOOL)
        planner.add(
            elementwise("classify.wgsl.j2", planner.limits, {"x": x}, {"result": result}, {"test": self.name})
        )
        return result

    def reference(self, x: Array) -> Array:
        return np.asarray(getattr(np, self.name)(x))

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((4, 64), fill=_special))

    def draw(self, draw: Draw) -> Case:
        x = draw.tensor("x", draw.shape(), PLAIN)
        return Case(x=x._replace(fill=_special) if x.dtype in FLOATS else x)


COMPARE = register(Compare())
_CLASSES = {name: register(Classify(name)) for name in ("isnan", "isinf", "isfinite")}
