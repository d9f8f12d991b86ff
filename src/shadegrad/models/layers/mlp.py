"""The gated feed-forward."""

from dataclasses import dataclass
from typing import Literal

import shadegrad as sg
from shadegrad.core.view import Shape
from shadegrad.models.layers.block import FeedForward
from shadegrad.models.layers.parameters import Parameters

Activation = Literal["swiglu", "geglu", "swiglu_oai"]
SWIGLU_LIMIT = 7.0


def gated(activation: Activation, gate: sg.Tensor, up: sg.Tensor, limit: float = SWIGLU_LIMIT) -> sg.Tensor:
    if activation == "swiglu_oai":
        return sg.swiglu_oai(gate, up, limit=limit)
    return sg.geglu(gate, up) if activation == "geglu" else sg.swiglu(gate, up)


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForward):
    hidden: int
    activation: Activation = "swiglu"
    fused: bool = False
    """`ffn_up` holds the gate's rows before its own."""
    suffix: str = ""
    """Of its parts' names, such as `_shexp` for a shared expert."""

    def shapes(self, width: int) -> dict[str, Shape]:
        rows = {"up": 2 * self.hidden} if self.fused else {"gate": self.hidden, "up": self.hidden}
        shapes = {name: (count, width) for name, count in rows.items()} | {"down": (width, self.hidden)}
        return {f"ffn_{name}{self.suffix}.weight": shape for name, shape in shapes.items()}

    def __call__(self, parameters: Parameters, x: sg.Tensor) -> sg.Tensor:
        def project(name: str, values: sg.Tensor) -> sg.Tensor:
            return parameters.project(f"ffn_{name}{self.suffix}", values)

        if self.fused:
            both = project("up", x)
            gate, up = both[..., : self.hidden], both[..., self.hidden :]
        else:
            gate, up = project("gate", x), project("up", x)
        return project("down", gated(self.activation, gate, up))
