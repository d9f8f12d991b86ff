"""Qwen 3.5, in which most blocks have a gated delta net and the others gated attention.

Its multimodal RoPE gives a text token the same position on all three axes, which makes it the plain one.
The block that predicts several tokens at once only drafts for speculative decoding, and is left out.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from shadegrad.core.dtypes import F32, Array
from shadegrad.core.errors import ModelError
from shadegrad.core.view import Shape
from shadegrad.models.families import windows
from shadegrad.models.families.family import Departure, Header, UnwritableError
from shadegrad.models.families.names import BLOCK_PARTS, Layout, Recipe, part_of, split_name
from shadegrad.models.families.standard import MAX_HEAD_SIZE, Standard
from shadegrad.models.formats.tensors import Tensors
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.block import Mixer
from shadegrad.models.layers.delta_net import GatedDeltaNet

QWEN35 = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_NO_NET = GatedDeltaNet(key_heads=0, value_heads=0, key_size=0, value_size=0, taps=0)
_LINEAR, _INTERVAL = "linear_attention", "full_attention_interval"
_KV_HEADS = "attention.head_count_kv"
_NOT_THE_TEXT_MODEL = ("v.", "mm.", "mtp.")
"""Ollama keeps the image encoder and the drafting block in the model's file, under these names."""


def _periodic(layers: int, interval: int) -> frozenset[int]:
    return frozenset(index for index in range(layers) if (index + 1) % interval)


def _read_heads(values: Values, key_heads: str, value_heads: str) -> tuple[int, int]:
    counts = values.whole(key_heads, most=MAX_HEAD_SIZE), values.whole(value_heads, most=MAX_HEAD_SIZE)
    if counts[1] % counts[0]:
        values.refuse(key_heads, f"it must divide the {counts[1]} value heads")
    return counts


def _with_one_kv_count(keys: Values) -> Values:
    """Ollama's files give a count for each block, which is 0 where there is a delta net."""
    counts = keys.get(_KV_HEADS)
    if not isinstance(counts, list) or len(used := set(counts) - {0}) != 1:
        return keys
    return Values({**keys.values, _KV_HEADS: used.pop()}, keys.file, keys.prefix)


def _tiled(net: GatedDeltaNet, size: int) -> Array:
    """Where transformers has each of our value heads' `size` elements."""
    return np.arange(net.value_heads * size).reshape(net.key_heads, -1, size).swapaxes(0, 1).ravel()


