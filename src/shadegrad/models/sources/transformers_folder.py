"""A folder that transformers saved, with its tensors brought to GGUF's names and layout."""

import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import DTYPES, F32, FLOATS, RAW8, Array, DType
from shadegrad.core.errors import ModelError
from shadegrad.core.view import Shape
from shadegrad.models import architectures as names
from shadegrad.models.formats.safetensors_reader import INDEX, SINGLE, read_safetensors, shard_names
from shadegrad.models.formats.tensors import Stored, Tensors, check_tensors
from shadegrad.models.sources.hyperparameters import Hyperparameters
from shadegrad.models.sources.transformers_config import read_config
from shadegrad.models.vocabulary.read_folder import FILES as TOKENIZER_FILES

CONFIG = "config.json"
MXFP4 = DTYPES["mxfp4"]
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TEXT_MODEL = ("model.embed_tokens.", "model.layers.", "model.norm.", "lm_head.")
_BUFFER = re.compile(r"\.rotary_emb\.|\.(k|v|kv)_scale$|\._extra_state$")
_PICKLED = "has its weights as a pickle ({}), which could run code; convert them to safetensors"
_INSTEAD = {
    "adapter_config.json": "is an adapter, not a model; give the model that it was trained on",
    "*.gguf": "holds GGUF files, such as {}; give the path of one on this machine",
    "pytorch_model*.bin": _PICKLED,
    "*.pt*": _PICKLED,
}


class _Recipe(NamedTuple):
    """How one of our tensors is made."""

    inputs: dict[str, Shape]
    make: Callable[..., Array] = np.asarray
    dtype: DType | None = None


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


def _is_weight(name: str) -> bool:
    """Not so are other heads and towers, and buffers that transformers leaves unread."""
    return names.text_model_name(name).startswith(_TEXT_MODEL) and not _BUFFER.search(name)


def _repack_mxfp4(rows: slice, blocks: Array, scales: Array) -> Array:
    """A byte of the checkpoint holds neighbours, and one of ggml's the elements j and j + 16."""
    blocks, scales = blocks[:, rows], scales[:, rows]
    packed = np.empty((*scales.shape, MXFP4.block_bytes), np.uint8)
    packed[..., 0] = scales
    for expert, codes in zip(packed, blocks, strict=True):
        first, second = codes[..., :8], codes[..., 8:]
        expert[..., 1::2] = first & 0x0F | second << 4
        expert[..., 2::2] = first >> 4 | second & 0xF0
    return packed.reshape(*scales.shape[:2], -1)


def _expert_recipe(name: str, theirs: str, shape: Shape, found: Tensors) -> _Recipe:
    """Gate and up are stored as one, with their outputs interleaved."""
    first = {"ffn_gate_exps": 0, "ffn_up_exps": 1}.get(names.part_of(name))
    rows = slice(None) if first is None else slice(first, None, 2)
    experts, outputs, stem = shape[0], shape[1] * (rows.step or 1), theirs.rpartition(".")[0]
    if name.endswith(".bias"):
        return _Recipe({f"{stem}_bias": (experts, outputs)}, lambda bias: bias[:, rows])
    if f"{stem}_blocks" in found and shape[2] % MXFP4.block == 0:
        scales = (experts, outputs, shape[2] // MXFP4.block)
        inputs = {f"{stem}_blocks": (*scales, MXFP4.block // 2), f"{stem}_scales": scales}
        return _Recipe(inputs, partial(_repack_mxfp4, rows), MXFP4)
    return _Recipe({stem: (experts, shape[2], outputs)}, lambda weight: weight.swapaxes(1, 2)[:, rows])


def _recipe(hparams: Hyperparameters, name: str, shape: Shape, found: Tensors) -> _Recipe:
    architecture, part = hparams.architecture, names.part_of(name)
    theirs = names.transformers_name(architecture.name, name)
    if part.endswith("_exps"):
        return _expert_recipe(name, theirs, shape, found)
    if part == "attn_sinks":
        return _Recipe({theirs.removesuffix(".weight"): shape})
    if names.is_interleaved(architecture.name, name):
        return _Recipe({theirs: shape}, partial(names.interleave_rows, head_size=hparams.head_size))
    if part.endswith("_norm") and architecture.norm_offset:
        return _Recipe(
            {theirs: shape}, lambda weight: weight.astype(np.float32) + architecture.norm_offset, F32
        )
    return _Recipe({theirs: shape})


def _follow(recipe: _Recipe, shape: Shape, found: Tensors, folder: Path) -> Stored:
    inputs = [found[name] for name in recipe.inputs]
    allowed = (RAW8,) if recipe.dtype == MXFP4 else FLOATS
    for name, stored in zip(recipe.inputs, inputs, strict=True):
        if stored.dtype not in allowed:
            raise ModelError(f"{folder}: {name} has the tensor type {stored.dtype}, not {', '.join(allowed)}")
    return Stored(recipe.dtype or inputs[0].dtype, shape, lambda: recipe.make(*(x.read() for x in inputs)))


def _same(a: Stored, b: Stored) -> bool:
    if a[:2] != b[:2] or len(a.shape) != 2 or 0 in a.shape:
        return False
    pieces = (np.array_split(each.read().view(np.uint8), 256) for each in (a, b))
    return all(map(np.array_equal, *pieces))


def read_folder(folder: Path) -> tuple[Hyperparameters, Tensors, tuple[Path, ...]]:
    """Also gives the files that the model is read from."""
    listing = {path.name for path in folder.iterdir()}
    check_listing(folder, listing)
    hparams, tied = read_config(folder / CONFIG)
    files = shard_names(folder / INDEX) if is_sharded(listing) else [SINGLE]
    found: dict[str, Stored] = {}
    for file in files:
        for name, stored in read_safetensors(folder / file, _is_weight).items():
            if found.setdefault(names.text_model_name(name), stored) is not stored:
                raise ModelError(f"{folder} holds the tensor {name} twice")
    if tied and _HEAD in found:
        # As in transformers, a head that differs from the embedding counts for more than the config.
        tied = _EMBEDDING not in found or _same(found[_HEAD], found[_EMBEDDING])
        if tied:
            found[_EMBEDDING] = found.pop(_HEAD)
    shapes = hparams.shapes(tied)
    recipes = {name: _recipe(hparams, name, shape, found) for name, shape in shapes.items()}
    check_tensors(
        folder, found, {name: shape for each in recipes.values() for name, shape in each.inputs.items()}
    )
    tensors = {name: _follow(recipe, shapes[name], found, folder) for name, recipe in recipes.items()}
    paths = (folder / name for name in (CONFIG, INDEX, *files, *TOKENIZER_FILES))
    return hparams, tensors, tuple(path for path in paths if path.exists())
