"""Llama, and Mistral, which GGUF files call a Llama too."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from shadegrad.models.families import windows
from shadegrad.models.families.family import Header
from shadegrad.models.families.names import ATTENTION, DENSE
from shadegrad.models.families.rope_settings import read_divisors
from shadegrad.models.families.standard import Standard
from shadegrad.models.formats.values import Values

LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
MISTRAL = LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
LLAMA_BIASES: Mapping[str, tuple[str, ...]] = {"attention_bias": ATTENTION, "mlp_bias": DENSE}


class Llama(Standard):
    architecture = "llama"
    model_types = {"llama": LLAMA}
    interleaved = True
    bias_keys = LLAMA_BIASES
    optional_biases = (*ATTENTION, *DENSE)

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        """It sees everything, whatever its layers are called."""
        windows.layer_types(config, layers, (windows.FULL, windows.SLIDING))
        return (0,) * layers

    @classmethod
    def from_gguf(cls, header: Header) -> Self:
        model = super().from_gguf(header)
        return replace(model, rope=replace(model.rope, divisors=read_divisors(header, model.rope.dims)))


class Mistral(Llama):
    model_types = {"mistral": MISTRAL}
    bias_keys = {}

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        window = windows.read_window(config)
        return windows.listed_windows(config, layers, window) or (window,) * layers

    @classmethod
    def is_tied(cls, outer: Values, config: Values) -> bool:
        """Unlike its text models, the multimodal Mistral 3 is tied by default."""
        return outer.flag("tie_word_embeddings", outer.get("model_type") == "mistral3")
