"""What the decoder needs to know of a model, whichever file it came from."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["swiglu", "geglu", "swiglu_oai"]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    gain: float


@dataclass(frozen=True)
class Layer:
    rope: Rope
    window: int | None = None
    """The keys that a query sees, its own included. None if it sees all earlier ones."""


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
    """RoPE rotates pairs of neighbours, not of elements half a head apart."""
    activation: Activation
    activation_limit: float
    experts_used: int
    logit_softcap: float | None
