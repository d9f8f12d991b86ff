"""A mixture of experts: a router sends each token through a few of many feed-forwards."""

from dataclasses import dataclass

import shadegrad as sg
from shadegrad.core.view import Shape
from shadegrad.models.layers.block import FeedForward
from shadegrad.models.layers.mlp import SWIGLU_LIMIT, Activation, Mlp, gated
from shadegrad.models.layers.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    count: int
    used: int
    hidden: int
    activation: Activation = "swiglu"
    activation_limit: float = SWIGLU_LIMIT
    shared: Mlp | None = None
    """An expert that every token goes through, weighted by a sigmoid gate of its own."""

    def shapes(self, width: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {
            "ffn_gate_inp.weight": (self.count, width),
            "ffn_gate_exps.weight": (self.count, self.hidden, width),
            "ffn_up_exps.weight": (self.count, self.hidden, width),
            "ffn_down_exps.weight": (self.count, width, self.hidden),
        }
        if self.shared:
            shapes |= {"ffn_gate_inp_shexp.weight": (width,), **self.shared.shapes(width)}
        return shapes

    def __call__(self, parameters: Parameters, x: sg.Tensor) -> sg.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        shares, ids = sg.route_experts(parameters.project("ffn_gate_inp", rows), self.used)
        result = self.routed(parameters, rows, shares, ids).reshape(x.shape)
        if self.shared:
            share = sg.sigmoid(sg.linear(x, parameters["ffn_gate_inp_shexp.weight"][None]))
            result = result + share * self.shared(parameters, x)
        return result

    def routed(self, parameters: Parameters, rows: sg.Tensor, shares: sg.Tensor, ids: sg.Tensor) -> sg.Tensor:
        """The weighted sum of the chosen experts' results, for [tokens, width]."""
        gate, up = (parameters.project_experts(f"ffn_{x}_exps", rows[:, None], ids) for x in ("gate", "up"))
        hidden = gated(self.activation, gate, up, self.activation_limit)
        return sg.sum(parameters.project_experts("ffn_down_exps", hidden, ids) * shares[..., None], 1)
