"""Writes a run's checkpoints and results, and moves those of an earlier run out of their way."""

import filecmp
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from shadegrad.core.errors import ModelError, TrainingError
from shadegrad.core.files import is_among, relative_name
from shadegrad.models.adapters.files import read_adapter, write_gguf_adapter, write_peft_adapter
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.adapters.training_record import training_metadata
from shadegrad.models.chat import template_text
from shadegrad.train.identity import Identity, adapter_digest
from shadegrad.train.inputs import Inputs
from shadegrad.train.results import checkpoint
from shadegrad.train.results.best import Best
from shadegrad.train.results.history import History, is_plot
from shadegrad.train.results.outputs import AdapterPaths, Outputs, real

_LABELS = {"sft": "loss (nats a token)", "dpo": "loss (nats a pair)"}


class Writer:
    """Nothing moves until the run has something to write, so one that fails early changes nothing.

    `inputs` are neither moved nor deleted: a checkpoint that a run starts from may be in its own folder.
    """

    def __init__(
        self, outputs: Outputs, identity: Identity, inputs: Inputs, say: Callable[[str], None]
    ) -> None:
        self._outputs, self._identity, self._inputs, self._say = outputs, identity, inputs.paths, say
        template = None if inputs.chat_template is None else template_text(inputs.chat_template)
        is_own = template is None or template == identity.source.load_tokenizer().chat_template
        self._metadata = training_metadata(identity.quantize, None if is_own else inputs.chat_template)
        self._output = relative_name(real(outputs.adapter), real(outputs.checkpoints))
        self._run_ids = {checkpoint.run_id(identity.facts)}
        self._own_files: set[Path] = set()
        self._owns_checkpoints = False
        self._best_tried, self._log_was_locked = 0, False
        self.best_written: int | None = None
        """The step whose adapter this process has put in the best one's place."""

    def resume(self, path: Path, saved: checkpoint.Checkpoint, latest: bool) -> None:
        """Takes over the files of the run that is resumed. `latest`: no later checkpoint is whole."""
        outputs = self._outputs
        self._run_ids.add(checkpoint.run_id(saved.run))
        own = [each.path for each in checkpoint.listed(outputs.checkpoints) if each.run_id in self._run_ids]
        self._owns_checkpoints = is_among(path, own if latest else own[:1])
        present = [path for path, files in outputs.last.formats.items() if any(map(Path.exists, files))]
        if not (self._owns_checkpoints and all(self._holds(each, saved.weights) for each in present)):
            return
        self._own_files = {each for each in outputs.files if each.exists()}
        # A run plots only at its end, so this one may be the user's own, drawn from the log.
        if not present and outputs.plot.exists() and not is_plot(outputs.plot):
            self._own_files.remove(outputs.plot)
        # After a kill, the best adapter may be of a later step, which this run need not reach again.
        best = saved.best(self._identity.start)
        for adapter, files in outputs.best.formats.items():
            if not (best and self._holds(adapter, best.weights)):
                self._own_files -= set(files)

    def _holds(self, adapter: Path, weights: LoraWeights) -> bool:
        with suppress(ModelError):
            return adapter_digest(read_adapter(adapter, self._identity.source)) == adapter_digest(weights)
        return False

    def save(
        self,
        step: int,
        weights: LoraWeights,
        exp_avg: LoraWeights,
        exp_avg_sq: LoraWeights,
        history: History,
        best: Best | None,
    ) -> Path:
        """Writes a checkpoint, then removes the run's earlier ones, all but the latest."""
        folder, facts = self._outputs.checkpoints, self._identity.facts
        self._make_room()
        folder.mkdir(parents=True, exist_ok=True)
        earlier = (best.step, best.weights) if best and 0 < best.step < step else None
        saved = checkpoint.Checkpoint(
            facts, step, weights, exp_avg, exp_avg_sq, history, self._output, earlier
        )
        path = checkpoint.save(saved, folder)
        older = [
            each for each in checkpoint.listed(folder) if each.run_id in self._run_ids and each.step < step
        ]
        # One of version 1 is no fallback, as it would let the run resume on a model that this one refuses.
        kept = [each for each in older if each.run_id == checkpoint.run_id(facts)][:1]
        for each in older:
            if each not in kept and not is_among(each.path, self._inputs):
                # Windows refuses while a program has it open, and the next save tries again.
                with suppress(PermissionError):
                    each.path.unlink()
        return path

    def offer_log(self, history: History) -> None:
        self._own_files.add(self._outputs.log)
        try:
            history.write_csv(self._outputs.log)
        except PermissionError as error:
            # On Windows a spreadsheet locks the file that it shows. Checkpoints hold the log too.
            if not self._log_was_locked:
                self._say(f"the log must wait until later; close any program that has {error.filename} open")
            self._log_was_locked = True

    def offer_best(self, best: Best) -> None:
        """Writes a new best adapter. That of step 0 waits for the end, as no work is lost without it."""
        if best.step > self._best_tried:
            self._best_tried = best.step
            try:
                self._write_best(best)
            except (ModelError, OSError) as error:
                # On Windows, a program that has the file open is enough. Checkpoints hold the adapter too.
                self._say(f"the best adapter must wait until later: {error}")

    def finish(self, weights: LoraWeights, history: History, best: Best | None) -> list[Path]:
        """Gives what it wrote."""
        outputs = self._outputs
        self._write_adapter(weights, outputs.last)
        if best and best.step != self.best_written:
            self._write_best(best)
        try:
            history.write_plot(outputs.plot, _LABELS.get(self._identity.facts.get("loss", "sft"), "loss"))
            history.write_csv(outputs.log)
        except OSError as error:
            raise TrainingError(f"wrote {outputs.adapter}, but not its loss log: {error}") from None
        return [*outputs.last, *(outputs.best if best else ()), outputs.log, outputs.plot]

    def _write_best(self, best: Best) -> None:
        paths, usual = self._outputs.best, Outputs.beside(self._outputs.adapter).best
        self._write_adapter(best.weights, paths)
        if paths != usual and self.best_written is None:
            self._say(f"this run's best adapter is {paths.gguf}, as the name {usual.gguf.name} is in use")
        self.best_written = best.step

    def _write_adapter(self, weights: LoraWeights, paths: AdapterPaths) -> None:
        self._make_room()
        self._own_files.update(paths.kinds)
        # The same bytes, whether the adapter comes from the device or from a file.
        weights = weights._replace(matrices=dict(sorted(weights.matrices.items())))
        write_gguf_adapter(weights, self._identity.source, paths.gguf, self._metadata)
        write_peft_adapter(weights, self._identity.source, paths.peft, self._metadata)

    def _earlier_checkpoints(self) -> list[Path]:
        """A folder that the user named may also hold those of runs with other outputs, which stay."""
        folder = self._outputs.checkpoints
        entries, states = checkpoint.listed(folder), checkpoint.states(folder)
        if not is_among(folder, [Outputs.beside(self._outputs.adapter).checkpoints]):
            ours = {
                each.run_id for each in entries if states.get(each.path, {}).get("output") == self._output
            }
            entries = [each for each in entries if each.run_id in ours | self._run_ids]
        return [each.path for each in entries if not is_among(each.path, self._inputs)]

    def _make_room(self) -> None:
        outputs = self._outputs
        outputs.adapter.parent.mkdir(parents=True, exist_ok=True)
        checkpoints = [] if self._owns_checkpoints else self._earlier_checkpoints()
        files = [
            path
            for path in outputs.files
            if path not in self._own_files and path.is_file() and path.stat().st_size
        ]
        if checkpoints or files:
            self._move_aside(checkpoints, files)
        self._owns_checkpoints = True

    def _move_aside(self, checkpoints: list[Path], files: list[Path]) -> None:
        """Into a new folder, under the names that a run with its output there would give them."""
        outputs = self._outputs
        names = (outputs.adapter.with_name(f"{outputs.adapter.stem}-earlier-{number}") for number in count(1))
        folder = next(each for each in names if not os.path.lexists(each))
        folder.mkdir()
        aside = Outputs.beside(folder / outputs.adapter.name)
        moves = {path: aside.checkpoints / path.name for path in checkpoints}
        moves |= {old: new for old, new in zip(outputs.files, aside.files, strict=True) if old in files}
        for old, new in moves.items():
            new.parent.mkdir(exist_ok=True)
            if old in checkpoints and old.is_symlink():
                new.symlink_to(real(old))
                old.unlink()
            else:
                self._move(old, new)
        for peft in {outputs.last.peft, outputs.best.peft} & {old.parent for old in files}:
            with suppress(OSError):
                peft.rmdir()
        resumed = self._owns_checkpoints and outputs.best.kinds.keys() >= set(files)
        what = "a best adapter that is not the checkpoint's" if resumed else "an earlier run's results"
        self._say(f"moved {what} aside, to {folder}")

    def _move(self, old: Path, new: Path) -> None:
        """A link stays, and the new file is written through it."""
        try:
            shutil.move(real(old), new)
        except PermissionError:
            # Windows lets an open file be copied but not removed. With the copy safe, the run can go on.
            if old not in self._outputs.files or not (new.exists() and filecmp.cmp(old, new, shallow=False)):
                raise
            self._own_files.add(old)
