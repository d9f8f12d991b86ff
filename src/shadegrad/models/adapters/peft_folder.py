"""Adapters as PEFT saves them: a config, and matrices for transformers' tensors, in their layout."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ModelError
from shadegrad.core.files import replacing
from shadegrad.core.view import Shape
from shadegrad.models.adapters.fitting import Matrices
from shadegrad.models.adapters.lora import EMBEDDING, HEAD, LoraWeights
from shadegrad.models.adapters.low_rank import Place, Update, join, split, stack
from shadegrad.models.adapters.peft_config import CONFIG, PeftConfig, Target, describe
from shadegrad.models.adapters.projections import ROUTER, projections
from shadegrad.models.adapters.saved_base import check_copy
from shadegrad.models.adapters.token_rows import is_tied, token_matrix
from shadegrad.models.families import names
from shadegrad.models.formats.disk import read_json
from shadegrad.models.formats.safetensors_reader import read_safetensors
from shadegrad.models.formats.safetensors_writer import safetensors_bytes
from shadegrad.models.formats.tensors import Stored
from shadegrad.models.formats.values import Values
from shadegrad.models.sources import origin
from shadegrad.models.sources.opening import Source
from shadegrad.models.sources.transformers_folder import CONFIG as MODEL_CONFIG

WEIGHTS, PICKLE = "adapter_model.safetensors", "adapter_model.bin"
FILES = (CONFIG, WEIGHTS, PICKLE)
_PREFIX = "base_model.model."
_TABLE, _LM_HEAD = (names.OUTER_PARTS[each].rpartition(".")[2] for each in (EMBEDDING, HEAD))


class _Weight(NamedTuple):
    """One of transformers' tensors, and where our projections lie in it."""

    module: str
    attribute: str
    shape: Shape
    """[out, in], after any axis of experts, even if it is stored `transposed`."""
    transposed: bool
    places: dict[str, Place]

    @property
    def name(self) -> str:
        return f"{self.module}.{self.attribute}"

    @property
    def is_experts(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_parameter(self) -> bool:
        """Whether PEFT reaches it by `target_parameters`, as its module is no Linear."""
        return self.is_experts or names.part_of(next(iter(self.places))) == ROUTER

    @property
    def target(self) -> str:
        return self.name if self.is_parameter else self.module


def _weights(source: Source) -> list[_Weight]:
    weights: dict[str, _Weight] = {}
    for name, (shape, layout) in projections(source).items():
        module, _, attribute = layout.name.rpartition(".")
        whole = (*shape[:-2], layout.row_count or shape[-2], shape[-1])
        weight = weights.setdefault(layout.name, _Weight(module, attribute, whole, layout.transposed, {}))
        weight.places[name] = Place(layout.rows, layout.columns)
    return list(weights.values())


def _wrappers(targeted: list[_Weight]) -> dict[str, str]:
    """The module that holds each one's matrices. PEFT wraps a module once for each of its targets in turn."""
    depths: dict[str, int] = defaultdict(int)
    wrappers = {}
    for weight in reversed(targeted):
        wrappers[weight.name] = weight.module + ".base_layer" * depths[weight.module]
        depths[weight.module] += 1
    return wrappers


def files_of(adapter: Path) -> list[Path]:
    """The folder and its files, for an adapter that is given as a PEFT folder or as any of those."""
    folder = adapter.parent if adapter.name in FILES else adapter
    return [folder, *(folder / name for name in FILES)] if folder.is_dir() else []


def is_config(path: Path) -> bool:
    try:
        return "peft_type" in read_json(path)
    except ModelError:
        return False


def is_weights(path: Path) -> bool:
    try:
        return any(".lora_" in name for name in read_safetensors(path))
    except ModelError:
        return False


def _matrix_names(module: str) -> tuple[str, str]:
    """Of our a and b. PEFT takes a lookup for a matmul with one-hot rows, so there they swap, transposed."""
    if module.endswith(_TABLE):
        return f"{_PREFIX}{module}.lora_embedding_B", f"{_PREFIX}{module}.lora_embedding_A"
    return f"{_PREFIX}{module}.lora_A.weight", f"{_PREFIX}{module}.lora_B.weight"


def _is_transposed(name: str) -> bool:
    return ".lora_embedding_" in name


def _as_saved(source: Source, saved: Collection[str]) -> tuple[list[_Weight], str]:
    """The weights by the modules of the class that was trained, and what comes before its layers."""
    starts = {re.split(rf"layers\.|{_TABLE}", name.removeprefix(_PREFIX))[0] for name in saved}
    prefix = min((each for each in starts if names.text_model_name(each) == "model."), default="model.")
    # In transformers 4, a multimodal model held the head inside its text model.
    nested = f"language_model.{_LM_HEAD}"
    head = nested if any(name.startswith(_PREFIX + nested) for name in saved) else _LM_HEAD
    weights = [
        each._replace(module=head if HEAD in each.places else each.module.replace("model.", prefix, 1))
        for each in _weights(source)
    ]
    return weights, prefix


def _without_copies(found: Mapping[str, Stored], weights: list[_Weight], source: Source) -> dict[str, Stored]:
    """PEFT saves the embedding and the head whole if either is a target, or if it is asked to."""
    left = dict(found)
    for weight in weights:
        for part in weight.places.keys() & {EMBEDDING, HEAD}:
            for name in (f"{_PREFIX}{weight.module}{wrapped}.weight" for wrapped in ("", ".base_layer")):
                if name in left:
                    check_copy(name, left.pop(name), token_matrix(source, part))
    return left


def _are_swapped(config: PeftConfig, matrices: Matrices, experts: list[tuple[_Weight, str]]) -> bool:
    """Whether a is on the side of the experts' outputs. Shapes show it, unless all are square."""
    for weight, wrapper in experts:
        _, rows, cols = weight.shape
        if rows != cols and (shape := matrices.shape_of_a(wrapper)):
            return shape[-1] == rows
    return any(config.swaps_experts(weight.transposed) for weight, _ in experts)


def _take_stacked(
    config: PeftConfig, matrices: Matrices, weight: _Weight, wrapper: str, swapped: bool
) -> Update | None:
    """a is [experts * rank, in], and b [out, rank * experts]."""
    count, *sides = weight.shape
    rows, cols = sides[::-1] if swapped else sides

    def alpha(all_ranks: int) -> float:
        if all_ranks % count:
            raise ModelError(f"{wrapper} has {all_ranks} ranks in all, but the base has {count} experts")
        return config.alpha(weight.name, all_ranks // count)

    if not (flat := matrices.take(wrapper, (rows, cols), alpha)):
        return None
    a, b = flat.a.reshape(count, -1, cols), flat.b.reshape(rows, -1, count).transpose(2, 0, 1)
    return Update(*((b.swapaxes(1, 2), a.swapaxes(1, 2)) if swapped else (a, b)), flat.alpha)


def _take_one_by_one(config: PeftConfig, matrices: Matrices, weight: _Weight) -> Update | None:
    """transformers 4 had a Linear for each projection of each expert."""
    count, rows, cols = weight.shape
    linears = ("gate_proj", "up_proj") if weight.attribute == "gate_up_proj" else (weight.attribute,)
    height, parts = rows // len(linears), []
    for at, linear in enumerate(linears):
        experts = {}
        for index in range(count):
            module = f"{weight.module}.{index}.{linear}"
            if update := matrices.take(module, (height, cols), partial(config.alpha, module)):
                experts[index] = update
        if experts:
            parts.append((stack(experts, count), Place(slice(at * height, (at + 1) * height))))
    return join(parts, rows) if parts else None


def read_peft(folder: Path, source: Source) -> LoraWeights:
    if not (folder / CONFIG).exists():
        if (folder / MODEL_CONFIG).exists():
            raise ModelError("it is a model, not an adapter")
        hint = next((f"; give the path of {each.name} instead" for each in sorted(folder.glob("*.gguf"))), "")
        raise ModelError(f"{folder} has no {CONFIG}{hint}")
    config = PeftConfig(Values(read_json(folder / CONFIG), CONFIG))
    if (folder / PICKLE).exists() and not (folder / WEIGHTS).exists():
        raise ModelError(f"{PICKLE} is a pickle, which could run code; save the adapter as safetensors")
    found = read_safetensors(folder / WEIGHTS, lambda name: not names.is_of_images(name))
    weights, prefix = _as_saved(source, found)
    found = _without_copies(found, weights, source)
    matrices = Matrices(found, _matrix_names, set(filter(_is_transposed, found)))
    unused = map(source.hparams.transformers_name, source.hparams.unused_tensors())
    matrices.drop(name.removesuffix(".weight").replace("model.", prefix, 1) for name in unused)
    wrappers = _wrappers([each for each in weights if config.targets_parameter(each.name)])
    stacked = [(each, wrappers[each.name]) for each in weights if each.is_experts and each.name in wrappers]
    swapped = _are_swapped(config, matrices, stacked)
    updates: dict[str, Update] = {}
    for weight in weights:
        wrapper = wrappers.get(weight.name)
        if weight.is_experts:
            update = _take_stacked(config, matrices, weight, wrapper, swapped) if wrapper else None
            update = update or _take_one_by_one(config, matrices, weight)
        else:
            target = weight.name if wrapper else weight.module
            update = matrices.take(weight.module, weight.shape, partial(config.alpha, target))
        if update:
            updates |= split(update, weight.places)
    for weight in weights:
        if weight.is_experts and matrices.shape_of_a(weight.module):
            raise ModelError(f"{weight.module} has matrices, but {CONFIG} lacks them in target_parameters")
    if config.ties_head and is_tied(source) and EMBEDDING in updates:
        updates.setdefault(HEAD, updates[EMBEDDING])
    return matrices.finish(updates, source)


def _is_multimodal(source: Source) -> bool:
    folder = source.folder
    return "text_config" in read_json(folder / MODEL_CONFIG) if folder else source.hparams.is_multimodal


def write_peft(lora: LoraWeights, source: Source, folder: Path, metadata: Mapping[str, str]) -> None:
    weights, multimodal, targets = _weights(source), _is_multimodal(source), {}
    prefix = source.hparams.multimodal_prefix if multimodal else "model."
    tensors: dict[str, Array] = {}
    adapted = [each for each in weights if not lora.matrices.keys().isdisjoint(each.places)]
    wrappers = _wrappers(adapted)
    for weight in adapted:
        places = weight.places.items()
        parts = [(Update(*lora.matrices[x], lora.alpha), place) for x, place in places if x in lora.matrices]
        a, b, alpha = update = join(parts, weight.shape[-2])
        targets[weight.target] = Target(update.rank, alpha, weight.is_parameter)
        if weight.is_experts:
            a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        keys = _matrix_names(wrappers[weight.name].replace("model.", prefix, 1))
        for key, values in zip(keys, (a, b), strict=True):
            tensors[key] = np.ascontiguousarray(values.T if _is_transposed(key) else values, np.float32)
    described = describe(targets, [each.target for each in weights], prefix if multimodal else None)
    described |= origin.peft_base(source)
    text = json.dumps(described, indent=2).encode() + b"\n"
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / CONFIG) as config, replacing(folder / WEIGHTS) as matrices:
        for file, data in (
            (config, text),
            (matrices, safetensors_bytes(tensors, {"format": "pt", **metadata})),
        ):
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        # A crash between the two renames must not leave new matrices beside an old alpha.
        if (folder / CONFIG).exists() and (folder / CONFIG).read_bytes() != text:
            (folder / CONFIG).resolve().unlink()
