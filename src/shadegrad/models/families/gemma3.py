"""Gemma 3: four norms to a block, and layers with a window that have a RoPE of their own."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shadegrad.core.dtypes import F32
from shadegrad.models.description import Description
from shadegrad.models.families import windows
from shadegrad.models.families.family import Header
from shadegrad.models.families.names import BLOCK_PARTS, part_of
from shadegrad.models.families.rope_settings import RopeSettings
from shadegrad.models.families.standard import Standard
from shadegrad.models.formats.tensors import Stored, Tensors
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.block import Block

# The multimodal checkpoints leave out even sizes.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_PERIOD, _LOCAL_BASE = 6, 1e4
_LAYERS_OF_27B = 62
_MULTIMODAL_LAYERS = (34, 48, _LAYERS_OF_27B)


def _scaled(stored: Stored, factor: float) -> Stored:
    return Stored(F32, stored.shape, lambda: stored.read().astype(np.float32) * factor)


@dataclass(frozen=True, kw_only=True)
class Gemma3(Standard):
    architecture = "gemma3"
    model_types = {"gemma3_text": _DEFAULTS}
    wrappers = {"gemma3": ("gemma3_text",)}
    parts = BLOCK_PARTS | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    norm_offset = 1.0
    activation = "geglu"
    qk_norm = True
    window_period = _PERIOD

    logit_softcap: float = 0.0

    def describe(self) -> Description:
        scale, cap = math.sqrt(self.width), self.logit_softcap or None
        return replace(super().describe(), embedding_scale=scale, logit_softcap=cap)

    def block(self, index: int) -> Block:
        return replace(super().block(index), post_norms=True)

    @property
    def is_multimodal(self) -> bool:
        return self.layers in _MULTIMODAL_LAYERS

    @classmethod
    def from_config(cls, config: Values) -> Self:
        config.refuse_set(("use_bidirectional_attention",))
        return replace(
            super().from_config(config),
            attention_scale=config.number("query_pre_attn_scalar") ** -0.5,
            logit_softcap=config.number("final_logit_softcapping", 0, 0),
        )

    @classmethod
    def read_ropes(cls, config: Values, head_size: int, context: int) -> tuple[RopeSettings, RopeSettings]:
        old, new = config.section("rope_scaling"), config.section("rope_parameters")
        full, sliding = new.section(windows.FULL), new.section(windows.SLIDING)
        full = Values({**full.values, **old.values}, old.file, old.prefix) if old.values else full
        base, local = (
            config.number("rope_theta", 1e4, 2),
            config.number("rope_local_base_freq", _LOCAL_BASE, 2),
        )
        return (
            cls.read_rope(config, full, base, head_size, context),
            cls.read_rope(config, sliding, local, head_size, context),
        )

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        window = windows.read_window(config)
        if listed := windows.listed_windows(config, layers, window):
            return listed
        return windows.periodic_windows(layers, window, config.whole("sliding_window_pattern", _PERIOD))

    @classmethod
    def from_gguf(cls, header: Header) -> Self:
        model, local = super().from_gguf(header), header.keys.number("rope.freq_base_swa", _LOCAL_BASE, 2)
        return replace(
            model,
            attention_scale=model._implied_scale,
            window_rope=RopeSettings(model.head_size, local, gain=model.rope.gain),
            logit_softcap=header.keys.number("final_logit_softcapping", 0.0, 0),
        )

    @property
    def _implied_scale(self) -> float:
        """No GGUF key holds attention's scale: llama.cpp knows the one model that differs by its depth."""
        size = max(self.width // self.heads, 1) if self.layers == _LAYERS_OF_27B else self.head_size
        return float(size**-0.5)

    def gguf_keys(self) -> dict[str, Any]:
        cap = {"final_logit_softcapping": self.logit_softcap} if self.logit_softcap else {}
        return super().gguf_keys() | cap

    def for_gguf(self, tensors: Tensors) -> tuple[Self, Tensors]:
        """Queries are multiplied by their norm's weight, so another scale folds into that."""
        if (ratio := self.attention_scale / self._implied_scale) == 1:
            return self, tensors
        norms = {
            name: _scaled(each, ratio) for name, each in tensors.items() if part_of(name) == "attn_q_norm"
        }
        return replace(self, attention_scale=self._implied_scale), {**tensors, **norms}
