"""Phi 3, 3.5 and 4: fused projections, RoPE on a part of each head, and LongRoPE."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shadegrad.core.errors import ModelError
from shadegrad.models.description import Description
from shadegrad.models.families import rope_settings, windows
from shadegrad.models.families.family import Departure, Header, UnwritableError
from shadegrad.models.families.names import BLOCK_PARTS
from shadegrad.models.families.rope_settings import RopeSettings, read_divisors, stored_divisors
from shadegrad.models.families.standard import Standard
from shadegrad.models.families.windows import MAX_LENGTH
from shadegrad.models.formats.tensors import Stored
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.attention import Attention
from shadegrad.models.layers.block import FeedForward
from shadegrad.models.layers.mlp import Mlp

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
_LONGROPE = ("longrope", "su", "yarn")
"""Early models gave it the other two names."""
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"
_WINDOW, _ORIGINAL = "attention.sliding_window", "rope.scaling.original_context_length"


def _is_longrope(section: Values) -> bool:
    key = "rope_type" if section.get("rope_type") else "type"
    return section.choice(key, ("default", *_LONGROPE), "default") in _LONGROPE


def _factors(section: Values, key: str, pairs: int) -> tuple[float, ...]:
    """Rounded to f32, as transformers and GGUF have them."""
    listed = section.get(key)
    numbers = isinstance(listed, list) and all(type(x) in (int, float) and 1e-30 <= x <= 1e30 for x in listed)
    if not numbers or len(listed) != pairs:
        section.refuse(key, f"it must give a positive number for each of the {pairs} pairs that rotate")
    return tuple(np.array(listed, np.float32).tolist())


@dataclass(frozen=True, kw_only=True)
class Phi3(Standard):
    architecture = "phi3"
    model_types = {"phi3": _DEFAULTS}
    parts = BLOCK_PARTS | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    partial_rope = True
    bias_keys = {}
    standard_code = "modeling_phi3.Phi3ForCausalLM"

    short_context: int | None = None
    long_divisors: tuple[float, ...] = ()
    """LongRoPE's, which take the place of `rope.divisors` in a text that is longer than `short_context`."""

    def describe(self) -> Description:
        return replace(super().describe(), short_context=self.short_context)

    def attention(self, index: int) -> Attention:
        rope = self.rope.rope()
        if self.long_divisors:
            long = replace(self.rope, divisors=self.long_divisors).rope()
            rope = replace(rope, long_frequencies=long.frequencies)
        return replace(super().attention(index), rope=rope, fused=True)

    def feed_forward(self, index: int) -> FeedForward:
        return Mlp(hidden=self.hidden, fused=True)

    @classmethod
    def from_config(cls, config: Values) -> Self:
        model, section = super().from_config(config), rope_settings.rope_section(config)
        if not _is_longrope(section):
            return model
        original, pairs = (
            config.whole("original_max_position_embeddings", None, MAX_LENGTH, 2),
            model.rope.dims // 2,
        )
        factor = max(section.number("factor", model.context / original), 1)
        gain = section.number("attention_factor", math.sqrt(1 + math.log(factor) / math.log(original)))
        return replace(
            model,
            rope=replace(model.rope, gain=gain, divisors=_factors(section, "short_factor", pairs)),
            long_divisors=_factors(section, "long_factor", pairs),
            short_context=original,
        )

    @classmethod
    def read_rope(cls, config: Values, section: Values, base: float, size: int, context: int) -> RopeSettings:
        """Without the scaling, which `from_config` adds."""
        plain = Values({**section.values, "rope_type": "default"}, section.file, section.prefix)
        return super().read_rope(config, plain, base, size, context)

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        return (windows.read_window(config),) * layers

    @classmethod
    def from_gguf(cls, header: Header) -> Self:
        model, keys = super().from_gguf(header), header.keys
        short, long = (read_divisors(header, model.rope.dims, name) for name in (_SHORT, _LONG))
        if bool(short) != bool(long):
            raise ModelError(f"{keys.file} lacks the tensor {_LONG if short else _SHORT}")
        return replace(
            model,
            # llama.cpp ignores this key, though its converter writes it and the model was trained with it.
            windows=(keys.whole(_WINDOW, 0, MAX_LENGTH, 0),) * model.layers,
            rope=replace(model.rope, divisors=short),
            long_divisors=long,
            short_context=(keys.whole(_ORIGINAL, 0, MAX_LENGTH, 0) or model.context) if long else None,
        )

    def gguf_keys(self) -> dict[str, Any]:
        return super().gguf_keys() | {_WINDOW: self.windows[0], _ORIGINAL: self.short_context or self.context}

    def gguf_tensors(self) -> dict[str, Stored]:
        both = {_LONG: self.long_divisors, _SHORT: self.rope.divisors}
        return {name: stored_divisors(divisors) for name, divisors in both.items() if divisors}

    def departures(self, kept: Self) -> Iterator[Departure]:
        if self.heads * self.head_size != self.width:
            raise UnwritableError("llama.cpp's phi3 needs heads that fill the width")
        yield from super().departures(kept)
        if 0 < (window := self.windows[0]) < self.context:
            yield Departure(
                f"llama.cpp ignores Phi's sliding window, so its results differ after {window} tokens"
            )
        if self.short_context:
            yield Departure(
                "llama.cpp picks LongRoPE's factors by the size of its context, not by the text's length; "
                f"for a text of up to {self.short_context} tokens, give it -c {self.short_context}"
            )
