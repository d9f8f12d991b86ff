"""A model's hyperparameters from a GGUF file's keys, as llama.cpp reads them, and the other way round."""

from dataclasses import replace
from typing import Any

import numpy as np

from shadegrad.core.dtypes import F32
from shadegrad.core.errors import ModelError
from shadegrad.models.architectures import ARCHITECTURES, Architecture, gguf_name, part_of
from shadegrad.models.formats.gguf_reader import GgufFile
from shadegrad.models.formats.tensors import Stored, Tensors, check_tensors
from shadegrad.models.formats.values import Values
from shadegrad.models.sources.hyperparameters import (
    MAX_LAYERS,
    MAX_LENGTH,
    SWIGLU_LIMIT,
    Hyperparameters,
    RopeSettings,
    periodic_windows,
    read_betas,
    read_heads,
)

ROPE_DIVISORS = "rope_freqs.weight"
OWN_WINDOWS, OWN_LIMIT = "shadegrad.windows", "shadegrad.swiglu_limit"
OWN_ROUNDING = "shadegrad.rope.yarn_truncate"
"""Keys for what llama.cpp cannot express."""
_NOT_IMPLEMENTED = ("attention.clamp_kqv", "attention.max_alibi_bias", "rope.global.freq_base")
"""Other keys that are not read here change nothing in llama.cpp for our architectures."""
_HEAD_SIZES = ("attention.value_length", "rope.dimension_count")
_WINDOW_HEAD_SIZES = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
_PER_LAYER = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")
_GEMMA_27B_LAYERS = 62


