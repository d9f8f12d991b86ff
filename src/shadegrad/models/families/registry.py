"""Every family, and how a file picks its own."""

from collections.abc import Collection
from difflib import get_close_matches
from importlib import import_module
from typing import NoReturn

from shadegrad.models.families.family import Family
from shadegrad.models.formats.values import Values

_CLASSES = (
    "llama.Llama",
    "llama.Mistral",
    "qwen2.Qwen2",
    "qwen3.Qwen3",
    "qwen3_moe.Qwen3Moe",
    "qwen35.Qwen35",
    "qwen35_moe.Qwen35Moe",
    "gemma3.Gemma3",
    "gemma4.Gemma4",
    "gpt_oss.GptOss",
    "granite.Granite",
    "granite.GraniteHybrid",
    "granite_moe.GraniteMoe",
    "smollm3.SmolLM3",
    "ministral3.Ministral3",
    "ministral3.Ministral",
    "phi3.Phi3",
)
"""Of several with one architecture, the first reads GGUF files."""

FAMILIES: tuple[type[Family], ...] = tuple(
    getattr(import_module(f"{__package__}.{module}"), name)
    for module, name in (each.split(".") for each in _CLASSES)
)
MODEL_TYPES = {name: family for family in FAMILIES for name in family.model_types}
WRAPPERS = {name: inner for family in FAMILIES for name, inner in family.wrappers.items()}
ARCHITECTURES = {
    family.architecture: next(each for each in FAMILIES if each.architecture == family.architecture)
    for family in FAMILIES
}


def _refuse(values: Values, key: str, supported: Collection[str], way: str = "") -> NoReturn:
    near = get_close_matches(str(values.get(key))[:80], supported, 1, 0.7)
    example = f", such as {near[0]}" if near else ""
    way = (
        way
        or f"Choose a model of one of these kinds{example}, or add a family as docs/adding-models.md shows"
    )
    values.refuse(key, f"shadegrad supports only {', '.join(supported)}. {way}")


def _refuse_own_code(config: Values, family: type[Family]) -> None:
    """Such code can change any of the arithmetic, under a `model_type` that we know."""
    classes = config.section("auto_map")
    for key in ("AutoModelForCausalLM", "AutoModelForImageTextToText"):
        # A fine-tuned model names its base's code as "owner/repo--module.Class".
        if (name := classes.get(key)) and str(name).rpartition("--")[2] != family.standard_code:
            config.refuse(
                "auto_map",
                "the model has its own Python code, which shadegrad never runs; "
                f"if that computes a plain {family.architecture}, remove the key",
            )


def family_of_config(outer: Values) -> tuple[type[Family], Values]:
    """Also gives the text model's config, with its type and its defaults filled in."""
    model_type, inner = outer.get("model_type"), outer
    if model_type in list(WRAPPERS):
        inner, allowed = outer.section("text_config"), WRAPPERS[model_type]
        # As in transformers, a wrapper of only one type does not look at what the text model calls itself.
        model_type = inner.choice("model_type", allowed, allowed[0]) if allowed[1:] else allowed[0]
    if model_type not in list(MODEL_TYPES):
        text = outer.get("text_config")
        known = isinstance(text, dict) and text.get("model_type") in list(MODEL_TYPES)
        way = "Its text model is one of these: save that alone with transformers, or give a GGUF file of it"
        _refuse(outer, "model_type", [*MODEL_TYPES, *WRAPPERS], way * known)
    family = MODEL_TYPES[model_type]
    for each in (outer, inner):
        _refuse_own_code(each, family)
    values = {**family.model_types[model_type], **inner.values, "model_type": model_type}
    config = Values(values, outer.file, inner.prefix)
    return family.variant(config), config


def family_of_gguf(keys: Values) -> type[Family]:
    if (name := keys.get("general.architecture")) not in list(ARCHITECTURES):
        way = "This file is only the encoder of images (mmproj); give the text model's file beside it"
        _refuse(keys, "general.architecture", ARCHITECTURES, way * (name == "clip"))
    return ARCHITECTURES[name]
