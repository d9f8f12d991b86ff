"""GEGLU, gelu(gate) * up, and its backward."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shadegrad.core.cases import Input, normal
from shadegrad.core.dtypes import Array
from shadegrad.ops import checks
from shadegrad.ops.frames.gated import Factor, Gated, GatedBackward, Settings, Unit, logistic
from shadegrad.runtime.op import register
from shadegrad.runtime.tensor import Tensor

FORMS = ("tanh", "none", "quick")


def geglu(gate: Any, up: Any, *, approximate: str = "tanh") -> Tensor:
    """gelu(gate) * up. `approximate` is "tanh", "none" (erf) or "quick"."""
    result: Tensor = GEGLU.run({"gate": gate, "up": up}, approximate=approximate)
    return result


def geglu_backward(grad: Any, gate: Any, up: Any, *, approximate: str = "tanh") -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`, from one kernel."""
    result: tuple[Tensor, Tensor] = BACKWARD.run(
        {"grad": grad, "gate": gate, "up": up}, approximate=approximate
    )
    return result


def _curve(x: Array, approximate: str) -> tuple[Array, Array]:
    """The function that GELU multiplies x by, and its derivative."""
    if approximate == "none":
        cdf = np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
        return cdf, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    # (1 + tanh(u)) / 2 is the logistic function of 2 * u.
    linear, cubic = (1.702, 0.0) if approximate == "quick" else (math.sqrt(8 / math.pi), 0.044715)
    cdf, density = logistic(linear * (x + cubic * x**3))
    return cdf, density * linear * (1 + 3 * cubic * x**2)


class Geglu(Unit):
    name = "geglu"
    forms = tuple({"approximate": form} for form in FORMS)

    def settings(self, approximate: str) -> Settings:
        return {"approximate": checks.one_of("approximate", approximate, FORMS)}, {}

    def factors(self, gate: Array, up: Array, approximate: str) -> tuple[Factor, Factor]:
        cdf, density = _curve(gate, approximate)
        return (gate * cdf, cdf + gate * density), (up, 1)

    def gates(self) -> Iterator[tuple[Input, Mapping[str, Any]]]:
        yield from super().gates()
        yield Input((3, 5, 67), fill=normal(2), layout="offset"), self.forms[0]
        yield Input((9, 129), "f16", normal(2)), self.forms[0]
        yield Input((8, 256), "bf16", normal(2)), self.forms[0]


BACKWARD = register(GatedBackward(Geglu(), "GEGLU_BACK"))
GEGLU = register(Gated(BACKWARD, "GEGLU_ERF", "GEGLU_QUICK"))