def implied_attention_scale(architecture: str, layers: int, width: int, heads: int, head_size: int) -> float:
    """No key holds it: llama.cpp knows the one model that differs by its depth."""
    largest_gemma = architecture == "gemma3" and layers == _GEMMA_27B_LAYERS
    return float((max(width // heads, 1) if largest_gemma else head_size) ** -0.5)


def _rope(keys: Values, context: int, divisors: tuple[float, ...], round_ends: bool) -> RopeSettings:
    scaling = keys.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    factor_key = "rope.scaling.factor" if keys.get("rope.scaling.factor") else "rope.scale_linear"
    factor = keys.number(factor_key) if keys.get(factor_key) and scaling != "none" else 1.0
    rope = RopeSettings(
        keys.number("rope.freq_base", 1e4, 2),
        "linear" if factor != 1 else "none",
        factor,
        gain=keys.number("rope.scaling.attn_factor", 1.0),
        divisors=divisors,
    )
    if scaling != "yarn":
        return rope
    if factor < 1:
        keys.refuse(factor_key, "YaRN needs at least 1")
    original = keys.whole("rope.scaling.original_context_length", 0, MAX_LENGTH, 0) or context
    betas = read_betas(keys, "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow")
    return replace(rope, scaling="yarn", original_context=original, betas=betas, round_ends=round_ends)


def _architecture_keys(fields: dict[str, Any], prefix: str, file: object) -> Values:
    """The architecture's keys. A size may be given for each layer, which is one size if all agree."""
    keys = {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}
    for key in _PER_LAYER:
        if isinstance(sizes := keys.get(key), list) and len(set(sizes)) == 1:
            keys[key] = sizes[0]
    return Values(keys, file, prefix)


def _divisors(stored: Stored | None, head_size: int, file: object) -> tuple[float, ...]:
    if stored is None:
        return ()
    if stored[:2] != (F32, (head_size // 2,)) or not np.all((stored.read() > 0) & np.isfinite(stored.read())):
        raise ModelError(f"{file}: {ROPE_DIVISORS} must hold {head_size // 2} positive f32 numbers")
    return tuple(stored.read().tolist())


def _per_layer(values: Values, key: str, layers: int) -> tuple[int, ...]:
    items = values.get(key)
    if not isinstance(items, list) or len(items) != layers:
        values.refuse(key, f"it must have an entry for each of the {layers} layers")
    if not all(isinstance(each, int) and 0 <= each <= MAX_LENGTH for each in items):
        values.refuse(key, f"its entries must be whole numbers from 0 to {MAX_LENGTH:,}")
    return tuple(items)


def _windows(keys: Values, architecture: Architecture, layers: int) -> tuple[int, ...]:
    if architecture.window_period is None:
        return (0,) * layers
    window = keys.whole("attention.sliding_window", None if architecture.has_experts else 0, MAX_LENGTH, 0)
    pattern = "attention.sliding_window_pattern"
    if isinstance(keys.get(pattern), list):
        return tuple(window if each else 0 for each in _per_layer(keys, pattern, layers))
    return periodic_windows(layers, window, keys.whole(pattern, architecture.window_period, least=0))


def read_hyperparameters(fields: dict[str, Any], tensors: Tensors, file: object) -> Hyperparameters:
    header = Values(fields, file)
    if header.get("general.type") == "adapter":
        raise ModelError(f"{file} is an adapter, not a model; give the model that it was trained on")
    architecture = ARCHITECTURES[header.choice("general.architecture", ARCHITECTURES)]
    keys = _architecture_keys(fields, architecture.name + ".", file)
    keys.refuse_set(_NOT_IMPLEMENTED if architecture.has_experts else (*_NOT_IMPLEMENTED, "expert_count"))
    if architecture.has_experts:
        keys.choice("expert_group_count", (0, 1), 0)
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{file} lacks the tensor token_embd.weight")
    layers, width = keys.whole("block_count", most=MAX_LAYERS), keys.whole("embedding_length")
    context = keys.whole("context_length", most=MAX_LENGTH)
    heads, kv_heads, head_size = read_heads(
        keys, width, "attention.head_count", "attention.head_count_kv", "attention.key_length"
    )
    for key in _HEAD_SIZES + _WINDOW_HEAD_SIZES * bool(architecture.window_period):
        keys.choice(key, (head_size,), head_size)
    keys.choice("attention.causal", (True,), True)
    divisors = tensors.get(ROPE_DIVISORS) if architecture.name == "llama" else None
    rope = window_rope = _rope(
        keys, context, _divisors(divisors, head_size, file), header.flag(OWN_ROUNDING, True)
    )
    if architecture.local_rope_base:
        window_rope = RopeSettings(architecture.local_rope_base, gain=rope.gain)
    if architecture.window_period:
        window_rope = replace(window_rope, base=keys.number("rope.freq_base_swa", window_rope.base, 2))
    windows = _windows(keys, architecture, layers)
    experts = keys.whole("expert_count") if architecture.has_experts else 0
    biased = {part_of(name) for name in tensors if name.endswith(".bias")}
    return Hyperparameters(
        architecture=architecture,
        vocabulary=tensors["token_embd.weight"].shape[0],
        width=width,
        hidden=keys.whole("expert_feed_forward_length" if experts else "feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        norm_eps=keys.number("attention.layer_norm_rms_epsilon", least=0),
        attention_scale=implied_attention_scale(architecture.name, layers, width, heads, head_size),
        windows=_per_layer(header, OWN_WINDOWS, layers) if OWN_WINDOWS in fields else windows,
        rope=rope,
        window_rope=window_rope,
        biases=frozenset(architecture.biases) | biased.intersection(architecture.optional_biases),
        experts=experts,
        experts_used=keys.whole("expert_used_count", most=experts) if experts else 0,
        activation_limit=header.number(OWN_LIMIT, SWIGLU_LIMIT),
        logit_softcap=keys.number("final_logit_softcapping", 0.0, 0)
        if architecture.name == "gemma3"
        else 0.0,
    )


def read_model(file: GgufFile, name: object) -> tuple[Hyperparameters, Tensors]:
    hparams = read_hyperparameters(file.values, file.tensors, name)
    shapes = hparams.shapes(tied="output.weight" not in file.tensors and not hparams.experts)
    names = {ours: gguf_name(hparams.architecture.name, ours) for ours in shapes}
    weights = dict(file.tensors)
    if hparams.rope.divisors:
        del weights[ROPE_DIVISORS]
    check_tensors(name, weights, {names[ours]: shape for ours, shape in shapes.items()})
    return hparams, {ours: weights[theirs] for ours, theirs in names.items()}


def hyperparameter_keys(hparams: Hyperparameters) -> dict[str, Any]:
    """As many of them as llama.cpp has keys for."""
    architecture, rope, layers = hparams.architecture, hparams.rope, len(hparams.windows)
    keys: dict[str, Any] = {
        "block_count": layers,
        "context_length": hparams.context,
        "embedding_length": hparams.width,
        "feed_forward_length": hparams.hidden,
        "vocab_size": hparams.vocabulary,
        "attention.head_count": hparams.heads,
        "attention.head_count_kv": hparams.kv_heads,
        "attention.key_length": hparams.head_size,
        "attention.value_length": hparams.head_size,
        "attention.layer_norm_rms_epsilon": hparams.norm_eps,
        "rope.dimension_count": hparams.head_size,
        "rope.freq_base": rope.base,
    }
    if rope.scaling != "none":
        keys |= {"rope.scaling.type": rope.scaling, "rope.scaling.factor": rope.factor}
    if rope.scaling == "yarn":
        keys["rope.scaling.original_context_length"] = rope.original_context
        keys["rope.scaling.yarn_beta_fast"], keys["rope.scaling.yarn_beta_slow"] = rope.betas
    if rope.gain != 1:
        keys["rope.scaling.attn_factor"] = rope.gain
    if architecture.window_period:
        window = keys["attention.sliding_window"] = max(hparams.windows) or hparams.context
        keys["rope.freq_base_swa"] = hparams.window_rope.base
        if hparams.windows != periodic_windows(layers, window, architecture.window_period):
            period = hparams.windows.index(0) + 1 if 0 in hparams.windows else 0
            keys["attention.sliding_window_pattern"] = period
    if hparams.experts:
        keys["expert_count"], keys["expert_used_count"] = hparams.experts, hparams.experts_used
        keys["expert_feed_forward_length"] = hparams.hidden
    if hparams.logit_softcap:
        keys["final_logit_softcapping"] = hparams.logit_softcap
    prefixed = {f"{architecture.name}.{key}": value for key, value in keys.items()}
    return {"general.architecture": architecture.name} | prefixed
