"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from shadegrad.models.families import windows
from shadegrad.models.families.family import Departure, Header, UnwritableError
from shadegrad.models.families.llama import LLAMA_BIASES
from shadegrad.models.families.standard import Standard
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.attention import Attention

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
_PERIOD = 4
"""No GGUF key holds it."""


def _periodic(layers: int, period: int) -> tuple[bool, ...]:
    return tuple((index + 1) % period != 0 for index in range(layers))


def _read_rotates(config: Values, layers: int) -> tuple[bool, ...]:
    """Despite its name, `no_rope_layers` has a 1 for each layer with RoPE."""
    if (listed := config.get("no_rope_layers")) is None:
        return _periodic(layers, config.whole("no_rope_layer_interval", _PERIOD))
    if not isinstance(listed, list) or len(listed) < layers or any(each not in (0, 1) for each in listed):
        config.refuse("no_rope_layers", f"it must give 0 or 1 for each of the {layers} layers")
    return tuple(map(bool, listed[:layers]))


@dataclass(frozen=True, kw_only=True)
class SmolLM3(Standard):
    architecture = "smollm3"
    model_types = {"smollm3": _DEFAULTS}
    interleaved = True
    bias_keys = LLAMA_BIASES

    rotates: tuple[bool, ...] = ()
    """For each layer."""

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        return attention if self.rotates[index] else replace(attention, rope=None)

    @classmethod
    def from_config(cls, config: Values) -> Self:
        model = super().from_config(config)
        return replace(model, rotates=_read_rotates(config, model.layers))

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        """Unless `layer_types` says otherwise, `use_sliding_window` gives one to the layers without RoPE."""
        window = windows.read_window(config)
        if listed := windows.listed_windows(config, layers, window):
            return listed
        window *= config.flag("use_sliding_window")
        return tuple(0 if rotates else window for rotates in _read_rotates(config, layers))

    @classmethod
    def from_gguf(cls, header: Header) -> Self:
        model = super().from_gguf(header)
        return replace(model, rotates=_periodic(model.layers, _PERIOD))

    def departures(self, kept: Self) -> Iterator[Departure]:
        if kept.rotates != self.rotates:
            raise UnwritableError(
                "llama.cpp's smollm3 leaves RoPE out of every fourth layer, and of no other"
            )
        return super().departures(kept)
