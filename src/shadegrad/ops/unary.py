"""Elementwise functions of one tensor. Each gradient is one dispatch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shadegrad.core.cases import Case, Draw, Fill, Input, integers, normal, uniform
from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, PLAIN, Q8_0, Array, DType
from shadegrad.core.errors import ArgumentError
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.copy import COPY
from shadegrad.ops.frames.elementwise import elementwise
from shadegrad.ops.frames.gated import Factor, Unit, logistic
from shadegrad.ops.geglu import Geglu
from shadegrad.ops.swiglu import Swiglu
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_MOST_FACTORS = 64
"""Integer powers up to this are computed by squaring. Beyond it, exp and log round less."""
_SHAPE = (4, 64)


class _Function(NamedTuple):
    value: Callable[..., Any]
    slope: Callable[..., Any]
    domain: Fill = normal(3)
    options: tuple[Mapping[str, Any], ...] = ({},)
    """The options that its test cases pass."""


def _activation(unit: Unit) -> _Function:
    def factor(x: Array, **options: Any) -> Factor:
        return unit.factors(x, x, **options)[0]

    return _Function(lambda x, **o: factor(x, **o)[0], lambda x, **o: factor(x, **o)[1], options=unit.forms)


def _power_slope(x: Array, exponent: float) -> Any:
    # NumPy takes x ** 0.5 as a square root, which differs from other powers at -0 and -inf.
    return 0.5 / np.sqrt(x) if exponent == 0.5 else exponent * np.float_power(x, exponent and exponent - 1)


_UNITS = {"silu": Swiglu(), "gelu": Geglu()}
_POSITIVE = uniform(0.1, 9)
_FUNCTIONS = {
    "exp": _Function(np.exp, np.exp),
    "log": _Function(np.log, np.reciprocal, _POSITIVE),
    "sqrt": _Function(np.sqrt, lambda x: 0.5 / np.sqrt(x), _POSITIVE),
    "rsqrt": _Function(lambda x: 1 / np.sqrt(x), lambda x: -0.5 / (x * np.sqrt(x)), _POSITIVE),
    "tanh": _Function(np.tanh, lambda x: np.cosh(x) ** -2),
    "sigmoid": _Function(lambda x: logistic(x)[0], lambda x: logistic(x)[1]),
    "softplus": _Function(lambda x: np.logaddexp(0, x), lambda x: logistic(x)[0]),
    "sin": _Function(np.sin, np.cos, normal(30)),
    "cos": _Function(np.cos, lambda x: -np.sin(x), normal(30)),
    **{name: _activation(unit) for name, unit in _UNITS.items()},
    "relu": _Function(lambda x: np.maximum(x, 0), lambda x: np.heaviside(x, 0)),
    "abs": _Function(np.abs, np.sign),
    "power": _Function(
        lambda x, exponent: x**exponent,
        _power_slope,
        _POSITIVE,
        ({"exponent": 3}, {"exponent": -1.3}),
    ),
}
_ALIASES = {"gelu": ("GELU_ERF", "GELU_QUICK"), "power": ("SQR",)}


def _apply(name: str, x: Any, **options: Any) -> Tensor:
    result: Tensor = _OPS[name].run({"x": x}, **options)
    return result


def exp(x: Any) -> Tensor:
    """e to the power of each element."""
    return _apply("exp", x)


def log(x: Any) -> Tensor:
    """The natural logarithm."""
    return _apply("log", x)


def sqrt(x: Any) -> Tensor:
    """The square root."""
    return _apply("sqrt", x)


def rsqrt(x: Any) -> Tensor:
    """1 / sqrt(x)."""
    return _apply("rsqrt", x)


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent."""
    return _apply("tanh", x)


def sin(x: Any) -> Tensor:
    """The sine of an angle in radians, of any size."""
    return _apply("sin", x)


def cos(x: Any) -> Tensor:
    """The cosine of an angle in radians, of any size."""
    return _apply("cos", x)


def sigmoid(x: Any) -> Tensor:
    """1 / (1 + exp(-x))."""
    return _apply("sigmoid", x)


def softplus(x: Any) -> Tensor:
    """log(1 + exp(x))."""
    return _apply("softplus", x)


def silu(x: Any) -> Tensor:
    """x * sigmoid(x)."""
    return _apply("silu", x)


def gelu(x: Any, *, approximate: str = "tanh") -> Tensor:
    """x times the normal distribution function of x. `approximate` is "tanh", "none" (erf) or "quick"."""
    return _apply("gelu", x, approximate=approximate)


def relu(x: Any) -> Tensor:
    """maximum(x, 0), with the gradient 0 at 0."""
    return _apply("relu", x)


def abs(x: Any) -> Tensor:
    """The absolute value, with the gradient 0 at 0."""
    return _apply("abs", x)


