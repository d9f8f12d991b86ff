"""Granite with a mixture of experts, and in some models a shared expert beside them."""

from dataclasses import replace
from typing import Any, Self

from shadegrad.models.families.family import Family, Header
from shadegrad.models.families.granite import HYBRID, SHARED_LENGTH, Granite
from shadegrad.models.families.llama import LLAMA
from shadegrad.models.families.names import BLOCK_PARTS
from shadegrad.models.formats.tensors import Tensors
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.experts import Experts
from shadegrad.models.layers.mlp import Mlp

_DEFAULTS = LLAMA | {"num_local_experts": 8, "num_experts_per_tok": 2}
_IN_FILES = {
    ".block_sparse_moe.input_linear.weight": ".block_sparse_moe.experts.gate_up_proj",
    ".block_sparse_moe.output_linear.weight": ".block_sparse_moe.experts.down_proj",
    ".block_sparse_moe.router.layer.weight": ".block_sparse_moe.router.weight",
}
"""transformers renames these as it loads them, and adapters have the new names."""


def _experts(values: Values, count: str, used: str, hidden: str, shared: int) -> Experts:
    total = values.whole(count)
    return Experts(
        count=total,
        used=values.whole(used, most=total),
        hidden=values.whole(hidden),
        shared=Mlp(hidden=shared, suffix="_shexp") if shared else None,
        shared_gate=False,
    )


class GraniteMoe(Granite):
    architecture = "granitemoe"
    model_types = {
        "granitemoe": _DEFAULTS,
        "granitemoeshared": _DEFAULTS,
        HYBRID: _DEFAULTS | {"shared_intermediate_size": 1024},
    }
    parts = BLOCK_PARTS | {
        "ffn_gate_inp": "block_sparse_moe.router",
        "ffn_gate_exps.weight": "block_sparse_moe.experts.gate_up_proj",
        "ffn_up_exps.weight": "block_sparse_moe.experts.gate_up_proj",
        "ffn_down_exps.weight": "block_sparse_moe.experts.down_proj",
    }
    has_experts = True

    @classmethod
    def variant(cls, config: Values) -> type[Family]:
        return Granite if config.get("model_type") == HYBRID and not config.get("num_local_experts") else cls

    def folder_tensors(self, found: Tensors) -> Tensors:
        tensors = dict(found)
        for layer in (f"model.layers.{index}" for index in range(self.layers)):
            for old, new in _IN_FILES.items():
                if layer + old in tensors and layer + new not in tensors:
                    tensors[layer + new] = tensors.pop(layer + old)
        return tensors

    @classmethod
    def from_config(cls, config: Values) -> Self:
        shares = config.get("model_type") != "granitemoe"
        shared = config.whole("shared_intermediate_size", 0, least=0) if shares else 0
        experts = _experts(config, "num_local_experts", "num_experts_per_tok", "intermediate_size", shared)
        model = super().from_config(config)
        return replace(model, hidden=experts.hidden, experts=experts, shared_mlp=bool(shared))

    @classmethod
    def experts_from_gguf(cls, header: Header) -> Experts:
        shared = header.keys.whole(SHARED_LENGTH, 0, least=0)
        return _experts(header.keys, "expert_count", "expert_used_count", "feed_forward_length", shared)

    def gguf_keys(self) -> dict[str, Any]:
        shared = self.experts and self.experts.shared
        return super().gguf_keys() | ({SHARED_LENGTH: shared.hidden} if shared else {})