@dataclass(frozen=True, kw_only=True)
class Qwen35(Standard):
    architecture = "qwen35"
    model_types = {"qwen3_5_text": QWEN35}
    wrappers = {"qwen3_5": ("qwen3_5_text",)}
    multimodal_prefix = "model."
    parts = BLOCK_PARTS | {
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_a": "linear_attn.A_log",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
    gguf_parts = {"ffn_norm": "post_attention_norm"}
    norm_offset = 1.0
    qk_norm = True
    partial_rope = True
    gguf_recomputed = (
        "block_count",
        "nextn_predict_layers",
        "attention.recurrent_layers",
        _KV_HEADS,
        "rope.dimension_sections",
    )

    net: GatedDeltaNet = _NO_NET
    recurrent: frozenset[int] = frozenset()
    """The blocks that have the delta net."""
    drafts: int = field(default=0, compare=False)
    """How many more blocks a GGUF file has, for multi-token prediction."""

    def mixer(self, index: int) -> Mixer:
        return self.net if index in self.recurrent else replace(self.attention(index), output_gate=True)

    @property
    def is_multimodal(self) -> bool:
        return True

    @classmethod
    def is_tied(cls, outer: Values, config: Values) -> bool:
        """transformers' multimodal model reads the outer key, and its text model the inner one."""
        return outer.flag("tie_word_embeddings") or config.flag("tie_word_embeddings")

    def layout(self, name: str, shape: Shape) -> Layout:
        layout, net, part = super().layout(name, shape), self.net, part_of(name)
        if net.key_heads == net.value_heads:
            return layout
        if part in ("ssm_alpha", "ssm_beta", "ssm_dt", "ssm_a"):
            return layout._replace(rows=_tiled(net, 1))
        if part in ("attn_qkv", "ssm_conv1d"):
            first = 2 * net.key_width
            return layout._replace(rows=np.r_[:first, first + _tiled(net, net.value_size)])
        if part == "attn_gate":
            return layout._replace(rows=_tiled(net, net.value_size))
        return layout._replace(columns=_tiled(net, net.value_size)) if part == "ssm_out" else layout

    def recipe(self, name: str, shape: Shape, found: Tensors) -> Recipe:
        part, theirs = part_of(name), self.transformers_name(name)
        if part == "ssm_norm":
            # The only norm whose weight is stored without the offset.
            return Recipe({theirs: shape}, np.asarray)
        recipe = super().recipe(name, shape, found)
        if part == "ssm_conv1d":
            return Recipe({theirs: (shape[0], 1, shape[1])}, lambda weight: recipe.make(weight[:, 0]))
        return recipe.then(lambda log: -np.exp(log.astype(np.float32)), F32) if part == "ssm_a" else recipe

    @classmethod
    def from_config(cls, config: Values) -> Self:
        config.choice("attn_output_gate", (True,), True)
        config.choice("output_gate_type", ("swish", "silu"), "swish")
        model = super().from_config(config)
        key_heads, value_heads = _read_heads(config, "linear_num_key_heads", "linear_num_value_heads")
        net = GatedDeltaNet(
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=config.whole("linear_key_head_dim", most=MAX_HEAD_SIZE),
            value_size=config.whole("linear_value_head_dim", most=MAX_HEAD_SIZE),
            taps=config.whole("linear_conv_kernel_dim"),
        )
        if kinds := windows.layer_types(config, model.layers, (_LINEAR, windows.FULL)):
            recurrent = frozenset(index for index, kind in enumerate(kinds) if kind == _LINEAR)
        else:
            recurrent = _periodic(model.layers, config.whole(_INTERVAL, 4))
        return replace(model, net=net, recurrent=recurrent)

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        return (0,) * layers

    @classmethod
    def from_gguf(cls, header: Header) -> Self:
        keys = _with_one_kv_count(header.keys)
        model = super().from_gguf(header._replace(keys=keys))
        keys.refuse_set(("attention.indexer.key_length",))
        keys.choice("ssm.v_head_reordered", (True,), True)
        layers = model.layers - keys.whole("nextn_predict_layers", 0, model.layers - 1, 0)
        blocks = {(index, part) for index, part, _ in map(split_name, header.tensors) if index is not None}
        if blocks and min(blocks)[0] >= layers:
            raise ModelError(
                f"{keys.file} holds only the block that drafts tokens (MTP); give the model's own file"
            )
        key_heads, value_heads = _read_heads(keys, "ssm.group_count", "ssm.time_step_rank")
        value_size, rest = divmod(keys.whole("ssm.inner_size", most=value_heads * MAX_HEAD_SIZE), value_heads)
        if rest:
            keys.refuse("ssm.inner_size", f"it must be a multiple of the {value_heads} value heads")
        net = GatedDeltaNet(
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=keys.whole("ssm.state_size", most=MAX_HEAD_SIZE),
            value_size=value_size,
            taps=keys.whole("ssm.conv_kernel"),
        )
        # The tensors say so in every version of the format, while its keys for this have changed.
        recurrent = frozenset(index for index, part in blocks if index < layers and part.startswith("ssm_"))
        return replace(
            model, windows=(0,) * layers, net=net, recurrent=recurrent, drafts=model.layers - layers
        )

    def file_tensors(self, found: Tensors) -> Tensors:
        drafts = tuple(f"blk.{self.layers + index}." for index in range(self.drafts))
        # Ollama's files have no ending on ssm_dt.
        return {
            f"{name}.bias" if name.endswith(".ssm_dt") else name: stored
            for name, stored in super().file_tensors(found).items()
            if not name.startswith(_NOT_THE_TEXT_MODEL + drafts)
        }

    @property
    def _interval(self) -> int:
        """The place of the first block with attention, counted from 1."""
        return next(index for index in range(self.layers + 1) if index not in self.recurrent) + 1

    def gguf_keys(self) -> dict[str, Any]:
        net, pairs = self.net, self.rope.dims // 2
        keys = super().gguf_keys() | {
            "ssm.conv_kernel": net.taps,
            "ssm.state_size": net.key_size,
            "ssm.group_count": net.key_heads,
            "ssm.time_step_rank": net.value_heads,
            "ssm.inner_size": net.value_width,
            _INTERVAL: self._interval,
            # The pairs take turns among time, height and width. llama.cpp would not rotate one left over.
            "rope.dimension_sections": [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
        }
        if self.recurrent != _periodic(self.layers, self._interval):
            keys["attention.recurrent_layers"] = [index in self.recurrent for index in range(self.layers)]
        return keys

    def departures(self, kept: Self) -> Iterator[Departure]:
        if self.net.key_size != self.net.value_size:
            raise UnwritableError(f"llama.cpp's {self.architecture} needs keys and values of one size")
        yield from super().departures(kept)
        if len(self.recurrent) in (0, self.layers):
            yield Departure("shadegrad runs this file, but llama.cpp needs both linear and full attention")
        elif self.recurrent != _periodic(self.layers, self._interval):
            yield Departure(
                "llama.cpp needs a build that reads attention.recurrent_layers, for this order of layers"
            )
