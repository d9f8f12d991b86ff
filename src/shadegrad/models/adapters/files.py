"""Reads and writes LoRA adapters, as the GGUF files that llama.cpp loads and as PEFT's folders."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGUFType, Keys

from shadegrad.core.dtypes import F32, Array
from shadegrad.core.errors import ModelError
from shadegrad.core.files import as_path
from shadegrad.models.adapters import peft_folder
from shadegrad.models.adapters.fitting import Matrices
from shadegrad.models.adapters.lora import EMBEDDING, LoraWeights
from shadegrad.models.adapters.low_rank import Place, Update, join, split
from shadegrad.models.adapters.projections import projections
from shadegrad.models.formats import checkpoint_file
from shadegrad.models.formats.disk import first_bytes, writing
from shadegrad.models.formats.gguf_reader import MAGIC, read_gguf
from shadegrad.models.formats.gguf_writer import as_field, write_file
from shadegrad.models.formats.tensors import Stored
from shadegrad.models.formats.values import Values
from shadegrad.models.sources.opening import Source


def read_adapter(adapter: str | os.PathLike[str], source: Source) -> LoraWeights:
    """A GGUF file, a checkpoint, or a PEFT folder or either of its files, which must fit `source`."""
    path = as_path("the adapter", adapter)
    try:
        if path.is_dir():
            return peft_folder.read_peft(path, source)
        if not first_bytes(path).startswith(MAGIC):
            if path.name in peft_folder.FILES:
                return peft_folder.read_peft(path.parent, source)
            if path.suffix == ".safetensors":
                return _read_checkpoint(path, source)
            raise ModelError(f"it is neither a GGUF file nor a PEFT folder with {peft_folder.WEIGHTS}")
        return _read_gguf(path, source)
    except (ModelError, OSError) as error:
        raise ModelError(f"the adapter {path} cannot be used with {source.name}: {error}") from None


def is_gguf_adapter(path: Path) -> bool:
    """Whether the file is an adapter in GGUF, for whichever model."""
    try:
        return bool(read_gguf(path).values.get(Keys.General.TYPE) == GGUFType.ADAPTER)
    except ModelError:
        return False


def _matrix_names(projection: str) -> tuple[str, str]:
    """Of our a and b. llama.cpp calls the one that it applies first `lora_a`, which for a lookup is our b."""
    first, second = f"{projection}.weight.lora_a", f"{projection}.weight.lora_b"
    return (second, first) if projection == EMBEDDING else (first, second)


_TRANSPOSED = _matrix_names(EMBEDDING)[:1]


def _stored(values: Array) -> Stored:
    return Stored(F32, values.shape, partial(np.ascontiguousarray, values, np.float32))


def _gather(matrices: Matrices, source: Source, alpha_of: Callable[[int], float]) -> LoraWeights:
    """The experts' gate and up may be fused in the file and apart in the base, or the other way round."""
    shapes = {name: each.shape for name, each in projections(source).items()}
    matrices.drop(name.removesuffix(".weight") for name in source.hparams.unused_tensors())
    updates: dict[str, Update] = {}
    for name, shape in shapes.items():
        if update := matrices.take(name, shape, alpha_of):
            updates[name] = update
    for down in (name for name in shapes if name.endswith(".ffn_down_exps")):
        count, width, hidden = shapes[down]
        gate, up, both = (down.replace("down", each) for each in ("gate", "up", "gate_up"))
        places = {gate: Place(slice(hidden)), up: Place(slice(hidden, None))}
        if not updates.keys().isdisjoint((gate, up, both)):
            continue
        if both in shapes:
            halves = {name: matrices.take(name, (count, hidden, width), alpha_of) for name in places}
            if parts := [(update, places[name]) for name, update in halves.items() if update]:
                updates[both] = join(parts, 2 * hidden)
        elif update := matrices.take(both, (count, 2 * hidden, width), alpha_of):
            updates |= split(update, places)
    return matrices.finish(updates, source)


def _read_checkpoint(path: Path, source: Source) -> LoraWeights:
    state, parts = checkpoint_file.read(path)
    tensors = {name: _stored(values) for name, values in parts["weights"].items()}
    matrices = Matrices(tensors, lambda name: (f"{name}.lora_a", f"{name}.lora_b"))
    return _gather(matrices, source, lambda _: float(state["alpha"]))


def _read_gguf(path: Path, source: Source) -> LoraWeights:
    file, architecture = read_gguf(path), source.hparams.architecture
    keys = Values(file.values, path.name)
    if keys.get(Keys.General.TYPE, GGUFType.MODEL) == GGUFType.MODEL:
        raise ModelError("it is a model, not an adapter")
    keys.choice(Keys.General.TYPE, [GGUFType.ADAPTER])
    keys.choice(Keys.Adapter.TYPE, ["lora"])
    if keys.get(Keys.General.ARCHITECTURE) != architecture:
        keys.refuse(Keys.General.ARCHITECTURE, f"the base's is {architecture!r}")
    keys.refuse_set(["adapter.alora.invocation_tokens"])
    alpha = keys.number(Keys.Adapter.LORA_ALPHA, 0.0, least=0)
    # Without an alpha, or with 0, llama.cpp adds b @ a as it is.
    matrices = Matrices(file.tensors, _matrix_names, _TRANSPOSED)
    return _gather(matrices, source, lambda rank: alpha or float(rank))


def write_gguf_adapter(
    weights: LoraWeights, source: Source, path: Path, metadata: Mapping[str, str] | None = None
) -> None:
    """In f32. The file appears whole or not at all."""
    tensors = {
        name: _stored(values.T if name in _TRANSPOSED else values)
        for projection, pair in weights.matrices.items()
        for name, values in zip(_matrix_names(projection), pair, strict=True)
    }
    keys = {
        Keys.General.TYPE: GGUFType.ADAPTER,
        Keys.Adapter.TYPE: "lora",
        Keys.Adapter.LORA_ALPHA: float(weights.alpha),
        **(metadata or {}),
    }
    fields, types = {key: as_field(value) for key, value in keys.items()}, dict.fromkeys(tensors, F32)
    write_file(path, source.hparams.architecture, fields, tensors, types, model="the adapter")


def write_peft_adapter(
    weights: LoraWeights, source: Source, folder: Path, metadata: Mapping[str, str] | None = None
) -> None:
    """In f32, for the model as transformers loads it."""
    with writing(folder):
        peft_folder.write_peft(weights, source, folder, metadata or {})
