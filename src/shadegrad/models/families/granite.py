"""Granite: a Llama with four multipliers. Granite 4 calls itself a hybrid even without Mamba layers."""

from dataclasses import dataclass, replace
from typing import Any, Self

from shadegrad.core.view import Shape
from shadegrad.models.description import Description
from shadegrad.models.families import windows
from shadegrad.models.families.family import Header
from shadegrad.models.families.llama import LLAMA, Llama
from shadegrad.models.families.names import DENSE, Layout, part_of, split_name
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.attention import Attention
from shadegrad.models.layers.block import Block

HYBRID = "granitemoehybrid"
SHARED_LENGTH = "expert_shared_feed_forward_length"
_ROTATES = "rope.scaling.finetuned"
_NO_MAMBA = (
    "shadegrad has no Mamba layers. Granite 3 works, and so do the models of Granite 4 with only attention, "
    "which have no -h- in their name: ibm-granite/granite-4.0-350m, granite-4.0-1b and granite-4.0-micro"
)
_SHARED_MLP = {"ffn_gate": "input_linear", "ffn_up": "input_linear", "ffn_down": "output_linear"}


@dataclass(frozen=True, kw_only=True)
class Granite(Llama):
    architecture = "granite"
    model_types = {"granite": LLAMA}
    """It reads a hybrid without experts too, which `GraniteMoe` hands over."""

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    rotates: bool = True
    shared_mlp: bool = False
    """Whether transformers has the feed-forward under this name, with gate and up as one tensor."""

    def describe(self) -> Description:
        scale = 1 / self.logit_divisor
        return replace(super().describe(), embedding_scale=self.embedding_scale, logit_scale=scale)

    def block(self, index: int) -> Block:
        return replace(super().block(index), residual_scale=self.residual_scale)

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        return attention if self.rotates else replace(attention, rope=None)

    def transformers_name(self, name: str) -> str:
        index, part, ending = split_name(name)
        if self.shared_mlp and (linear := _SHARED_MLP.get(part.removesuffix("_shexp"))):
            return f"model.layers.{index}.shared_mlp.{linear}{ending}"
        return super().transformers_name(name)

    def layout(self, name: str, shape: Shape) -> Layout:
        layout, rows = super().layout(name, shape), shape[0]
        if ".input_linear." not in layout.name:
            return layout
        first = 0 if part_of(name).startswith("ffn_gate") else rows
        return layout._replace(rows=slice(first, first + rows), row_count=2 * rows)

    @classmethod
    def from_config(cls, config: Values) -> Self:
        model = replace(
            super().from_config(config),
            attention_scale=config.number("attention_multiplier", 1),
            embedding_scale=config.number("embedding_multiplier", 1),
            residual_scale=config.number("residual_multiplier", 1),
            logit_divisor=config.number("logits_scaling", 1),
        )
        if config.get("model_type") != HYBRID:
            return model
        return replace(
            model,
            hidden=config.whole("shared_intermediate_size"),
            rotates=config.get("position_embedding_type") == "rope",
            shared_mlp=True,
        )

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        if config.get("model_type") != HYBRID:
            return super().read_windows(config, layers)
        key = "layers_block_type" if config.get("layers_block_type") else "layer_types"
        # Without the list, every layer is Mamba.
        kinds = config.get(key, ["mamba"])
        if isinstance(kinds, list) and ("mamba" in kinds or "linear_attention" in kinds):
            config.refuse(key, _NO_MAMBA)
        windows.layer_types(Values({"layer_types": kinds}, config.file), layers, ("attention", windows.FULL))
        return (0,) * layers

    @classmethod
    def read_biases(cls, config: Values) -> tuple[str, ...]:
        biases = super().read_biases(config)
        return biases if config.get("model_type") == "granite" else tuple(set(biases) - set(DENSE))

    @classmethod
    def from_gguf(cls, header: Header) -> Self:
        keys = header.keys
        if any(part_of(name).startswith("ssm_") for name in header.tensors):
            header.all_keys.refuse("general.architecture", _NO_MAMBA)
        model = super().from_gguf(header)
        # A scale of 0 is none.
        return replace(
            model,
            attention_scale=keys.number("attention.scale", 0, 0) or model.attention_scale,
            embedding_scale=keys.number("embedding_scale", 0, 0) or 1.0,
            residual_scale=keys.number("residual_scale", 0, 0) or 1.0,
            logit_divisor=keys.number("logit_scale", 0, 0) or 1.0,
            rotates=keys.flag(_ROTATES, True),
            shared_mlp=bool(keys.get(SHARED_LENGTH)),
        )

    def gguf_keys(self) -> dict[str, Any]:
        keys = super().gguf_keys() | {
            "attention.scale": self.attention_scale,
            "embedding_scale": self.embedding_scale,
            "residual_scale": self.residual_scale,
            "logit_scale": self.logit_divisor,
        }
        return keys | {_ROTATES: self.rotates} | ({SHARED_LENGTH: self.hidden} if self.shared_mlp else {})


class GraniteHybrid(Granite):
    """GGUF's name for Granite 4 with Mamba layers. A file of this name that has none is a plain Granite."""

    architecture = "granitehybrid"
    model_types = {}
