"""The gated delta net: linear attention, whose state has the same size however long the text is."""

from dataclasses import dataclass

import shadegrad as sg
from shadegrad.core.view import Shape
from shadegrad.models.layers.block import Mixer, Prepared
from shadegrad.models.layers.parameters import Parameters
from shadegrad.models.layers.step import Capacity, State, StateSpec, Step


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Mixer):
    """Value head h belongs to key head h % key_heads, as in GGUF files.

    transformers groups them by key head instead. A file's order is kept because the columns of a quantised
    `ssm_out` cannot be moved.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """The tokens that the convolution reads, the current one included."""

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """The queries, keys and values, in that order."""
        return 2 * self.key_width + self.value_width

    def shapes(self, width: int) -> dict[str, Shape]:
        return {
            "attn_qkv.weight": (self.channels, width),
            "attn_gate.weight": (self.value_width, width),
            "ssm_alpha.weight": (self.value_heads, width),
            "ssm_beta.weight": (self.value_heads, width),
            "ssm_conv1d.weight": (self.channels, self.taps),
            "ssm_dt.bias": (self.value_heads,),
            "ssm_a": (self.value_heads,),
            "ssm_norm.weight": (self.value_size,),
            "ssm_out.weight": (width, self.value_width),
        }

    def state(self, capacity: Capacity) -> dict[str, StateSpec]:
        """Always f32: every token rewrites the memory, so its rounding errors would add up."""
        return {
            "convolution": StateSpec((self.taps - 1, self.channels)),
            "memory": StateSpec((self.value_heads, self.key_size, self.value_size)),
        }

    def prepare(self, parameters: Parameters, step: Step, x: sg.Tensor) -> Prepared:
        time_step = sg.softplus(parameters.project("ssm_alpha", x) + parameters["ssm_dt.bias"])
        log_decay, beta = time_step * parameters["ssm_a"], sg.sigmoid(parameters.project("ssm_beta", x))
        inputs = [parameters.project("attn_qkv", x), log_decay, beta]
        return Prepared(inputs, [parameters.project("attn_gate", x)])

    def mix(self, parameters: Parameters, step: Step, state: State, *inputs: sg.Tensor) -> sg.Tensor:
        qkv, log_decay, beta = inputs
        qkv = sg.causal_conv1d(
            qkv,
            parameters["ssm_conv1d.weight"],
            state=state.get("convolution"),
            activation="silu",
            bounds=step.bounds,
            lengths=step.counts,
        )
        rows, keys = qkv.shape[:2], self.key_width
        return sg.gated_delta_rule(
            qkv[..., :keys].reshape(*rows, self.key_heads, -1),
            qkv[..., keys : 2 * keys].reshape(*rows, self.key_heads, -1),
            qkv[..., 2 * keys :].reshape(*rows, self.value_heads, -1),
            log_decay,
            beta,
            state=state.get("memory"),
            l2_norm=True,
            head_order="tiled",
            bounds=step.bounds,
            lengths=step.counts,
        )

    def finish(self, parameters: Parameters, mixed: sg.Tensor, *gates: sg.Tensor) -> sg.Tensor:
        normed = parameters.norm("ssm_norm", mixed).reshape(gates[0].shape)
        return parameters.project("ssm_out", sg.swiglu(gates[0], normed))
