"""A model's hyperparameters and weights from a GGUF file."""

from collections.abc import Mapping
from typing import Any

from shadegrad.core.errors import ModelError
from shadegrad.models.families.family import Family, Header
from shadegrad.models.families.registry import family_of_gguf
from shadegrad.models.formats.gguf_reader import GgufFile
from shadegrad.models.formats.tensors import Tensors, check_tensors
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.parameters import WEIGHT_SCALE

_PER_LAYER = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")


def read_hyperparameters(fields: Mapping[str, Any], tensors: Tensors, file: object) -> Family:
    all_keys = Values(fields, file)
    if all_keys.get("general.type") == "adapter":
        raise ModelError(f"{file} is an adapter, not a model; give the model that it was trained on")
    family = family_of_gguf(all_keys)
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{file} lacks the tensor token_embd.weight")
    prefix = family.architecture + "."
    keys = {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}
    # A size may be given for each layer, which is one size if all agree.
    for key in _PER_LAYER:
        if isinstance(sizes := keys.get(key), list) and len(set(sizes)) == 1:
            keys[key] = sizes[0]
    return family.from_gguf(Header(Values(keys, file, prefix), all_keys, tensors))


def read_model(file: GgufFile, name: object) -> tuple[Family, Tensors]:
    hparams = read_hyperparameters(file.values, file.tensors, name)
    weights = dict(hparams.file_tensors(file.tensors))
    shapes = hparams.describe().shapes(tied="output.weight" not in weights and not hparams.gguf_needs_head)
    names = {ours: hparams.gguf_name(ours) for ours in shapes}
    for ours, theirs in list(names.items()):
        stem = theirs.removesuffix(".weight")
        if not (ours.startswith("blk.") and theirs in weights and weights[theirs].dtype.quantized):
            continue
        # It calibrates activations of 4 bits, which are not used here.
        weights.pop(stem + ".input_scale", None)
        # A family that lists a tensor of this name applies it by itself.
        if stem + ".scale" in weights and stem + ".scale" not in names.values():
            scale = ours.removesuffix(".weight") + WEIGHT_SCALE
            names[scale], shapes[scale] = stem + ".scale", shapes[ours][:-2] or (1,)
    check_tensors(name, weights, {names[ours]: shape for ours, shape in shapes.items()})
    return hparams, {ours: weights[theirs] for ours, theirs in names.items()}
