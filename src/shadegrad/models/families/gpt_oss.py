"""gpt-oss: attention sinks, a window on every other layer, and experts that are published in MXFP4."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from shadegrad.core.dtypes import DTYPES, Array
from shadegrad.core.view import Shape
from shadegrad.models.families import windows
from shadegrad.models.families.family import Departure, Header
from shadegrad.models.families.names import ATTENTION, BLOCK_PARTS, EXPERTS, Layout, Recipe, part_of
from shadegrad.models.families.rope_settings import RopeSettings, rope_section
from shadegrad.models.families.standard import Standard
from shadegrad.models.formats.tensors import Tensors
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.attention import Attention
from shadegrad.models.layers.experts import Experts
from shadegrad.models.layers.mlp import SWIGLU_LIMIT

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_local_experts": 128,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "num_experts_per_tok": 4,
    "attention_bias": True,
}
_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_PERIOD = 2
_OWN_LIMIT = "shadegrad.swiglu_limit"
_MXFP4 = DTYPES["mxfp4"]


def _repack_mxfp4(rows: Array | slice, blocks: Array, scales: Array) -> Array:
    """A byte of the checkpoint holds neighbours, and one of ggml's the elements j and j + 16."""
    blocks, scales = blocks[:, rows], scales[:, rows]
    packed = np.empty((*scales.shape, _MXFP4.block_bytes), np.uint8)
    packed[..., 0] = scales
    for expert, codes in zip(packed, blocks, strict=True):
        first, second = codes[..., :8], codes[..., 8:]
        expert[..., 1::2] = first & 0x0F | second << 4
        expert[..., 2::2] = first >> 4 | second & 0xF0
    return packed.reshape(*scales.shape[:2], -1)


class GptOss(Standard):
    architecture = "gpt-oss"
    model_types = {"gpt_oss": _DEFAULTS}
    quant_methods = ("mxfp4",)
    parts = BLOCK_PARTS | {
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
        "ffn_gate_exps.weight": "mlp.experts.gate_up_proj",
        "ffn_gate_exps.bias": "mlp.experts.gate_up_proj_bias",
        "ffn_up_exps.weight": "mlp.experts.gate_up_proj",
        "ffn_up_exps.bias": "mlp.experts.gate_up_proj_bias",
        "ffn_down_exps.weight": "mlp.experts.down_proj",
        "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    }
    gguf_parts = {"ffn_norm": "post_attention_norm"}
    gguf_needs_head = True
    activation = "swiglu_oai"
    has_experts = True
    gguf_biases = (*ATTENTION, *EXPERTS)
    window_period = _PERIOD

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), sinks=True)

    def layout(self, name: str, shape: Shape) -> Layout:
        """Experts are transposed, and gate and up are one tensor with their outputs interleaved."""
        layout = super().layout(name, shape)._replace(transposed=part_of(name).endswith("_exps"))
        first = {"ffn_gate_exps": 0, "ffn_up_exps": 1}.get(part_of(name))
        return (
            layout if first is None else layout._replace(rows=slice(first, None, 2), row_count=2 * shape[1])
        )

    def recipe(self, name: str, shape: Shape, found: Tensors) -> Recipe:
        layout = self.layout(name, shape)
        if len(shape) < 3 or f"{layout.name}_blocks" not in found or shape[2] % _MXFP4.block:
            return super().recipe(name, shape, found)
        scales = (shape[0], layout.row_count or shape[1], shape[2] // _MXFP4.block)
        inputs = {f"{layout.name}_blocks": (*scales, _MXFP4.block // 2), f"{layout.name}_scales": scales}
        return Recipe(inputs, partial(_repack_mxfp4, layout.rows), _MXFP4)

    @classmethod
    def from_config(cls, config: Values) -> Self:
        config.choice("swiglu_alpha", (1.702,), 1.702)
        model = super().from_config(config)
        count = config.whole("num_experts" if config.get("num_experts") else "num_local_experts")
        experts = Experts(
            count=count,
            used=config.whole("num_experts_per_tok", most=count),
            hidden=model.hidden,
            activation=cls.activation,
            activation_limit=config.number("swiglu_limit", SWIGLU_LIMIT),
        )
        return replace(model, experts=experts)

    @classmethod
    def read_ropes(
        cls, config: Values, head_size: int, context: int
    ) -> tuple[RopeSettings, RopeSettings | None]:
        if config.get("rope_parameters") is None and not rope_section(config).values:
            config = Values({**config.values, "rope_parameters": _ROPE}, config.file, config.prefix)
        return super().read_ropes(config, head_size, context)

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        window = windows.read_window(config)
        return windows.listed_windows(config, layers, window) or windows.periodic_windows(
            layers, window, _PERIOD
        )

    @classmethod
    def read_biases(cls, config: Values) -> tuple[str, ...]:
        return super().read_biases(config) + EXPERTS

    @classmethod
    def from_gguf(cls, header: Header) -> Self:
        # llama.cpp has no default for it in this family.
        header.keys.whole("attention.sliding_window", None, windows.MAX_LENGTH, 0)
        return super().from_gguf(header)

    @classmethod
    def experts_from_gguf(cls, header: Header) -> Experts:
        limit = header.all_keys.number(_OWN_LIMIT, SWIGLU_LIMIT)
        return replace(super().experts_from_gguf(header), activation_limit=limit)

    def departures(self, kept: Self) -> Iterator[Departure]:
        yield from super().departures(kept)
        if self.experts and (limit := self.experts.activation_limit) != SWIGLU_LIMIT:
            note = f"shadegrad keeps this model's swiglu_limit, but llama.cpp uses {SWIGLU_LIMIT:g}"
            yield Departure(note, {_OWN_LIMIT: limit})
