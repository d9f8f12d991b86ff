"""A model's sizes and options, from a config or a GGUF header, and the tensors that they call for."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from shadegrad.core.view import Shape
from shadegrad.models.architectures import Architecture
from shadegrad.models.decoder_description import Description, Layer, Rope
from shadegrad.models.formats.values import Values
from shadegrad.ops.frequencies import rope_frequencies, yarn_frequencies

MAX_LAYERS = 1 << 10
MAX_HEAD_SIZE = 1 << 12
MAX_LENGTH = 2**31 - 1
SWIGLU_LIMIT = 7.0


@dataclass(frozen=True)
class RopeSettings:
    base: float
    scaling: Literal["none", "linear", "yarn"] = "none"
    factor: float = 1.0
    original_context: int = 0
    betas: tuple[float, float] = (32.0, 1.0)
    round_ends: bool = True
    gain: float = 1.0
    """On top of YaRN's own."""
    divisors: tuple[float, ...] = ()
    """One for each frequency, which is how GGUF holds Llama 3's scaling."""

    def rope(self, head_size: int) -> Rope:
        frequencies, gain = rope_frequencies(head_size, self.base) / self.factor, 1.0
        if self.scaling == "yarn":
            frequencies, gain = yarn_frequencies(
                head_size,
                self.base,
                factor=self.factor,
                original_context=self.original_context,
                beta_fast=self.betas[0],
                beta_slow=self.betas[1],
                round_ends=self.round_ends,
            )
        return Rope(tuple((frequencies / np.array(self.divisors or 1.0)).tolist()), gain * self.gain)


@dataclass(frozen=True)
class Hyperparameters:
    architecture: Architecture
    vocabulary: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    norm_eps: float
    attention_scale: float
    windows: tuple[int, ...]
    """Each layer's, or 0."""
    rope: RopeSettings
    window_rope: RopeSettings
    biases: frozenset[str]
    """The parts of a layer that have one."""
    experts: int = 0
    experts_used: int = 0
    activation_limit: float = SWIGLU_LIMIT
    logit_softcap: float = 0.0

    def describe(self) -> Description:
        global_rope, local_rope = self.rope.rope(self.head_size), self.window_rope.rope(self.head_size)
        return Description(
            architecture=self.architecture.name,
            vocabulary=self.vocabulary,
            width=self.width,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            context=self.context,
            layers=tuple(Layer(local_rope, size) if size else Layer(global_rope) for size in self.windows),
            norm_eps=self.norm_eps,
            attention_scale=self.attention_scale,
            embedding_scale=math.sqrt(self.width) if self.architecture.scales_embedding else 1.0,
            interleaved=self.architecture.interleaved,
            activation=self.architecture.activation,
            activation_limit=self.activation_limit,
            experts_used=self.experts_used,
            logit_softcap=self.logit_softcap or None,
        )

    def shapes(self, tied: bool) -> dict[str, Shape]:
        width, hidden, experts = self.width, self.hidden, self.experts
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        parts: dict[str, Shape] = {
            "attn_q": (queries, width),
            "attn_k": (keys, width),
            "attn_v": (keys, width),
            "attn_output": (width, queries),
            "attn_q_norm": (self.head_size,),
            "attn_k_norm": (self.head_size,),
            "attn_sinks": (self.heads,),
            "ffn_gate": (hidden, width),
            "ffn_up": (hidden, width),
            "ffn_down": (width, hidden),
            "ffn_gate_inp": (experts, width),
            "ffn_gate_exps": (experts, hidden, width),
            "ffn_up_exps": (experts, hidden, width),
            "ffn_down_exps": (experts, width, hidden),
        }
        shapes: dict[str, Shape] = {"token_embd.weight": (self.vocabulary, width)}
        for index in range(len(self.windows)):
            for part in self.architecture.parts:
                shapes[f"blk.{index}.{part}.weight"] = parts.get(part, (width,))
                if part in self.biases:
                    shapes[f"blk.{index}.{part}.bias"] = parts[part][:-1]
        shapes["output_norm.weight"] = (width,)
        return shapes if tied else shapes | {"output.weight": (self.vocabulary, width)}


def read_heads(values: Values, width: int, heads: str, kv_heads: str, head_size: str) -> tuple[int, int, int]:
    """The numbers under these three keys."""
    count = values.whole(heads)
    shared, size = values.whole(kv_heads, count), values.whole(head_size, width // count, MAX_HEAD_SIZE)
    if count % shared:
        values.refuse(kv_heads, f"it must divide the {count} heads")
    if size % 2:
        values.refuse(head_size, f"heads of {size} elements cannot rotate in pairs")
    return count, shared, size


def read_betas(values: Values, fast: str, slow: str) -> tuple[float, float]:
    """Zero stands for the default."""
    least = values.number(slow, least=1e-6) if values.get(slow) else 1.0
    return (32.0 if values.get(fast) == 0 else values.number(fast, 32.0, least)), least


def periodic_windows(layers: int, window: int, period: int) -> tuple[int, ...]:
    """Every `period`-th layer has no window. With a period of 0, all have one."""
    return tuple(0 if period and (index + 1) % period == 0 else window for index in range(layers))
