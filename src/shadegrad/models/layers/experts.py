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
    normalize: bool = True
    """Whether the chosen experts' shares are scaled to add up to 1."""
    fused: bool = False
    """`ffn_gate_up_exps` holds each expert's gate rows, and then those of up."""
    shared: Mlp | None = None
    """An expert that every token goes through."""
    shared_gate: bool = True
    """Whether that one is weighted by a sigmoid gate of its own."""

    def shapes(self, width: int) -> dict[str, Shape]:
        rows = {"gate_up": 2 * self.hidden} if self.fused else {"gate": self.hidden, "up": self.hidden}
        shapes: dict[str, Shape] = {
            "ffn_gate_inp.weight": (self.count, width),
            **{f"ffn_{name}_exps.weight": (self.count, count, width) for name, count in rows.items()},
            "ffn_down_exps.weight": (self.count, width, self.hidden),
        }
        if self.shared:
            gate = {"ffn_gate_inp_shexp.weight": (width,)} if self.shared_gate else {}
            shapes |= gate | self.shared.shapes(width)
        return shapes

    def __call__(self, parameters: Parameters, x: sg.Tensor) -> sg.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        logits = parameters.project("ffn_gate_inp", rows)
        shares, ids = sg.route_experts(logits, self.used, normalize=self.normalize)
        result = self.routed(parameters, rows, shares, ids).reshape(x.shape)
        if self.shared and not self.shared_gate:
            result = result + self.shared(parameters, x)
        elif self.shared:
            gate = sg.linear(x, parameters["ffn_gate_inp_shexp.weight"][None])
            if parameters.adapter:
                gate = parameters.adapter.apply(parameters.prefix + "ffn_gate_inp_shexp", x, gate)
            result = result + sg.sigmoid(gate) * self.shared(parameters, x)
        return result

    def routed(self, parameters: Parameters, rows: sg.Tensor, shares: sg.Tensor, ids: sg.Tensor) -> sg.Tensor:
        """The weighted sum of the chosen experts' results, for [tokens, width]."""
        x = rows[:, None]
        if self.fused:
            both = parameters.project_experts("ffn_gate_up_exps", x, ids)
            gate, up = both[..., : self.hidden], both[..., self.hidden :]
        else:
            gate, up = (parameters.project_experts(f"ffn_{name}_exps", x, ids) for name in ("gate", "up"))
        hidden = gated(self.activation, gate, up, self.activation_limit)
        return sg.sum(parameters.project_experts("ffn_down_exps", hidden, ids) * shares[..., None], 1)
