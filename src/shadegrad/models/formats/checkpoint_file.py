"""The container of a training checkpoint, which can also be loaded as an adapter."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ModelError
from shadegrad.core.files import replacing

FORMAT, VERSION = "shadegrad-checkpoint", 1


class NewerCheckpoint(ModelError):
    """It is not damaged, so falling back to an older one would lose work."""


def digest(arrays: Mapping[str, Array]) -> str:
    hashed = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        hashed.update(f"{name}{array.shape}".encode())
        hashed.update(array.tobytes())
    return hashed.hexdigest()


def write(path: Path, state: Mapping[str, Any], arrays: dict[str, Array]) -> None:
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "state": json.dumps(state),
        "sha256": digest(arrays),
    }
    with replacing(path) as file:
        file.write(safetensors.numpy.save(arrays, metadata))


def read(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    """The state, and the arrays by the first word of their names and then by the rest."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ModelError(f"{path} is not a checkpoint")
            if int(metadata["version"]) > VERSION:
                raise NewerCheckpoint(f"{path} has format version {metadata['version']}; upgrade shadegrad")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if digest(arrays) != metadata["sha256"]:
            raise ValueError("its checksum is wrong")
        state = json.loads(metadata["state"])
        if missing := {"run", "step", "alpha"} - state.keys():
            raise ValueError(f"it lacks its {min(missing)}")
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ModelError(f"the checkpoint {path} is damaged: {error}") from None
    parts: dict[str, dict[str, Array]] = {}
    for name, array in arrays.items():
        part, _, rest = name.partition(".")
        parts.setdefault(part, {})[rest] = array
    return state, parts
