"""Checkpoints: one safetensors file with all that a run needs to go on bit for bit."""

import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shadegrad.core.errors import ModelError
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.formats import checkpoint_file
from shadegrad.train.history import History
from shadegrad.train.ranks import Ranks

_NAME = re.compile(r"(?P<run>[0-9a-f]{8})-step-(?P<step>\d+)\.safetensors")
_PARTS = ("weights", "exp_avg", "exp_avg_sq")


class Checkpoint(NamedTuple):
    run: Mapping[str, Any]
    """What makes a run the same run: its settings, the seed among them, and digests of its inputs."""
    step: int
    """Steps done. The order of the data follows from the seed, so this is the position in it too."""
    weights: LoraWeights
    exp_avg: LoraWeights
    exp_avg_sq: LoraWeights
    history: History


def _run_id(run: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()[:8]


def _listed(folder: Path) -> list[tuple[str, int, Path]]:
    """The run, step and path of each checkpoint, the highest step first."""
    names = [(_NAME.fullmatch(path.name), path) for path in folder.glob("*.safetensors")]
    found = [(name["run"], int(name["step"]), path) for name, path in names if name]
    return sorted(found, key=lambda each: -each[1])


def save(checkpoint: Checkpoint, folder: Path) -> Path:
    """Then removes the run's earlier checkpoints, all but the latest."""
    arrays = {f"history.{name}": column for name, column in checkpoint.history.columns().items()}
    for part in _PARTS:
        for name, (a, b) in getattr(checkpoint, part).matrices.items():
            arrays |= {f"{part}.{name}.lora_a": a, f"{part}.{name}.lora_b": b}
    state = {"run": checkpoint.run, "step": checkpoint.step, "alpha": checkpoint.weights.alpha}
    own = _run_id(checkpoint.run)
    path = folder / f"{own}-step-{checkpoint.step:06}.safetensors"
    checkpoint_file.write(path, state, arrays)
    for older in [each for run, step, each in _listed(folder) if run == own and step < checkpoint.step][1:]:
        older.unlink()
    return path


def load(path: Path) -> Checkpoint:
    state, parts = checkpoint_file.read(path)

    def matrices(part: str) -> LoraWeights:
        found = parts[part]
        names = {name.rpartition(".")[0] for name in found}
        return LoraWeights(state["alpha"], {n: (found[f"{n}.lora_a"], found[f"{n}.lora_b"]) for n in names})

    weights, exp_avg, exp_avg_sq = map(matrices, _PARTS)
    return Checkpoint(state["run"], state["step"], weights, exp_avg, exp_avg_sq, History(parts["history"]))


def find(place: Path, run: Mapping[str, Any], say: Callable[[str], None]) -> Checkpoint | None:
    """The checkpoint at a path or, in a folder, the run's latest that is whole. None if there is none."""
    if place.is_file():
        return _of_run(place, run)
    listed = _listed(place)
    # Where there are only those of other runs, the newest explains what differs.
    own = [path for name, _, path in listed if name == _run_id(run)]
    for path in own[:-1]:
        try:
            return _of_run(path, run)
        except checkpoint_file.NewerCheckpoint:
            raise
        except ModelError as error:
            say(f"{error}; trying the one before")
    last = (
        own[-1]
        if own
        else max((path for *_, path in listed), key=lambda path: path.stat().st_mtime, default=None)
    )
    return _of_run(last, run) if last else None


def shared(checkpoint: Checkpoint | None, ranks: Ranks) -> Checkpoint | None:
    """The leader's, for every rank, as they may have no disk in common."""
    if ranks.count == 1 or not ranks.any(checkpoint is not None):
        return checkpoint
    with tempfile.TemporaryDirectory() as folder:
        content = ranks.from_leader(save(checkpoint, Path(folder)).read_bytes() if checkpoint else b"")
        copy = Path(folder, "copy")
        copy.write_bytes(content)
        return load(copy)


def differences(expected: Mapping[str, Any], run: Mapping[str, Any], word: str) -> str:
    # A later release may add settings, whose defaults are what earlier runs did.
    return ", ".join(
        f"another {name.removesuffix('_digest').replace('_', ' ')}"
        if name.endswith("_digest")
        else f"{name} {value} ({word} {run.get(name)})"
        for name, value in expected.items()
        if run.get(name) != value
    )


def _of_run(path: Path, run: Mapping[str, Any]) -> Checkpoint:
    checkpoint = load(path)
    if other := differences(checkpoint.run, run, "now"):
        raise ModelError(
            f"the checkpoint {path} is from a run with {other}; repeat that run's command, "
            "or start a new run from its adapter with --lora"
        )
    return checkpoint
