"""ReGLU, relu(gate) * up, and its backward."""

from typing import Any

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.ops.frames.gated import Factor, Gated, GatedBackward, Settings, Unit
from shadegrad.runtime.op import register
from shadegrad.runtime.tensor import Tensor


def reglu(gate: Any, up: Any) -> Tensor:
    """max(gate, 0) * up."""
    result: Tensor = REGLU.run({"gate": gate, "up": up})
    return result


def reglu_backward(grad: Any, gate: Any, up: Any) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`, from one kernel."""
    result: tuple[Tensor, Tensor] = BACKWARD.run({"grad": grad, "gate": gate, "up": up})
    return result


class Reglu(Unit):
    name = "reglu"

    def settings(self) -> Settings:
        return {}, {}

    def factors(self, gate: Array, up: Array) -> tuple[Factor, Factor]:
        return (np.maximum(gate, 0), ~(gate <= 0)), (up, 1)


BACKWARD = register(GatedBackward(Reglu(), "REGLU_BACK"))
REGLU = register(Gated(BACKWARD))
