"""What the decoder needs to know of a model, whichever file it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shadegrad.core.cases import Array
from shadegrad.core.dtypes import DType
from shadegrad.core.view import Shape

MaskKind = Literal["full", "causal", "window"]
Activation = Literal["swiglu", "geglu", "swiglu_oai"]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    gain: float = 1.0


@dataclass(frozen=True)
class Layer:
    rope: Rope
    mask: MaskKind = "causal"
    window: int | None = None
    """The keys that a query sees, its own included. Set exactly when `mask` is "window"."""


@dataclass(frozen=True)
class Description:
    architecture: str
    """As GGUF names it."""
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    """The length that it was trained for."""
    layers: tuple[Layer, ...]
    norm_eps: float
    attention_scale: float
    embedding_scale: float = 1.0
    interleaved: bool = False
    """RoPE turns neighbours, as the rows of q and k are stored."""
    activation: Activation = "swiglu"
    activation_limit: float = 7.0
    experts_used: int = 0
    logit_softcap: float | None = None


class Stored(NamedTuple):
    """A tensor in a file."""

    dtype: DType
    shape: Shape
    read: Callable[[], Array]
    """Its values or, for a quantised type, its blocks as bytes on the last axis. Mapped where possible."""


Tensors = Mapping[str, Stored]
"""By GGUF's names and in its layout. A layer's are `blk.N.`, one of these, and `.weight` or `.bias`:

    attn_norm, attn_q, attn_k, attn_v, attn_output, ffn_norm
    ffn_gate, ffn_up, ffn_down, or with experts ffn_gate_inp, ffn_gate_exps, ffn_up_exps, ffn_down_exps
    if the model has them: attn_q_norm, attn_k_norm, attn_sinks, post_attention_norm, post_ffw_norm

`ffn_norm` always comes before the feed-forward part, and the two `post_` norms before a residual sum.
Beside the layers there are `token_embd`, `output_norm`, and `output` unless the head is tied. Norms multiply
by their weight.
"""
