"""What the decoder needs to know of a model, whichever file it came from."""

from dataclasses import dataclass
from typing import Literal

MaskKind = Literal["full", "causal", "window"]
Activation = Literal["swiglu", "geglu", "swiglu_oai"]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    gain: float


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
    embedding_scale: float
    interleaved: bool
    """RoPE turns neighbours, as the rows of q and k are stored."""
    activation: Activation
    activation_limit: float
    experts_used: int
    logit_softcap: float | None
