"""Qwen 3's mixture of experts, in which some layers may keep a dense feed-forward."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from shadegrad.models.families import windows
from shadegrad.models.families.family import Departure, Header
from shadegrad.models.families.standard import Standard
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.block import FeedForward
from shadegrad.models.layers.experts import Experts
from shadegrad.models.layers.mlp import Mlp

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
_OWN_NORM = "shadegrad.expert_weights_norm"


@dataclass(frozen=True, kw_only=True)
class Qwen3Moe(Standard):
    architecture = "qwen3moe"
    model_types = {"qwen3_moe": _DEFAULTS}
    qk_norm = True
    has_experts = True

    dense_layers: frozenset[int] = frozenset()

    def feed_forward(self, index: int) -> FeedForward:
        return Mlp(hidden=self.hidden) if index in self.dense_layers else super().feed_forward(index)

    @classmethod
    def from_config(cls, config: Values) -> Self:
        model = super().from_config(config)
        # transformers 5 writes the first name, and published configs have the second.
        count = config.whole("num_local_experts" if config.get("num_local_experts") else "num_experts")
        experts = Experts(
            count=count,
            used=config.whole("num_experts_per_tok", most=count),
            hidden=config.whole("moe_intermediate_size"),
            normalize=config.flag("norm_topk_prob"),
        )
        step, listed = config.whole("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
        if not isinstance(listed, list) or any(type(each) is not int for each in listed):
            config.refuse("mlp_only_layers", "it must be a list of layers' indices")
        dense = frozenset(index for index in range(model.layers) if index in listed or (index + 1) % step)
        return replace(model, experts=experts, dense_layers=dense)

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        """Unlike the dense Qwen 3, it has a window in every layer or in none."""
        return (windows.read_window(config) if config.flag("use_sliding_window") else 0,) * layers

    @classmethod
    def from_gguf(cls, header: Header) -> Self:
        model = super().from_gguf(header)
        dense = (index for index in range(model.layers) if f"blk.{index}.ffn_down.weight" in header.tensors)
        return replace(model, dense_layers=frozenset(dense))

    @classmethod
    def experts_from_gguf(cls, header: Header) -> Experts:
        return replace(super().experts_from_gguf(header), normalize=header.all_keys.flag(_OWN_NORM, True))

    def departures(self, kept: Self) -> Iterator[Departure]:
        yield from super().departures(kept)
        if self.dense_layers:
            yield Departure("shadegrad runs this file, but llama.cpp needs experts in every layer")
        if self.experts and not self.experts.normalize:
            note = "shadegrad keeps this model's norm_topk_prob of false, but llama.cpp always normalises"
            yield Departure(f"{note}, so its results differ", {_OWN_NORM: False})