def _result_type(function: str, dtype: DType, exponent: Any) -> DType:
    if dtype in (I32, BOOL) and function == "power" and isinstance(exponent, int):
        if exponent < 0:
            raise ArgumentError(f"exponent is {exponent}, but x is {dtype}; give a float exponent, for f32")
        return I32
    return dtype if dtype in FLOATS or (function in ("relu", "abs") and not dtype.quantized) else F32


def _power(exponent: Any, dtype: DType, slope: bool) -> tuple[str, dict[str, int | float]]:
    """The template's function for x ** exponent, and its parameters."""
    if dtype == I32:
        return "product", {"count": checks.whole("exponent", exponent, 0)}
    factor = float(np.float32(checks.number("exponent", exponent)))
    if factor == 0.5:
        return "sqrt", {}
    # The slope of x ** 0 is 0 everywhere, not 0 / x.
    raised = factor - 1 if slope and factor else factor
    if raised.is_integer() and -_MOST_FACTORS <= raised <= _MOST_FACTORS:
        return "product", {"count": int(raised), "factor": factor}
    odd = factor % 2 == (0 if slope else 1)
    return "power", {"exponent": raised, "factor": factor, "whole": factor.is_integer(), "odd": odd}


def _plan(planner: Planner, function: str, x: View, grad: View | None, options: dict[str, Any]) -> View:
    result = planner.new(x.shape, _result_type(function, x.dtype, options.get("exponent")))
    params: Mapping[str, int | float] = {}
    if unit := _UNITS.get(function):
        template = "activation.wgsl.j2"
        inputs = {"x": COPY.plan(planner, x, dtype=F32) if x.dtype in (I32, BOOL) else x}
        constants = {"unit": unit.name, **unit.settings(**options)[0]}
    else:
        if function == "power":
            function, params = _power(options.get("exponent"), result.dtype, slope=bool(grad))
        template, inputs = "sine.wgsl.j2" if function in ("sin", "cos") else "unary.wgsl.j2", {"x": x}
        constants = {"function": function, "floats": result.dtype in FLOATS}
    inputs |= {"grad": grad} if grad else {}
    planner.add(
        elementwise(template, planner.limits, inputs, {"result": result}, constants, params, flops=12)
    )
    return result


class Unary(Op):
    saves = {"x": ("x",)}

    def __init__(self, name: str) -> None:
        self.name, self._function, self.aliases = name, _FUNCTIONS[name], _ALIASES.get(name, ())

    def plan(self, planner: Planner, x: View, **options: Any) -> View:
        return _plan(planner, self.name, x, None, options)

    def reference(self, x: Array, **options: Any) -> Array:
        return np.asarray(self._function.value(x.astype(np.float64), **options))

    def gradient(self, grad: Tensor, wanted: frozenset[str], x: Tensor, **options: Any) -> dict[str, Tensor]:
        return {"x": BACKWARD.run({"grad": grad, "x": x}, function=self.name, **options)}

    def cases(self) -> Iterator[Case]:
        for options in self._function.options[:2]:
            yield Case(x=Input(_SHAPE, fill=self._function.domain), **options)

    def grad_cases(self) -> Iterator[Case]:
        for options in self._function.options[:2]:
            yield Case(x=Input((3, 8), fill=self._function.domain), **options)

    def perf_cases(self) -> Iterator[Case]:
        yield Case(x=Input((512, 4096), fill=self._function.domain), **self._function.options[0])

    def draw(self, draw: Draw) -> Case:
        x = draw.tensor("x", draw.shape(), (*PLAIN, Q8_0), self._function.domain)
        # Coarse types would round a domain's lowest values to 0, and f16's exp overflows at 11.
        x = x if x.dtype in ("f32", "bf16") else x._replace(fill=integers(1, 9))
        return Case(x=x, **draw.choice("options", self._function.options))


class UnaryBackward(Op):
    name = "unary_backward"
    backward_of = tuple(_FUNCTIONS)
    aliases = ("SILU_BACK",)

    def plan(self, planner: Planner, grad: View, x: View, function: str, **options: Any) -> View:
        return _plan(planner, function, x, grad, options)

    def reference(self, grad: Array, x: Array, function: str, **options: Any) -> Array:
        return np.asarray(grad * _FUNCTIONS[function].slope(x, **options))

    def cases(self) -> Iterator[Case]:
        yield Case(grad=Input(_SHAPE), x=Input(_SHAPE, fill=normal(1, 20), note="tail"), function="tanh")

    def draw(self, draw: Draw) -> Case:
        shape, name = draw.shape(), draw.choice("function", list(_FUNCTIONS))
        x = draw.tensor("x", shape, ("f32", "bf16"), _FUNCTIONS[name].domain)
        options = draw.choice("options", _FUNCTIONS[name].options)
        return Case(grad=draw.tensor("grad", shape), x=x, function=name, **options)


_OPS = {name: register(Unary(name)) for name in _FUNCTIONS}
BACKWARD = register(UnaryBackward())
