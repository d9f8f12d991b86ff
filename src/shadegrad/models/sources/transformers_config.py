"""A model's hyperparameters from config.json, read as transformers 4 and 5 write it.

A key that transformers does not read for a model is ignored here too, whatever it says.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

from shadegrad.models.architectures import ARCHITECTURES, ATTENTION, DENSE
from shadegrad.models.formats.disk import read_json
from shadegrad.models.formats.safetensors_reader import INDEX, SINGLE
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
from shadegrad.ops.frequencies import llama3_frequencies, rope_frequencies


class _ModelType(NamedTuple):
    architecture: str
    defaults: dict[str, Any]
    """What transformers assumes for a key that is left out."""


_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
# The multimodal checkpoints leave out even sizes.
_GEMMA3 = _ModelType(
    "gemma3",
    {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
)
_GPT_OSS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_local_experts": 128,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "num_experts_per_tok": 4,
    "attention_bias": True,
}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_MODEL_TYPES = {
    "llama": _ModelType("llama", _LLAMA),
    "mistral": _ModelType("llama", _MISTRAL),
    "qwen2": _ModelType("qwen2", _QWEN),
    "qwen3": _ModelType("qwen3", _QWEN | {"head_dim": 128}),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gpt_oss": _ModelType("gpt-oss", _GPT_OSS),
}
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"


def _yarn(given: Values, base: float, original: int, context: int) -> RopeSettings:
    factor = given.number("factor", context / original, 1)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

    above, below = given.number("mscale", 0, 0), given.number("mscale_all_dim", 0, 0)
    wanted = given.number("attention_factor", gain(above) / gain(below) if above and below else gain(1))
    betas = read_betas(given, "beta_fast", "beta_slow")
    return RopeSettings(base, "yarn", factor, original, betas, given.flag("truncate", True), wanted / gain(1))


def _rope(given: Values, base: float, head_size: int, context: int) -> RopeSettings:
    key = "rope_type" if given.get("rope_type") else "type"
    kind = given.choice(key, ("default", "linear", "llama3", "yarn"), "default")
    base = given.number("rope_theta", base, 2)
    given.choice("partial_rotary_factor", (1,), 1)
    if kind == "default" or (kind == "linear" and given.number("factor") == 1):
        return RopeSettings(base)
    if kind == "linear":
        return RopeSettings(base, "linear", given.number("factor"))
    original = given.whole(_ORIGINAL, context, MAX_LENGTH)
    if kind == "yarn":
        return _yarn(given, base, original, context)
    low = given.number("low_freq_factor")
    scaled = llama3_frequencies(
        head_size,
        base,
        factor=given.number("factor", least=1),
        low_frequency_factor=low,
        high_frequency_factor=given.number("high_freq_factor", least=low),
        original_context=original,
    )
    return RopeSettings(base, divisors=tuple((rope_frequencies(head_size, base) / scaled).tolist()))


def _ropes(config: Values, architecture: str, head_size: int, context: int) -> list[RopeSettings]:
    """For layers without a window, and for those with one."""
    base, old = config.number("rope_theta", 1e4, 2), config.section("rope_scaling")
    new = config.section("rope_parameters")
    if local_base := ARCHITECTURES[architecture].local_rope_base:
        full, sliding = new.section(_FULL), new.section(_SLIDING)
        full = Values({**full.values, **old.values}, old.file, old.prefix) if old.values else full
        local_base = config.number("rope_local_base_freq", local_base, 2)
        return [_rope(full, base, head_size, context), _rope(sliding, local_base, head_size, context)]
    given = old if old.values else new
    given.refuse_set((_FULL, _SLIDING))
    if architecture == "gpt-oss" and config.get("rope_parameters") is None and not given.values:
        given = Values(_GPT_OSS_ROPE, config.file)
    if original := config.get(_ORIGINAL):
        given = Values({**given.values, _ORIGINAL: original}, given.file, given.prefix)
    return [_rope(given, base, head_size, context)] * 2


def _windows(config: Values, model_type: str, layers: int) -> tuple[int, ...]:
    architecture = ARCHITECTURES[_MODEL_TYPES[model_type].architecture]
    switchable = model_type.startswith("qwen")
    has_window = config.flag("use_sliding_window") if switchable else model_type != "llama"
    window = config.whole("sliding_window", 0, MAX_LENGTH, 0) if has_window else 0
    if (kinds := config.get("layer_types")) is not None:
        # Llama sees everything, whatever its layers are called.
        allowed = (_FULL, _SLIDING) if window or model_type == "llama" else (_FULL,)
        if not isinstance(kinds, list) or len(kinds) != layers or any(each not in allowed for each in kinds):
            config.refuse(
                "layer_types", f"it must give {' or '.join(allowed)} for each of the {layers} layers"
            )
        return tuple(window if kind == _SLIDING else 0 for kind in kinds)
    if period := architecture.window_period:
        settable = architecture.name == "gemma3"
        return periodic_windows(
            layers, window, config.whole("sliding_window_pattern", period) if settable else period
        )
    first = config.whole("max_window_layers", least=0) if switchable and window else 0
    return tuple(window if index >= first else 0 for index in range(layers))


def _refuse_unsupported(config: Values, architecture: str) -> None:
    """What applies to a multimodal checkpoint as a whole, as well as to its text model."""
    if config.get("quantization_config"):
        quantization = config.section("quantization_config")
        if architecture != "gpt-oss" or quantization.get("quant_method") != "mxfp4":
            quantization.refuse("quant_method", "give the model's float weights, or a GGUF file of it")
    if config.section("auto_map").get("AutoModelForCausalLM"):
        config.refuse(
            "auto_map",
            "the model has its own Python code, which shadegrad never runs; "
            f"if that computes a plain {architecture}, remove the key",
        )
    config.choice("is_causal", (True,), True)
    config.choice("transformers_weights", (SINGLE, INDEX), SINGLE)


def _refuse_other_maths(config: Values, architecture: str) -> None:
    config.refuse_set(("per_layer_config",))
    config.choice("partial_rotary_factor", (1,), 1)
    if architecture == "gemma3":
        config.choice("hidden_activation", _TANH_GELUS, _TANH_GELUS[0])
        config.refuse_set(("use_bidirectional_attention",))
    elif architecture == "gpt-oss":
        config.choice("swiglu_alpha", (1.702,), 1.702)
    else:
        config.choice("hidden_act", ("silu", "swish"), "silu")


def read_config(path: Path) -> tuple[Hyperparameters, bool]:
    """Also gives whether the head is tied to the embedding."""
    outer = Values(read_json(path), path)
    model_type = outer.choice("model_type", _MODEL_TYPES)
    name, defaults = _MODEL_TYPES[model_type]
    inner = outer.section("text_config") if model_type == "gemma3" else outer
    config, architecture = Values({**defaults, **inner.values}, path, inner.prefix), ARCHITECTURES[name]
    for each in (outer, config):
        _refuse_unsupported(each, name)
    _refuse_other_maths(config, name)
    width, context = config.whole("hidden_size"), config.whole("max_position_embeddings", most=MAX_LENGTH)
    heads, kv_heads, head_size = read_heads(
        config, width, "num_attention_heads", "num_key_value_heads", "head_dim"
    )
    rope, window_rope = _ropes(config, name, head_size, context)
    biases = set(architecture.biases)
    if model_type not in ("qwen2", "mistral"):
        biases = biases.union(ATTENTION) if config.flag("attention_bias") else biases.difference(ATTENTION)
    if model_type == "llama" and config.flag("mlp_bias"):
        biases.update(DENSE)
    experts_key = "num_experts" if config.get("num_experts") else "num_local_experts"
    experts = config.whole(experts_key) if architecture.has_experts else 0
    hparams = Hyperparameters(
        architecture=architecture,
        vocabulary=config.whole("vocab_size"),
        width=width,
        hidden=config.whole("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        norm_eps=config.number("rms_norm_eps", 1e-6, 0),
        attention_scale=(config.number("query_pre_attn_scalar") if name == "gemma3" else head_size) ** -0.5,
        windows=_windows(config, model_type, config.whole("num_hidden_layers", most=MAX_LAYERS)),
        rope=rope,
        window_rope=window_rope,
        biases=frozenset(biases),
        experts=experts,
        experts_used=config.whole("num_experts_per_tok", most=experts) if experts else 0,
        activation_limit=config.number("swiglu_limit", SWIGLU_LIMIT) if experts else SWIGLU_LIMIT,
        logit_softcap=config.number("final_logit_softcapping", 0, 0) if name == "gemma3" else 0.0,
    )
    return hparams, outer.flag("tie_word_embeddings", defaults.get("tie_word_embeddings", False))
