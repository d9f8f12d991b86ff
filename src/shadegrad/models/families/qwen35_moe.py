"""Qwen 3.5 with a mixture of experts in every block, and beside it one expert that all tokens go through."""

from dataclasses import replace
from typing import Any, Self

from shadegrad.models.families.family import Header
from shadegrad.models.families.names import part_of
from shadegrad.models.families.qwen35 import QWEN35, Qwen35
from shadegrad.models.formats.tensors import Stored, Tensors
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.experts import Experts
from shadegrad.models.layers.mlp import Mlp

_DEFAULTS = QWEN35 | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_SHARED_HIDDEN = "expert_shared_feed_forward_length"


def _as_vector(gate: Stored) -> Stored:
    """llama.cpp's converter writes the shared expert's gate as one row, and llama-quantize as a vector."""
    if len(gate.shape) != 2 or gate.shape[0] != 1:
        return gate
    return Stored(gate.dtype, gate.shape[1:], lambda: gate.read()[0])


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"
    model_types = {"qwen3_5_moe_text": _DEFAULTS}
    wrappers = {"qwen3_5_moe": ("qwen3_5_moe_text",)}
    has_experts = True

    @classmethod
    def from_config(cls, config: Values) -> Self:
        count = config.whole("num_experts")
        experts = Experts(
            count=count,
            used=config.whole("num_experts_per_tok", most=count),
            hidden=config.whole("moe_intermediate_size"),
            shared=Mlp(hidden=config.whole("shared_expert_intermediate_size"), suffix="_shexp"),
        )
        return replace(super().from_config(config), hidden=experts.hidden, experts=experts)

    @classmethod
    def experts_from_gguf(cls, header: Header) -> Experts:
        shared = Mlp(hidden=header.keys.whole(_SHARED_HIDDEN), suffix="_shexp")
        return replace(super().experts_from_gguf(header), shared=shared)

    def file_tensors(self, found: Tensors) -> Tensors:
        weights = super().file_tensors(found).items()
        return {name: _as_vector(x) if part_of(name) == "ffn_gate_inp_shexp" else x for name, x in weights}

    def gguf_keys(self) -> dict[str, Any]:
        assert self.experts and self.experts.shared
        return super().gguf_keys() | {_SHARED_HIDDEN: self.experts.shared.hidden}
