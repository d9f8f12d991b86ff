"""Tiny models with each kind of state, in the sizes of their families' tests, whose shaders they share."""

from model_fixtures import load_small, save_family
from safetensors.numpy import load_file, save_file

_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
_DELTA_NET |= {"linear_value_head_dim": 16, "full_attention_interval": 2, "rope_parameters": _ROPE}
KINDS = {
    "cache": ("mistral", {"sliding_window": None}),
    "ring": ("mistral", {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}),
    "recurrent": ("qwen3_5_text", _DELTA_NET),
}


def load_kind(folder, kind, **options):
    model_type, keys = KINDS[kind]
    path = save_family(folder, model_type, False, **keys) / "model.safetensors"
    # Random weights would forget within a token or two, which hides a wrong recurrent state.
    save_file({name: x - 5 * name.endswith("A_log") for name, x in load_file(path).items()}, path)
    return load_small(folder, **{"device": "vulkan", "context": 256} | options)


def finished(model, prompt, most=6, **options):
    answer = model.generate(prompt, most, **{"temperature": 0} | options)
    answer.whole = answer.text()
    return answer
