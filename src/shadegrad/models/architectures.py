"""The architectures as data, and how transformers and GGUF name and lay out their tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from shadegrad.core.dtypes import Array
from shadegrad.models.decoder_description import Activation

QKV = ("attn_q", "attn_k", "attn_v")
ATTENTION = (*QKV, "attn_output")
DENSE = ("ffn_gate", "ffn_up", "ffn_down")
EXPERTS = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_COMMON = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
_LLAMA = _COMMON | {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
_QWEN3 = _LLAMA | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_GEMMA3 = _QWEN3 | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GPT_OSS = _COMMON | {
    "attn_sinks": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_exps": "mlp.experts.gate_up_proj",
    "ffn_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_IN_LAYER = re.compile(r"blk\.(\d+)\.(\w+)(.*)")


@dataclass(frozen=True)
class Architecture:
    name: str
    parts: Mapping[str, str]
    """A layer's parts, and transformers' name for each."""
    activation: Activation = "swiglu"
    interleaved: bool = False
    biases: tuple[str, ...] = ()
    """The parts that have a bias in every GGUF file."""
    optional_biases: tuple[str, ...] = ()
    window_period: int | None = None
    """By default, the last of every so many layers has global attention, and the others a sliding window."""
    local_rope_base: float | None = None
    """Set if the sliding-window (local) layers have their own RoPE base, which is never scaled."""
    scales_embedding: bool = False
    norm_offset: float = 0.0
    """transformers adds this to the weights of norms at run time. In GGUF files it is already added."""
    in_file: Mapping[str, str] = field(default_factory=dict)
    """The parts that GGUF files call by another name."""

    @property
    def has_experts(self) -> bool:
        return "ffn_gate_inp" in self.parts


ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("llama", _LLAMA, interleaved=True, optional_biases=(*ATTENTION, *DENSE)),
        Architecture("qwen2", _LLAMA, biases=QKV),
        Architecture("qwen3", _QWEN3),
        Architecture(
            "gemma3",
            _GEMMA3,
            "geglu",
            window_period=6,
            local_rope_base=1e4,
            scales_embedding=True,
            norm_offset=1.0,
        ),
        Architecture(
            "gpt-oss",
            _GPT_OSS,
            "swiglu_oai",
            biases=(*ATTENTION, *EXPERTS),
            window_period=2,
            in_file={"ffn_norm": "post_attention_norm"},
        ),
    )
}


def part_of(name: str) -> str:
    """ "attn_q" for "blk.0.attn_q.weight", and "output" for "output.weight"."""
    match = _IN_LAYER.fullmatch(name)
    return match[2] if match else name.partition(".")[0]


def gguf_name(architecture: str, name: str) -> str:
    """What GGUF files call one of our tensors."""
    part = part_of(name)
    return name.replace(part, ARCHITECTURES[architecture].in_file.get(part, part), 1)


def transformers_name(architecture: str, name: str) -> str:
    """ "model.layers.0.self_attn.q_proj" for "blk.0.attn_q". An ending such as ".weight" is carried over."""
    if match := _IN_LAYER.fullmatch(name):
        return f"model.layers.{match[1]}.{ARCHITECTURES[architecture].parts[match[2]]}{match[3]}"
    return name.replace(part_of(name), _OUTER[part_of(name)], 1)


def text_model_name(name: str) -> str:
    """A name in a multimodal checkpoint, as the text model alone would have it."""
    return re.sub(r"^model\.language_model\.", "model.", name.removeprefix("language_model."))


def is_of_images(name: str) -> bool:
    """Whether a tensor of a multimodal checkpoint, or of its adapter, lies outside the text model."""
    return not {"vision_tower", "multi_modal_projector"}.isdisjoint(name.split("."))


def is_interleaved(architecture: str, name: str) -> bool:
    """Whether the rows of this projection are in another order than transformers has them."""
    return ARCHITECTURES[architecture].interleaved and part_of(name) in ("attn_q", "attn_k")


def interleave_rows(rows: Array, head_size: int) -> Array:
    """From transformers' order to GGUF's: the two halves of each head's rows are interleaved."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def deinterleave_rows(rows: Array, head_size: int) -> Array:
    return rows.reshape(-1, head_size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
