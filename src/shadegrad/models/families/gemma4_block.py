"""How Gemma 4 wires a block after its attention."""

from dataclasses import dataclass

import shadegrad as sg
from shadegrad.core.view import Shape
from shadegrad.models.layers.block import Block
from shadegrad.models.layers.experts import Experts
from shadegrad.models.layers.parameters import Parameters

ROUTER_SCALE, EXPERT_SCALES = "ffn_gate_inp.scale", "ffn_down_exps.scale"
OUTPUT_SCALE = "layer_output_scale.weight"


@dataclass(frozen=True, kw_only=True)
class Gemma4Block(Block):
    experts: Experts | None = None
    """They work beside the feed-forward, and each of the two has its own norms."""
    own_input_size: int = 0
    """Of its per-layer embedding, which a third residual branch gates."""

    def shapes(self, width: int) -> dict[str, Shape]:
        shapes = super().shapes(width) | {OUTPUT_SCALE: (1,)}
        if self.experts:
            norms = ("post_ffw_norm_1.weight", "pre_ffw_norm_2.weight", "post_ffw_norm_2.weight")
            shapes |= self.experts.shapes(width) | dict.fromkeys((*norms, ROUTER_SCALE), (width,))
            shapes[EXPERT_SCALES] = (self.experts.count,)
        if size := self.own_input_size:
            shapes |= {"inp_gate.weight": (size, width), "proj.weight": (width, size)}
            shapes["post_norm.weight"] = (width,)
        return shapes

    def finish(
        self, parameters: Parameters, x: sg.Tensor, mixed: sg.Tensor, own_input: sg.Tensor | None
    ) -> sg.Tensor:
        x = self.add(parameters, "post_attention_norm", x, mixed)
        update = self.feed_forward(parameters, parameters.norm("ffn_norm", x))
        if self.experts:
            routed = _routed(self.experts, parameters, x.reshape(-1, x.shape[-1])).reshape(x.shape)
            update = parameters.norm("post_ffw_norm_1", update) + parameters.norm("post_ffw_norm_2", routed)
        x = self.add(parameters, "post_ffw_norm", x, update)
        if own_input is not None:
            gated = sg.geglu(parameters.project("inp_gate", x), own_input)
            x = self.add(parameters, "post_norm", x, parameters.project("proj", gated))
        output: sg.Tensor = x * parameters[OUTPUT_SCALE]
        return output


def _routed(experts: Experts, parameters: Parameters, rows: sg.Tensor) -> sg.Tensor:
    """The router and the experts read different norms of the residual stream."""
    normed = sg.rms_norm(rows, parameters[ROUTER_SCALE], eps=parameters.norm_eps)
    logits = parameters.project("ffn_gate_inp", normed) * rows.shape[-1] ** -0.5
    shares, ids = sg.route_experts(logits, experts.used)
    shares = shares * parameters[EXPERT_SCALES][ids]
    return experts.routed(parameters, parameters.norm("pre_ffw_norm_2", rows), shares, ids)
