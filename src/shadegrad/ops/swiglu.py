"""SwiGLU, silu(gate) * up, the clamped form that gpt-oss uses, and their backward."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shadegrad.core.cases import Input, normal
from shadegrad.core.dtypes import F32_MAX, Array
from shadegrad.ops import checks
from shadegrad.ops.frames.gated import Factor, Gated, GatedBackward, Settings, Unit, logistic
from shadegrad.runtime.op import register
from shadegrad.runtime.tensor import Tensor


def swiglu(gate: Any, up: Any) -> Tensor:
    """gate * sigmoid(gate) * up."""
    result: Tensor = SWIGLU.run({"gate": gate, "up": up})
    return result


def swiglu_backward(grad: Any, gate: Any, up: Any) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`, from one kernel."""
    result: tuple[Tensor, Tensor] = BACKWARD.run({"grad": grad, "gate": gate, "up": up})
    return result


def swiglu_oai(gate: Any, up: Any, *, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1), where g is min(gate, limit)."""
    result: Tensor = OAI.run({"gate": gate, "up": up}, alpha=alpha, limit=limit)
    return result


def swiglu_oai_backward(
    grad: Any, gate: Any, up: Any, *, alpha: float = 1.702, limit: float = 7.0
) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`, which are 0 beyond the limit."""
    result: tuple[Tensor, Tensor] = OAI_BACKWARD.run(
        {"grad": grad, "gate": gate, "up": up}, alpha=alpha, limit=limit
    )
    return result


def _swish(x: Array, alpha: float) -> Factor:
    cdf, density = logistic(alpha * x)
    return x * cdf, cdf + alpha * x * density


class Swiglu(Unit):
    name = "swiglu"

    def settings(self) -> Settings:
        return {}, {}

    def factors(self, gate: Array, up: Array) -> tuple[Factor, Factor]:
        return _swish(gate, 1.0), (up, 1)

    def gates(self) -> Iterator[tuple[Input, Mapping[str, Any]]]:
        yield Input((8, 256), fill=normal(2)), {}
        yield Input((4, 256), fill=normal(300), note="large"), {}
        yield Input((9, 129), "f16", normal(2), "offset"), {}


class SwigluOai(Unit):
    name = "swiglu_oai"
    forms = ({"alpha": 1.702, "limit": 7.0}, {"alpha": 0.5, "limit": 2.0})

    def settings(self, alpha: float, limit: float) -> Settings:
        limit = min(checks.number("limit", limit, 0, math.inf), F32_MAX)
        return {}, {"alpha": checks.number("alpha", alpha, 0), "limit": limit}

    def factors(self, gate: Array, up: Array, alpha: float, limit: float) -> tuple[Factor, Factor]:
        value, slope = _swish(np.minimum(gate, limit), alpha)
        return (value, slope * (gate <= limit)), (np.clip(up, -limit, limit) + 1, np.abs(up) <= limit)

    def gates(self) -> Iterator[tuple[Input, Mapping[str, Any]]]:
        yield Input((8, 256), fill=normal(5)), self.forms[0]
        yield Input((4, 256), fill=normal(2)), self.forms[1]


BACKWARD = register(GatedBackward(Swiglu(), "SWIGLU_BACK"))
SWIGLU = register(Gated(BACKWARD))
OAI_BACKWARD = register(GatedBackward(SwigluOai(), "SWIGLU_OAI_BACK"))
OAI = register(Gated(OAI_BACKWARD))
