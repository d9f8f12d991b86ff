"""Adapters as PEFT saves them: a config, and matrices under transformers' names and in its order of rows."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import safetensors.numpy

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ModelError
from shadegrad.core.files import replacing
from shadegrad.models.adapters.fitting import gather, projections
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.families import names
from shadegrad.models.formats.disk import read_json
from shadegrad.models.formats.safetensors_reader import read_safetensors
from shadegrad.models.formats.values import Values
from shadegrad.models.sources.opening import Source
from shadegrad.models.sources.transformers_folder import CONFIG as MODEL_CONFIG

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
FILES = (CONFIG, WEIGHTS, PICKLE)
_PREFIX = "base_model.model."
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""Other ways to initialise an adapter, such as PiSSA, change the base's weights too."""
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("exclude_modules", "layers_pattern", "layers_to_transform", "ensure_weight_tying", "lora_dropout"),
    *("corda_config", "eva_config", "loftq_config", "megatron_core", "qalora_group_size", "runtime_config"),
)
_CHOICE = re.compile(r"\((?:\?:)?|[*+?{]")
_MAX_CHOICES, _MAX_PATTERNS, _MAX_PATTERN_LENGTH = 4, 1 << 11, 1 << 10


def fits_peft(weights: LoraWeights) -> bool:
    """transformers keeps experts and their router as bare parameters, with gate and up as one."""
    return not any(names.part_of(name) in names.EXPERTS for name in weights.matrices)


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
    return f"{_PREFIX}{module}.lora_A.weight", f"{_PREFIX}{module}.lora_B.weight"


def _reordered(weights: LoraWeights, source: Source, to_peft: bool) -> LoraWeights:
    def order(ours: Array | slice) -> Array | slice:
        return np.argsort(ours) if to_peft and not isinstance(ours, slice) else ours

    matrices = {}
    for name, (a, b) in weights.matrices.items():
        layout = source.hparams.layout(f"{name}.weight", source.tensors[f"{name}.weight"].shape)
        matrices[name] = a[:, order(layout.columns)], b[order(layout.rows)]
    return LoraWeights(weights.alpha, matrices)


def _by_module(config: Values, key: str, default: float) -> Callable[[str], float]:
    """As in PEFT, the first pattern that matches the end of a module's name gives its number."""
    section, patterns = config.section(key), []
    if len(section.values) > _MAX_PATTERNS:
        config.refuse(key, f"the limit is {_MAX_PATTERNS:,} patterns")
    for pattern in section.values:
        # Matching takes exponential time in the number of choices.
        tangled = len(_CHOICE.findall(pattern)) > _MAX_CHOICES or re.search(r"\)[*+{]", pattern)
        if tangled or len(pattern) > _MAX_PATTERN_LENGTH:
            config.refuse(key, f"the pattern {pattern[:80]!r} is too intricate; list the modules instead")
        try:
            patterns.append((re.compile(rf"(.*\.)?({pattern})$"), section.number(pattern)))
        except (re.error, OverflowError) as error:
            config.refuse(key, f"{pattern[:80]!r} is not a regular expression: {error}")
    return lambda module: next((number for each, number in patterns if each.match(module)), default)


def _alphas(config: Values) -> Callable[[str, int], float]:
    """For a module and the rank of its matrices, PEFT's scale times that rank."""
    config.choice("peft_type", ["LORA"])
    config.choice("bias", ["none"], "none")
    config.choice("init_lora_weights", _KEEP_THE_BASE, True)
    rank_of = _by_module(config, "rank_pattern", config.whole("r", 8))
    alpha_of = _by_module(config, "alpha_pattern", config.number("lora_alpha", 8))
    stabilised, targets = config.flag("use_rslora"), config.get("target_modules")
    config.refuse_unread(_HARMLESS)

    def alpha(module: str, rank: int) -> float:
        if isinstance(targets, list) and not any(f".{module}".endswith(f".{each}") for each in targets):
            config.refuse("target_modules", f"it leaves out {module}, which has matrices")
        if rank != rank_of(module):
            raise ModelError(f"{module} has rank {rank}, but {CONFIG} says {rank_of(module):g}")
        return alpha_of(module) * (math.sqrt(rank) if stabilised else 1)

    return alpha


def read_peft(folder: Path, source: Source) -> LoraWeights:
    if not (folder / CONFIG).exists():
        if (folder / MODEL_CONFIG).exists():
            raise ModelError("it is a model, not an adapter")
        hint = next((f"; give the path of {each.name} instead" for each in sorted(folder.glob("*.gguf"))), "")
        raise ModelError(f"{folder} has no {CONFIG}{hint}")
    alpha = _alphas(Values(read_json(folder / CONFIG), CONFIG))
    if (folder / PICKLE).exists() and not (folder / WEIGHTS).exists():
        raise ModelError(f"{PICKLE} is a pickle, which could run code; save the adapter as safetensors")
    found = read_safetensors(folder / WEIGHTS, lambda name: not names.is_of_images(name))
    held = {name.removeprefix(_PREFIX).rpartition(".lora_")[0] for name in found}
    as_held = {names.text_model_name(module): module for module in sorted(held)}
    modules = {}
    for name in projections(source):
        if names.part_of(name) not in names.EXPERTS:
            module = source.hparams.transformers_name(name)
            modules[name] = as_held.get(module, module)
    matrix_names = {name: _matrix_names(module) for name, module in modules.items()}
    weights = gather(found, matrix_names, source, lambda name, rank: alpha(modules[name], rank))
    return _reordered(weights, source, to_peft=False)


def _is_multimodal(source: Source) -> bool:
    if source.folder:
        return "text_config" in read_json(source.folder / MODEL_CONFIG)
    return source.hparams.is_multimodal


def _config(weights: LoraWeights, source: Source, modules: dict[str, str], in_full: bool) -> dict[str, Any]:
    ranks = {modules[name]: len(a) for name, (a, _) in weights.matrices.items()}
    rank, short = mode(ranks.values()), {module.rpartition(".")[2] for module in ranks}
    # A short name stands for that module in every layer, an image encoder's too.
    in_full |= len(ranks) < len(short) * len(source.description.blocks)
    hub = source.address if source.folder else None
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": hub and hub.repository,
        **({"revision": hub.revision} if hub and hub.revision else {}),
        "r": rank,
        "lora_alpha": int(weights.alpha) if weights.alpha % 1 == 0 else weights.alpha,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "target_modules": sorted(ranks if in_full else short),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }


def write_peft(weights: LoraWeights, source: Source, folder: Path) -> None:
    if not fits_peft(weights):
        raise ModelError(f"{folder} cannot be written: PEFT has no such adapter for experts; use GGUF")
    multimodal, modules, tensors = _is_multimodal(source), {}, {}
    for name, pair in _reordered(weights, source, to_peft=True).matrices.items():
        module = source.hparams.transformers_name(name)
        modules[name] = module.replace("model.", "model.language_model.", 1) if multimodal else module
        for key, values in zip(_matrix_names(modules[name]), pair, strict=True):
            tensors[key] = np.ascontiguousarray(values, np.float32)
    text = json.dumps(_config(weights, source, modules, multimodal), indent=2).encode() + b"\n"
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / CONFIG) as config, replacing(folder / WEIGHTS) as matrices:
        for file, data in ((config, text), (matrices, safetensors.numpy.save(tensors, {"format": "pt"}))):
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        # A crash between the two renames must not leave new matrices beside an old alpha.
        if (folder / CONFIG).exists() and (folder / CONFIG).read_bytes() != text:
            (folder / CONFIG).resolve().unlink()
