"""The settings that most families share, under the keys that transformers and llama.cpp have for them.

A key that those do not read for a family is ignored here too, whatever it says.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from shadegrad.core.view import Shape
from shadegrad.models.description import Description
from shadegrad.models.families import expert_tensors, rope_settings, windows
from shadegrad.models.families.family import Departure, Family, Header, UnwritableError
from shadegrad.models.families.names import ATTENTION, Layout, Recipe, interleaved_rows, part_of
from shadegrad.models.families.rope_settings import RopeSettings
from shadegrad.models.families.windows import MAX_LENGTH
from shadegrad.models.formats.tensors import Stored, Tensors
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.attention import Attention
from shadegrad.models.layers.block import Block, FeedForward, Mixer
from shadegrad.models.layers.experts import Experts
from shadegrad.models.layers.mlp import Activation, Mlp

MAX_LAYERS = 1 << 10
MAX_HEAD_SIZE = 1 << 12
_MAX_QUERIES = 1 << 20
_OWN_WINDOWS = "shadegrad.windows"
_NOT_IMPLEMENTED = ("attention.clamp_kqv", "attention.max_alibi_bias", "rope.global.freq_base")
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate")
_ACTIVATIONS = {"swiglu": ("hidden_act", ("silu", "swish")), "geglu": ("hidden_activation", _TANH_GELUS)}


@dataclass(frozen=True, kw_only=True)
class Standard(Family):
    """Blocks of attention and a gated feed-forward. A family overrides what it does differently.

    Give a subclass's own fields defaults, and set them with `replace(super().from_config(config), ...)`.
    """

    activation: ClassVar[Activation] = "swiglu"
    qk_norm: ClassVar[bool] = False
    interleaved: ClassVar[bool] = False
    """Whether GGUF orders the rows of q and k so that RoPE rotates neighbours."""
    partial_rope: ClassVar[bool] = False
    """Whether only a part of each head may rotate."""
    has_experts: ClassVar[bool] = False
    """If so, the family's `from_config` sets `experts`."""
    bias_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {"attention_bias": ATTENTION}
    """Flags in config.json, and the parts that each gives a bias."""
    gguf_biases: ClassVar[tuple[str, ...]] = ()
    """The parts that have a bias in every GGUF file."""
    optional_biases: ClassVar[tuple[str, ...]] = ()
    window_period: ClassVar[int | None] = None
    """Set if llama.cpp has windows: by default, the last of every so many layers has none."""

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
    window_rope: RopeSettings | None = None
    """For the layers with a window, if theirs is another."""
    biases: frozenset[str] = frozenset()
    experts: Experts | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    def describe(self) -> Description:
        return Description(
            architecture=self.architecture,
            vocabulary=self.vocabulary,
            width=self.width,
            context=self.context,
            norm_eps=self.norm_eps,
            blocks=tuple(map(self.block, range(self.layers))),
        )

    def block(self, index: int) -> Block:
        return Block(mixer=self.mixer(index), feed_forward=self.feed_forward(index), biases=self.biases)

    def mixer(self, index: int) -> Mixer:
        return self.attention(index)

    def attention(self, index: int) -> Attention:
        window = self.windows[index]
        return Attention(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            scale=self.attention_scale,
            rope=self._ropes[bool(window)].rope(self.interleaved),
            window=window or None,
            qk_norm=self.qk_norm,
        )

    def feed_forward(self, index: int) -> FeedForward:
        return self.experts or Mlp(hidden=self.hidden, activation=self.activation)

    @property
    def _ropes(self) -> tuple[RopeSettings, RopeSettings]:
        return self.rope, self.window_rope or self.rope

    def layout(self, name: str, shape: Shape) -> Layout:
        layout = super().layout(name, shape)
        if self.interleaved and part_of(name) in ("attn_q", "attn_k"):
            return layout._replace(rows=interleaved_rows(shape[0], self.head_size))
        return expert_tensors.layout(layout, name, shape)

    def recipe(self, name: str, shape: Shape, found: Tensors) -> Recipe:
        own = expert_tensors.recipe(self.transformers_name(name), name, shape, found)
        return own or super().recipe(name, shape, found)

    def folder_tensors(self, found: Tensors) -> Tensors:
        return expert_tensors.stacked(found, self.experts, self.width) if self.experts else found

    @classmethod
    def from_config(cls, config: Values) -> Self:
        config.refuse_set(("per_layer_config",))
        if cls.activation in _ACTIVATIONS:
            key, names = _ACTIVATIONS[cls.activation]
            config.choice(key, names, names[0])
        width, context = config.whole("hidden_size"), config.whole("max_position_embeddings", most=MAX_LENGTH)
        heads, kv_heads, head_size = read_heads(
            config, width, "num_attention_heads", "num_key_value_heads", "head_dim"
        )
        rope, window_rope = cls.read_ropes(config, head_size, context)
        return cls(
            vocabulary=config.whole("vocab_size"),
            width=width,
            hidden=config.whole("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            context=context,
            norm_eps=config.number("rms_norm_eps", 1e-6, 0),
            attention_scale=head_size**-0.5,
            windows=cls.read_windows(config, config.whole("num_hidden_layers", most=MAX_LAYERS)),
            rope=rope,
            window_rope=window_rope,
            biases=frozenset(cls.read_biases(config)),
        )

    @classmethod
    def read_ropes(
        cls, config: Values, head_size: int, context: int
    ) -> tuple[RopeSettings, RopeSettings | None]:
        """`rope` and `window_rope`."""
        section = rope_settings.with_original_context(rope_settings.rope_section(config), config)
        return cls.read_rope(config, section, config.number("rope_theta", 1e4, 2), head_size, context), None

    @classmethod
    def read_rope(cls, config: Values, section: Values, base: float, size: int, context: int) -> RopeSettings:
        """From one section, for heads of `size`."""
        key = "partial_rotary_factor"
        given = section if section.get(key) else config
        if not cls.partial_rope:
            for each in (config, section):
                each.choice(key, (1,), 1)
        dims = int(size * given.number(key, 1))
        if dims % 2 or not 0 < dims <= size:
            given.refuse(key, f"it must pick an even number of a head's {size} elements")
        return rope_settings.rope_from_config(section, base, dims, context)

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        return windows.listed_windows(config, layers, 0) or (0,) * layers

    @classmethod
    def read_biases(cls, config: Values) -> tuple[str, ...]:
        return tuple(part for key, parts in cls.bias_keys.items() if config.flag(key) for part in parts)

    @classmethod
    def from_gguf(cls, header: Header) -> Self:
        keys = header.keys
        keys.refuse_set(_NOT_IMPLEMENTED if cls.has_experts else (*_NOT_IMPLEMENTED, "expert_count"))
        keys.choice("attention.causal", (True,), True)
        layers, width = keys.whole("block_count", most=MAX_LAYERS), keys.whole("embedding_length")
        context = keys.whole("context_length", most=MAX_LENGTH)
        heads, kv_heads, head_size = read_heads(
            keys, width, "attention.head_count", "attention.head_count_kv", "attention.key_length"
        )
        keys.choice("attention.value_length", (head_size,), head_size)
        dims = keys.whole("rope.dimension_count", head_size, head_size)
        if dims != head_size and (dims % 2 or not cls.partial_rope):
            keys.choice("rope.dimension_count", (head_size,))
        rope, window_rope, sizes = rope_settings.rope_from_gguf(header, dims, context), None, (0,) * layers
        if cls.window_period is not None:
            for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
                keys.choice(key, (head_size,), head_size)
            window_rope = replace(rope, base=keys.number("rope.freq_base_swa", rope.base, 2))
            sizes = windows.windows_from_gguf(keys, layers, cls.window_period)
        if header.all_keys.get(_OWN_WINDOWS) is not None:
            sizes = windows.per_layer(header.all_keys, _OWN_WINDOWS, layers)
        experts = cls.experts_from_gguf(header) if cls.has_experts else None
        biased = {part_of(name) for name in header.tensors if name.endswith(".bias")}
        return cls(
            vocabulary=header.tensors["token_embd.weight"].shape[0],
            width=width,
            hidden=keys.whole("feed_forward_length", experts.hidden, least=0)
            if experts
            else keys.whole("feed_forward_length"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            context=context,
            norm_eps=keys.number("attention.layer_norm_rms_epsilon", least=0),
            attention_scale=head_size**-0.5,
            windows=sizes,
            rope=rope,
            window_rope=window_rope,
            biases=frozenset(cls.gguf_biases) | biased.intersection(cls.optional_biases),
            experts=experts,
        )

    @classmethod
    def experts_from_gguf(cls, header: Header) -> Experts:
        keys, count = header.keys, header.keys.whole("expert_count")
        keys.choice("expert_group_count", (0, 1), 0)
        used, hidden = keys.whole("expert_used_count", most=count), keys.whole("expert_feed_forward_length")
        fused = any(part_of(name) == "ffn_gate_up_exps" for name in header.tensors)
        return Experts(count=count, used=used, hidden=hidden, activation=cls.activation, fused=fused)

    def gguf_keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.norm_eps,
            **self.rope.gguf_keys(),
        }
        if self.window_period is not None:
            window = keys["attention.sliding_window"] = max(self.windows) or self.context
            keys["rope.freq_base_swa"] = self._ropes[1].base
            if self.windows != windows.periodic_windows(self.layers, window, self.window_period):
                period = self.windows.index(0) + 1 if 0 in self.windows else 0
                keys["attention.sliding_window_pattern"] = period
        if self.experts:
            keys["expert_count"], keys["expert_used_count"] = self.experts.count, self.experts.used
            keys["expert_feed_forward_length"] = self.experts.hidden
        return keys

    def gguf_tensors(self) -> dict[str, Stored]:
        divisors = self.rope.divisors
        return {rope_settings.DIVISORS: rope_settings.stored_divisors(divisors)} if divisors else {}

    def departures(self, kept: Self) -> Iterator[Departure]:
        if kept.biases != self.biases:
            raise UnwritableError(f"its biases are not those of llama.cpp's {self.architecture}")
        if tuple(replace(each, round_ends=True) for each in self._ropes) != kept._ropes:
            raise UnwritableError(f"llama.cpp's {self.architecture} lacks its rope scaling")
        yield from self.rope.departures()
        if self.window_period is not None and len(set(kept.windows)) == 1:
            yield Departure("shadegrad runs this file, but llama.cpp needs layers with and without a window")
        if kept.windows != self.windows:
            note = (
                "shadegrad keeps this model's sliding windows, but llama.cpp does not, so its results differ"
            )
            yield Departure(f"{note} after {max(self.windows)} tokens", {_OWN_WINDOWS: list(self.windows)})


def read_heads(values: Values, width: int, heads: str, kv_heads: str, head_size: str) -> tuple[int, int, int]:
    """The numbers under these three keys."""
    count = values.whole(heads)
    shared, size = values.whole(kv_heads, count), values.whole(head_size, width // count, MAX_HEAD_SIZE)
    if count * size > _MAX_QUERIES:
        values.refuse(heads, f"all heads together may have at most {_MAX_QUERIES:,} elements")
    if count % shared:
        values.refuse(kv_heads, f"it must divide the {count} heads")
    if size % 2:
        values.refuse(head_size, f"heads of {size} elements cannot rotate in pairs")
    return count, shared, size
