"""Checkpoints: one safetensors file with all that a run needs to go on bit for bit."""

import json
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shadegrad.core.errors import ModelError
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.formats import checkpoint_file
from shadegrad.train.identity import Identity, differences, json_digest
from shadegrad.train.ranks import Ranks
from shadegrad.train.results.best import Best, best_among
from shadegrad.train.results.history import History

_NAME = re.compile(r"(?P<run>[0-9a-f]{8})-step-(?P<step>\d+)\.safetensors")
_PARTS = ("weights", "exp_avg", "exp_avg_sq")


class Checkpoint(NamedTuple):
    run: Mapping[str, Any]
    """The facts of the run's `Identity`."""
    step: int
    """Steps done. The order of the data follows from the seed, so this is the position in it too."""
    weights: LoraWeights
    exp_avg: LoraWeights
    exp_avg_sq: LoraWeights
    history: History
    output: str | None = None
    """The run's adapter, relative to the checkpoint's folder, which other runs may share."""
    earlier_best: tuple[int, LoraWeights] | None = None
    """The step with the best held-out loss and its adapter, unless that is this step or the start."""
    version: int = checkpoint_file.VERSION

    def best(self, start: LoraWeights) -> Best | None:
        """`start` is the adapter of step 0."""
        adapters = {0: start, self.step: self.weights}
        return best_among(adapters | dict(filter(None, [self.earlier_best])), self.history)


class Entry(NamedTuple):
    """A checkpoint in a folder, as its name describes it."""

    run_id: str
    step: int
    path: Path


def run_id(run: Mapping[str, Any]) -> str:
    return json_digest(run)[:8]


def listed(folder: Path) -> list[Entry]:
    """The highest step first."""
    names = [(_NAME.fullmatch(path.name), path) for path in sorted(folder.glob("*.safetensors"))]
    found = [Entry(name["run"], int(name["step"]), path) for name, path in names if name and path.is_file()]
    return sorted(found, key=lambda each: -each.step)


def states(place: Path) -> dict[Path, dict[str, Any]]:
    """Of the checkpoint at a path or those in a folder, as far as their headers can be read."""
    found = {}
    for path in [place] if place.is_file() else [each.path for each in listed(place)]:
        with suppress(ModelError, OSError):
            found[path] = checkpoint_file.read_state(path)
    return found


def save(checkpoint: Checkpoint, folder: Path) -> Path:
    arrays = {f"history.{name}": column for name, column in checkpoint.history.columns().items()}
    parts = {part: getattr(checkpoint, part) for part in _PARTS}
    state = {
        "run": checkpoint.run,
        "step": checkpoint.step,
        "alpha": checkpoint.weights.alpha,
        "output": checkpoint.output,
    }
    if checkpoint.earlier_best:
        state["best_step"], parts["best"] = checkpoint.earlier_best
    for part, weights in parts.items():
        for name, (a, b) in weights.matrices.items():
            arrays |= {f"{part}.{name}.lora_a": a, f"{part}.{name}.lora_b": b}
    path = folder / f"{run_id(checkpoint.run)}-step-{checkpoint.step:06}.safetensors"
    checkpoint_file.write(path, state, arrays)
    return path


def load(path: Path) -> Checkpoint:
    state, parts = checkpoint_file.read(path)

    def matrices(part: str) -> LoraWeights:
        found = parts[part]
        names = {name.rpartition(".")[0] for name in found}
        return LoraWeights(state["alpha"], {n: (found[f"{n}.lora_a"], found[f"{n}.lora_b"]) for n in names})

    weights, exp_avg, exp_avg_sq = map(matrices, _PARTS)
    history, output = History(parts["history"]), state.get("output")
    best = (state["best_step"], matrices("best")) if "best" in parts else None
    return Checkpoint(
        state["run"], state["step"], weights, exp_avg, exp_avg_sq, history, output, best, state["version"]
    )


def recorded_rows(place: Path | None, ranks: Ranks) -> list[tuple[int, str]]:
    """The context and the data's digest of each of the leader's checkpoints there."""
    runs = [state["run"] for state in states(place).values()] if place and ranks.leads else []
    own = json.dumps([(run.get("context"), run.get("data_digest")) for run in runs])
    return [(context, digest) for context, digest in json.loads(ranks.from_leader(own.encode()))]


def find(place: Path, identity: Identity, say: Callable[[str], object]) -> tuple[Path, Checkpoint] | None:
    """The checkpoint at a path or, in a folder, the run's latest that is whole. None if there is none."""
    paths = [place] if place.is_file() else _candidates(place, identity)
    for path in paths[:-1]:
        try:
            return path, _of_run(path, identity)
        except checkpoint_file.NewerCheckpoint:
            raise
        except ModelError as error:
            say(f"{error}; trying the one before")
    return (paths[-1], _of_run(paths[-1], identity)) if paths else None


def _candidates(folder: Path, identity: Identity) -> list[Path]:
    """The run's checkpoints, the latest first. Where it has none, the newest explains what differs."""
    entries, own = listed(folder), run_id(identity.facts)
    # Another release gives the same run another name.
    matching = {
        path
        for path, state in states(folder).items()
        if not differences(state["run"], identity.facts_in(state["version"]), "now")
    }
    names = {own} | {each.run_id for each in entries if each.path in matching}
    ordered = sorted(entries, key=lambda each: each.run_id != own)
    newest = sorted((each.path for each in entries), key=lambda path: path.stat().st_mtime)[-1:]
    return [each.path for each in ordered if each.run_id in names] or newest


def shared(checkpoint: Checkpoint | None, ranks: Ranks) -> Checkpoint | None:
    """The leader's, for every rank, as they may have no disk in common."""
    if ranks.count == 1 or not ranks.any(checkpoint is not None):
        return checkpoint
    with tempfile.TemporaryDirectory() as folder:
        content = ranks.from_leader(save(checkpoint, Path(folder)).read_bytes() if checkpoint else b"")
        copy = Path(folder, "copy")
        copy.write_bytes(content)
        return load(copy)


def _of_run(path: Path, identity: Identity) -> Checkpoint:
    checkpoint = load(path)
    # Version 1 has no other record of a starting adapter's alpha.
    other = differences(checkpoint.run, identity.facts_in(checkpoint.version), "now") or differences(
        {"alpha": checkpoint.weights.alpha}, {"alpha": identity.start.alpha}, "now"
    )
    if other:
        if checkpoint.version == 1 and "another data" in other:
            other += (
                " (or the same, if it has what the release that wrote it misread: tools, reasoning, "
                "weights, labels or a system message that the template drops)"
            )
        raise ModelError(
            f"the checkpoint {path} is from a run with {other}; repeat that run's command, "
            "or start a new run without resuming (--lora takes the checkpoint to start from)"
        )
    return checkpoint
