"""A folder that transformers saved, with its tensors brought to GGUF's names and layout."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

from shadegrad.core.dtypes import FLOATS, RAW8
from shadegrad.core.errors import ModelError
from shadegrad.core.view import Shape
from shadegrad.models.families.family import Family
from shadegrad.models.families.names import Recipe, text_model_name
from shadegrad.models.formats.fp8 import dequantized
from shadegrad.models.formats.safetensors_reader import INDEX, SINGLE, read_safetensors, shard_names
from shadegrad.models.formats.tensors import Stored, Tensors, check_tensors
from shadegrad.models.sources.transformers_config import read_config
from shadegrad.models.vocabulary.read_folder import FILES as TOKENIZER_FILES

CONFIG = "config.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PICKLED = "has its weights as a pickle ({}), which could run code; convert them to safetensors"
_INSTEAD = {
    "adapter_config.json": "is an adapter, not a model; give the model that it was trained on",
    "pytorch_model*.bin": _PICKLED,
    "*.pt*": _PICKLED,
}


def check_listing(model: object, files: Iterable[str]) -> None:
    """Says what a folder or a repository holds, if that is not a model in safetensors."""
    files = sorted(files)
    if CONFIG in files and (SINGLE in files or INDEX in files):
        return
    for pattern, message in _INSTEAD.items():
        for file in files:
            if fnmatch(file, pattern) and not (SINGLE in files or INDEX in files):
                raise ModelError(f"{model} {message.format(file)}")
    raise ModelError(f"{model} has no {f'{SINGLE} or {INDEX}' if CONFIG in files else CONFIG}")


def is_sharded(files: Collection[str]) -> bool:
    """As in transformers, a single file counts for more than an index, which may be from an earlier save."""
    return INDEX in files and SINGLE not in files


def _follow(recipe: Recipe, shape: Shape, found: Tensors, folder: Path) -> Stored:
    inputs = [found[name] for name in recipe.inputs]
    allowed = (RAW8,) if recipe.dtype and recipe.dtype.quantized else FLOATS
    for name, stored in zip(recipe.inputs, inputs, strict=True):
        if stored.dtype not in allowed:
            raise ModelError(f"{folder}: {name} has the tensor type {stored.dtype}, not {', '.join(allowed)}")
    return Stored(recipe.dtype or inputs[0].dtype, shape, lambda: recipe.make(*(x.read() for x in inputs)))


def _same(a: Stored, b: Stored) -> bool:
    if a[:2] != b[:2] or len(a.shape) != 2 or 0 in a.shape:
        return False
    pieces = (np.array_split(each.read().view(np.uint8), 256) for each in (a, b))
    return all(map(np.array_equal, *pieces))


def read_folder(folder: Path) -> tuple[Family, Tensors, tuple[Path, ...]]:
    """Also gives the files that the model is read from."""
    listing = {path.name for path in folder.iterdir()}
    check_listing(folder, listing)
    hparams, tied = read_config(folder / CONFIG)
    files = shard_names(folder / INDEX) if is_sharded(listing) else [SINGLE]
    found: dict[str, Stored] = {}
    for file in files:
        weights = read_safetensors(folder / file, lambda name: hparams.is_weight(text_model_name(name)))
        for name, stored in weights.items():
            if found.setdefault(text_model_name(name), stored) is not stored:
                raise ModelError(f"{folder} holds the tensor {name} twice")
    found = dict(hparams.folder_tensors(dequantized(folder, found)))
    if tied and _HEAD in found:
        # As in transformers, a head that differs from the embedding counts for more than the config.
        tied = _EMBEDDING not in found or _same(found[_HEAD], found[_EMBEDDING])
        if tied:
            found[_EMBEDDING] = found.pop(_HEAD)
    shapes = hparams.describe().shapes(tied)
    recipes = {name: hparams.recipe(name, shape, found) for name, shape in shapes.items()}
    check_tensors(
        folder, found, {name: shape for each in recipes.values() for name, shape in each.inputs.items()}
    )
    tensors = {name: _follow(recipe, shapes[name], found, folder) for name, recipe in recipes.items()}
    paths = (folder / name for name in (CONFIG, INDEX, *files, *TOKENIZER_FILES))
    return hparams, tensors, tuple(path for path in paths if path.exists())
