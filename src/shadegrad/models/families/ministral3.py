"""Ministral 3: a Mistral with YaRN, whose queries grow with their position past the original context."""

from dataclasses import dataclass, replace
from typing import Any, Self

from shadegrad.models.families import rope_settings, windows
from shadegrad.models.families.family import Header
from shadegrad.models.families.llama import MISTRAL, Mistral
from shadegrad.models.families.windows import MAX_LENGTH
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.attention import Attention
from shadegrad.ops.frequencies import yarn_gain

_DEFAULTS: dict[str, Any] = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}
_GROWTH, _ORIGINAL = "attention.temperature_scale", "rope.scaling.original_context_length"
_ALL_DIMS = "rope.scaling.yarn_log_multiplier"
"""What config.json calls `mscale_all_dim`. llama.cpp takes `mscale` to be 1."""
_MULTIMODAL_SIZES = ((26, 3072), (34, 4096), (40, 5120))
"""The layers and widths of the published models."""


@dataclass(frozen=True, kw_only=True)
class Ministral3(Mistral):
    architecture = "mistral3"
    model_types = {"ministral3": _DEFAULTS}
    wrappers = {"mistral3": ("mistral", "ministral3", "ministral")}

    query_growth: tuple[float, int] | None = None

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), query_growth=self.query_growth)

    @property
    def is_multimodal(self) -> bool:
        return (self.layers, self.width) in _MULTIMODAL_SIZES

    @classmethod
    def from_config(cls, config: Values) -> Self:
        if config.get("rope_parameters") is None:
            config = Values({**config.values, "rope_parameters": _DEFAULT_ROPE}, config.file, config.prefix)
        model, section = super().from_config(config), rope_settings.rope_section(config)
        if not (beta := section.number("llama_4_scaling_beta", 0, 0)):
            return model
        period = model.rope.original_context or section.whole(
            "original_max_position_embeddings", most=MAX_LENGTH
        )
        return replace(model, query_growth=(beta, period))

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        """transformers does not look at `layer_types` here."""
        return (windows.read_window(config),) * layers

    @classmethod
    def from_gguf(cls, header: Header) -> Self:
        model, keys = super().from_gguf(header), header.keys
        if (rope := model.rope).scaling == "yarn":
            rope = replace(rope, gain=rope.gain / yarn_gain(rope.factor, keys.number(_ALL_DIMS, 0, 0)))
        beta, period = keys.number(_GROWTH, 0, 0), keys.whole(_ORIGINAL, 0, MAX_LENGTH, 0) or model.context
        return replace(model, rope=rope, query_growth=(beta, period) if beta else None)

    def gguf_keys(self) -> dict[str, Any]:
        keys = super().gguf_keys()
        if self.rope.scaling == "yarn" and self.rope.gain == 1 / yarn_gain(self.rope.factor, 1):
            # The published models cancel YaRN's gain, which the converter writes in this way.
            keys.pop("rope.scaling.attn_factor", None)
            keys[_ALL_DIMS] = 1.0
        if self.query_growth:
            keys[_GROWTH], keys[_ORIGINAL] = self.query_growth
        return keys


class Ministral(Mistral):
    """The Ministral of 2024 is a Mistral that lists the layers with a window."""

    model_types = {"ministral": MISTRAL}
