"""How GGUF and transformers name the tensors that most families have, and how their layouts differ."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array, DType
from shadegrad.core.view import Shape

QKV = ("attn_q", "attn_k", "attn_v")
ATTENTION = (*QKV, "attn_output")
DENSE = ("ffn_gate", "ffn_up", "ffn_down")
EXPERTS = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")

OUTER_PARTS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
BLOCK_PARTS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w*)(.*)", re.DOTALL)
_OTHER_TOWERS = {"vision_tower", "multi_modal_projector", "visual", "audio_tower"}
_OTHER_TOWERS |= {"embed_vision", "embed_audio", "vision_embedder"}

_ALL = slice(None)


class Layout(NamedTuple):
    """Where transformers keeps one of our tensors. It is data, so that adapters can go the other way.

    Theirs has its last two axes swapped if `transposed`. Then ours is `theirs[..., rows, :][..., columns]`.
    A bias or a vector has only rows, on its last axis.
    """

    name: str
    rows: Array | slice = _ALL
    columns: Array | slice = _ALL
    row_count: int | None = None
    """How many rows theirs has, if ours takes only some."""
    transposed: bool = False

    def their_shape(self, shape: Shape, matrix: bool) -> Shape:
        if not matrix:
            return (*shape[:-1], self.row_count or shape[-1])
        last = (self.row_count or shape[-2], shape[-1])
        return (*shape[:-2], *(last[::-1] if self.transposed else last))

    def ours(self, theirs: Array, matrix: bool) -> Array:
        if not matrix:
            return theirs[..., self.rows]
        return (theirs.swapaxes(-1, -2) if self.transposed else theirs)[..., self.rows, :][..., self.columns]


class Recipe(NamedTuple):
    """How one of our tensors is made from those of transformers."""

    inputs: dict[str, Shape]
    make: Callable[..., Array]
    dtype: DType | None = None
    """Of the result, unless it is the first input's. A quantised one is made from bytes."""

    def then(self, change: Callable[[Array], Array], dtype: DType | None = None) -> "Recipe":
        return Recipe(self.inputs, lambda *inputs: change(self.make(*inputs)), dtype or self.dtype)


def split_name(name: str) -> tuple[int | None, str, str]:
    """(0, "attn_q", ".weight") for "blk.0.attn_q.weight". Outside the blocks, the index is None."""
    match = _NAME.fullmatch(name)
    assert match
    return None if match[1] is None else int(match[1]), match[2], match[3]


def part_of(name: str) -> str:
    return split_name(name)[1]


@lru_cache(8)
def interleaved_rows(count: int, head_size: int) -> Array:
    """For `Layout.rows`, where GGUF interleaves the two halves of each head."""
    return np.arange(count).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()


def text_model_name(name: str) -> str:
    """A name in a multimodal checkpoint, as the text model alone would have it."""
    return re.sub(r"^model\.language_model\.", "model.", name.removeprefix("language_model."))


def is_of_images(name: str) -> bool:
    """Whether a tensor of a multimodal checkpoint, or of its adapter, lies outside the text model."""
    return not _OTHER_TOWERS.isdisjoint(name.split("."))
