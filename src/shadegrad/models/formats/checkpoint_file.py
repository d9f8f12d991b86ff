"""The container of a training checkpoint, which can also be loaded as an adapter."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ModelError
from shadegrad.core.files import replacing

FORMAT, VERSION = "shadegrad-checkpoint", 2
_STATE = {"run": dict, "step": int, "alpha": int | float}


class NewerCheckpoint(ModelError):
    """A checkpoint from a later release. It is intact, so falling back to an older one would lose work."""


def digest(arrays: Mapping[str, Array]) -> str:
    hashed = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        hashed.update(f"{name}{array.shape}".encode())
        hashed.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def _checksum(version: int, state: str, arrays: Mapping[str, Array]) -> str:
    if version == 1:
        return digest(arrays)
    return hashlib.sha256(f"{version}\n{state}\n{digest(arrays)}".encode()).hexdigest()


def write(path: Path, state: Mapping[str, Any], arrays: dict[str, Array]) -> None:
    text = json.dumps(state)
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "state": text,
        "sha256": _checksum(VERSION, text, arrays),
    }
    with replacing(path) as file:
        file.write(safetensors.numpy.save(arrays, metadata))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The file, and its state with the format's `version` added."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ModelError(f"{path} is not a checkpoint")
            if (version := int(metadata["version"])) > VERSION:
                raise NewerCheckpoint(f"{path} has format version {version}; upgrade shadegrad")
            state = json.loads(metadata["state"]) | {"version": version}
            for name, kind in _STATE.items():
                if not isinstance(state.get(name), kind):
                    raise ValueError(f"it lacks its {name}")
            yield file, state
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"the checkpoint {path} is damaged: {error}") from None


def read_state(path: Path) -> dict[str, Any]:
    """From the header alone, so the checksum is not verified."""
    with _opened(path) as (_, state):
        return state


def read(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    """The state, and the arrays by the first word of their names and then by the rest."""
    with _opened(path) as (file, state):
        arrays, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        if _checksum(state["version"], metadata["state"], arrays) != metadata["sha256"]:
            raise ValueError("its checksum is wrong")
        _check_consistent(state, arrays)
    parts: dict[str, dict[str, Array]] = {}
    for name, array in arrays.items():
        part, _, rest = name.partition(".")
        parts.setdefault(part, {})[rest] = array
    return state, parts


def _check_consistent(state: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """The checksum of version 1 leaves out the state, but much of that is recorded twice."""
    run, last = state["run"], arrays["history.step"][-1]
    if not run["starting_adapter_digest"] and state["alpha"] != run["lora_alpha"]:
        raise ValueError(f"its alpha is {state['alpha']}, but its run's lora_alpha is {run['lora_alpha']}")
    if state["step"] != last:
        raise ValueError(f"its step is {state['step']}, but its log ends at step {last:.0f}")
    for name, array in arrays.items():
        if array.dtype != (np.float64 if name.startswith("history.") else np.float32):
            raise ValueError(f"{name} has the type {array.dtype}")
