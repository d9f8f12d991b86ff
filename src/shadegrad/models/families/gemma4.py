"""Gemma 4: larger heads in global layers, shared keys and values, per-layer embeddings, and experts."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shadegrad.core.dtypes import F32
from shadegrad.models.description import Description
from shadegrad.models.families import rope_settings, windows
from shadegrad.models.families.family import Departure, Header
from shadegrad.models.families.gemma3 import Gemma3
from shadegrad.models.families.gemma4_block import EXPERT_SCALES, OUTPUT_SCALE, ROUTER_SCALE, Gemma4Block
from shadegrad.models.families.gemma4_config import heads_by_layer, proportional_rope, with_divisors
from shadegrad.models.families.names import OUTER_PARTS
from shadegrad.models.families.rope_settings import RopeSettings
from shadegrad.models.families.standard import MAX_HEAD_SIZE, Standard
from shadegrad.models.families.windows import FULL, MAX_LENGTH, SLIDING
from shadegrad.models.formats.tensors import Stored, Tensors
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.attention import Attention
from shadegrad.models.layers.block import Block, FeedForward
from shadegrad.models.layers.experts import Experts
from shadegrad.models.layers.mlp import Mlp
from shadegrad.models.layers.per_layer_embedding import PerLayerEmbedding

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
}
_UNIFIED = "gemma4_unified_text"
_ROPES = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}
_PERIOD = 6
_PUBLISHED_LAYERS = (30, 35, 42, 48, 60)
_KV_HEADS, _HIDDEN, _SHARED = "attention.head_count_kv", "feed_forward_length", "attention.shared_kv_layers"
_PATTERN = "attention.sliding_window_pattern"
_LOCAL_SIZES = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")


@dataclass(frozen=True, kw_only=True)
class Gemma4(Standard):
    """`head_size` and `rope` are those of the global layers."""

    architecture = "gemma4"
    model_types = {
        "gemma4_text": _DEFAULTS,
        _UNIFIED: _DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
    }
    wrappers = {"gemma4": ("gemma4_text",), "gemma4_unified": (_UNIFIED,)}
    parts = {
        **Gemma3.parts,
        OUTPUT_SCALE: "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        ROUTER_SCALE: "router.scale",
        EXPERT_SCALES: "router.per_expert_scale",
        "ffn_gate_exps.weight": "experts.gate_up_proj",
        "ffn_up_exps.weight": "experts.gate_up_proj",
        "ffn_gate_up_exps.weight": "experts.gate_up_proj",
        "ffn_down_exps.weight": "experts.down_proj",
    }
    outer_parts = OUTER_PARTS | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    activation = "geglu"
    qk_norm = True

    window_head_size: int = 0
    kv_heads_by_layer: tuple[int, ...] = ()
    hidden_by_layer: tuple[int, ...] = ()
    shared_layers: int = 0
    """So many at the end read the keys and values of the last earlier layer of their kind."""
    k_as_v: bool = False
    """Whether global layers lack a projection for values."""
    own_input_size: int = 0
    logit_softcap: float = 0.0

    def describe(self) -> Description:
        size = self.own_input_size
        return replace(
            super().describe(),
            block_inputs=PerLayerEmbedding(blocks=self.layers, size=size) if size else None,
            embedding_scale=math.sqrt(self.width),
            logit_softcap=self.logit_softcap or None,
        )

    def block(self, index: int) -> Block:
        return Gemma4Block(
            mixer=self.mixer(index),
            feed_forward=self.feed_forward(index),
            biases=self.biases,
            post_norms=True,
            experts=self.experts,
            own_input_size=self.own_input_size,
        )

    def attention(self, index: int) -> Attention:
        local, source = bool(self.windows[index]), self._source(index)
        return replace(
            super().attention(index),
            kv_heads=self.kv_heads_by_layer[index if source is None else source],
            head_size=self.window_head_size if local else self.head_size,
            scale=1.0,
            v_norm=True,
            k_as_v=self.k_as_v and not local,
            reuses=source,
        )

    def feed_forward(self, index: int) -> FeedForward:
        return Mlp(hidden=self.hidden_by_layer[index], activation=self.activation)

    @property
    def _first_shared(self) -> int:
        return self.layers - self.shared_layers

    def _source(self, index: int) -> int | None:
        if index < self._first_shared:
            return None
        return max(at for at in range(self._first_shared) if self.windows[at] == self.windows[index])

    @property
    def is_multimodal(self) -> bool:
        return self.layers in _PUBLISHED_LAYERS

    def unused_tensors(self) -> set[str]:
        """Files still hold the keys' and values' weights of layers that read another layer's."""
        parts = ("attn_k.weight", "attn_k.bias", "attn_v.weight", "attn_v.bias", "attn_k_norm.weight")
        return {f"blk.{index}.{part}" for index in range(self._first_shared, self.layers) for part in parts}

    def folder_tensors(self, found: Tensors) -> Tensors:
        unused = set(map(self.transformers_name, self.unused_tensors()))
        kept = {name: each for name, each in super().folder_tensors(found).items() if name not in unused}
        # The config gives this table a length of its own, but no token reads past the vocabulary.
        name, rows = self.transformers_name("per_layer_token_embd.weight"), self.vocabulary
        if (table := kept.get(name)) and table.shape[:1] > (rows,):
            kept[name] = Stored(table.dtype, (rows, *table.shape[1:]), lambda: table.read()[:rows])
        return kept

    def file_tensors(self, found: Tensors) -> Tensors:
        """llama.cpp does without the scales that a file lacks."""
        sizes = {OUTPUT_SCALE: 1} | ({EXPERT_SCALES: self.experts.count} if self.experts else {})
        ones = {f"blk.{at}.{name}": _ones(size) for at in range(self.layers) for name, size in sizes.items()}
        unused = self.unused_tensors()
        return ones | {name: each for name, each in super().file_tensors(found).items() if name not in unused}

    @classmethod
    def from_config(cls, config: Values) -> Self:
        config.choice("use_bidirectional_attention", ("vision",), "vision")
        config.refuse_set(("rope_scaling",))
        model = super().from_config(_changed(config, {"per_layer_config": None, "rope_parameters": None}))
        kinds = tuple(SLIDING if window else FULL for window in model.windows)
        heads, shared = heads_by_layer(config, kinds), _shared_layers(config, "num_kv_shared_layers", model)
        sizes = {SLIDING: model.head_size} | {x: each.size for x, each in zip(kinds, heads, strict=True)}
        ropes = _changed(config, {"rope_parameters": config.get("rope_parameters", _ROPES)})
        sections = ropes.section("rope_parameters")
        rope = {
            x: cls._rope(config, sections.section(x), sizes[x], model.context) for x in sorted(set(kinds))
        }
        wide = model.hidden * (2 if config.flag("use_double_wide_mlp") else 1)
        plain = config.get("model_type") == _UNIFIED
        return replace(
            model,
            head_size=sizes[FULL],
            window_head_size=sizes[SLIDING],
            rope=rope[FULL],
            window_rope=rope.get(SLIDING, RopeSettings(sizes[SLIDING], 1e4)),
            kv_heads_by_layer=tuple(each.number for each in heads),
            hidden_by_layer=(model.hidden,) * (model.layers - shared) + (wide,) * shared,
            shared_layers=shared,
            k_as_v=config.flag("attention_k_eq_v"),
            own_input_size=0 if plain else config.whole("hidden_size_per_layer_input", 0, least=0),
            experts=None if plain or not config.flag("enable_moe_block") else _experts(config),
            logit_softcap=config.number("final_logit_softcapping", 0, 0),
        )

    @classmethod
    def _rope(cls, config: Values, section: Values, size: int, context: int) -> RopeSettings:
        if section.get("rope_type") == "proportional":
            return proportional_rope(section, size)
        return cls.read_rope(config, section, section.number("rope_theta", least=2), size, context)

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        """As in transformers, the last layer is global whatever the config says."""
        window = config.whole("sliding_window", most=MAX_LENGTH)
        sizes = windows.listed_windows(config, layers, window)
        return (*(sizes or windows.periodic_windows(layers, window, _PERIOD))[:-1], 0)

    @classmethod
    def from_gguf(cls, header: Header) -> Self:
        keys = header.keys
        keys.refuse_set(("rope.scaling.factor", "rope.scale_linear", "rope.scaling.attn_factor"))
        common = _changed(keys, {_KV_HEADS: 1, _HIDDEN: 1, "expert_count": None})
        model, local = super().from_gguf(header._replace(keys=common)), keys.whole(_LOCAL_SIZES[0])
        if local % 2 or local > MAX_HEAD_SIZE:
            keys.refuse(_LOCAL_SIZES[0], f"it must be even, and at most {MAX_HEAD_SIZE:,}")
        for key in _LOCAL_SIZES[1:]:
            keys.choice(key, (local,), local)
        kv_heads, hidden = (_sizes(keys, key, model.layers) for key in (_KV_HEADS, _HIDDEN))
        if any(model.heads % each for each in kv_heads):
            keys.refuse(_KV_HEADS, f"it must divide the {model.heads} heads")
        window = keys.whole("attention.sliding_window", most=MAX_LENGTH)
        sizes = tuple(window if each else 0 for each in windows.per_layer(keys, _PATTERN, model.layers))
        model = replace(model, windows=sizes)
        return replace(
            model,
            window_head_size=local,
            rope=with_divisors(model.rope, rope_settings.read_divisors(header, model.head_size)),
            window_rope=RopeSettings(local, keys.number("rope.freq_base_swa", 1e4, 2)),
            kv_heads=kv_heads[0],
            kv_heads_by_layer=kv_heads,
            hidden=hidden[0],
            hidden_by_layer=hidden,
            shared_layers=_shared_layers(keys, _SHARED, model),
            k_as_v=0 in sizes and f"blk.{sizes.index(0)}.attn_v.weight" not in header.tensors,
            own_input_size=keys.whole("embedding_length_per_layer_input", 0, least=0),
            experts=cls.experts_from_gguf(header) if keys.get("expert_count") else None,
            logit_softcap=keys.number("final_logit_softcapping", 30.0, 0),
        )

    def gguf_keys(self) -> dict[str, Any]:
        keys = {key: value for key, value in super().gguf_keys().items() if "rope.scaling" not in key}
        for key, sizes in ((_KV_HEADS, self.kv_heads_by_layer), (_HIDDEN, self.hidden_by_layer)):
            keys[key] = list(sizes) if len(set(sizes)) > 1 else sizes[0]
        return keys | {
            **dict.fromkeys(_LOCAL_SIZES, self.window_head_size),
            "rope.freq_base_swa": (self.window_rope or self.rope).base,
            "attention.sliding_window": max(self.windows) or self.context,
            _PATTERN: [bool(each) for each in self.windows],
            _SHARED: self.shared_layers,
            "embedding_length_per_layer_input": self.own_input_size,
            # Even 0 is written, as llama.cpp would assume 30.
            "final_logit_softcapping": self.logit_softcap,
        }

    def gguf_tensors(self) -> dict[str, Stored]:
        return super().gguf_tensors() or {rope_settings.DIVISORS: _ones(self.head_size // 2)}

    def departures(self, kept: Self) -> Iterator[Departure]:
        yield from super().departures(kept)
        if not any(self.windows):
            yield Departure("shadegrad runs this file, but llama.cpp needs a layer with a sliding window")
        first = self._first_shared
        if any(self._source(x) != first - (2 if self.windows[x] else 1) for x in range(first, self.layers)):
            yield Departure(
                "shadegrad runs this model, but llama.cpp does not: the layers that share keys and values "
                "must come right after a sliding layer and a global one"
            )


def _changed(values: Values, changes: Mapping[str, Any]) -> Values:
    return Values({**values.values, **changes}, values.file, values.prefix)


def _ones(size: int) -> Stored:
    return Stored(F32, (size,), lambda: np.ones(size, np.float32))


def _sizes(keys: Values, key: str, layers: int) -> tuple[int, ...]:
    """From one number, or from one for each layer."""
    if not isinstance(keys.get(key), list):
        return (keys.whole(key),) * layers
    if 0 in (sizes := windows.per_layer(keys, key, layers)):
        keys.refuse(key, "its entries must be at least 1")
    return sizes


def _shared_layers(values: Values, key: str, model: Standard) -> int:
    count = values.whole(key, 0, model.layers, 0)
    if set(model.windows[: model.layers - count]) != set(model.windows):
        values.refuse(key, "each kind of layer needs one before them with keys and values of its own")
    return count


def _experts(config: Values) -> Experts:
    count, hidden = config.whole("num_experts"), config.whole("moe_intermediate_size")
    used = config.whole("top_k_experts", most=count)
    return Experts(count=count, used=used, hidden=hidden, activation="geglu", fused=True)
