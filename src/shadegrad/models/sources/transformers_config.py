"""A model's hyperparameters from config.json, read as transformers 4 and 5 write it."""

from pathlib import Path

from shadegrad.models.families.family import Family
from shadegrad.models.families.registry import family_of_config
from shadegrad.models.formats import fp8
from shadegrad.models.formats.disk import read_json
from shadegrad.models.formats.safetensors_reader import INDEX, SINGLE
from shadegrad.models.formats.values import Values


def _refuse_unsupported(config: Values, family: type[Family]) -> None:
    """What applies to a multimodal checkpoint as a whole, as well as to its text model."""
    if config.get("quantization_config"):
        quantization = config.section("quantization_config")
        if quantization.get("quant_method") not in (fp8.QUANT_METHOD, *family.quant_methods):
            quantization.refuse("quant_method", "give the model's float weights, or a GGUF file of it")
    config.choice("is_causal", (True,), True)
    config.choice("transformers_weights", (SINGLE, INDEX), SINGLE)


def read_config(path: Path) -> tuple[Family, bool]:
    """Also gives whether the head is tied to the embedding."""
    outer = Values(read_json(path), path)
    family, config = family_of_config(outer)
    for each in (outer, config):
        _refuse_unsupported(each, family)
    return family.from_config(config), family.is_tied(outer, config)
