"""The host's side of training: the order of the rows, progress, checkpoints and Ctrl-C."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import TrainingError
from shadegrad.train import checkpoint
from shadegrad.train.history import History
from shadegrad.train.packing import shuffled, used
from shadegrad.train.ranks import LostRank, Ranks
from shadegrad.train.settings import Settings
from shadegrad.train.steps import Steps
from shadegrad.train.writer import Writer

_LINE_SECONDS = 10
"""Between progress lines where there is no terminal."""
_SAVE_SECONDS = 600
"""The most between checkpoints. A lost device can end the process with no chance to save."""


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C, or request to end, only sets the event, so that a step is never left half done."""
    asked = threading.Event()

    def handle(number: int, _: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()

    main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in signal.Signals if main and each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    before = {each: signal.getsignal(each) for each in numbers}
    # What is ignored, as under nohup, stays so.
    before = {each: was for each, was in before.items() if was != signal.SIG_IGN or each == signal.SIGINT}
    for each in before:
        signal.signal(each, handle)
    try:
        yield asked
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


class Loop:
    def __init__(
        self, steps: Steps, settings: Settings, writer: Writer, ranks: Ranks, console: Console
    ) -> None:
        self._steps, self._settings, self._writer = steps, settings, writer
        self._ranks, self._console, self._said = ranks, console, -math.inf
        self.step, self.history, self._saved_at = 0, History(), time.monotonic()
        self._kept = "no checkpoint was saved before it"

    def restore(self, saved: checkpoint.Checkpoint) -> None:
        """The weights are the adapter's already."""
        self.step, self.history = saved.step, saved.history
        optimiser = self._steps.optimiser
        state = optimiser.state_dict()
        state |= {"exp_avg.0": saved.exp_avg.flat(), "exp_avg_sq.0": saved.exp_avg_sq.flat()}
        optimiser.load_state_dict(state | {"steps": np.full_like(state["steps"], saved.step)})
        self._kept = f"the checkpoint of step {saved.step} is as it was"

    def train(self, rows: Array, held_out: Array) -> None:
        settings = self._settings
        per_epoch, total = settings.steps_per_epoch(len(rows)), settings.steps(len(rows))
        if self.step > total:
            length = "max_steps" if settings.max_steps else "num_epochs"
            raise TrainingError(
                f"the checkpoint is at step {self.step}, past this run's {total}; raise {length}"
            )
        if len(held_out) and not self.step:
            self.history.add(step=0, epoch=0, held_out_loss=(loss := self._evaluate(held_out)))
            self._console.print(f"step 0: held-out loss {loss:.4f}")
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        progress = Progress(*columns, console=self._console, disable=not self._console.is_terminal)
        progress.add_task("", total=total, completed=self.step)
        order = None
        with _deferred_interrupt() as interrupted, self._explaining_a_lost_rank(), progress:
            while self.step < total:
                began = time.monotonic()
                epoch, place = divmod(self.step, per_epoch)
                if order is None or not place:
                    order = shuffled(len(rows), settings.lora_seed, epoch)
                batch = rows[order[place * settings.batch :][: settings.batch]]
                facts = self._take_step(batch, settings.rate(self.step, total))
                if len(held_out) and (
                    self.step % (settings.eval_steps or per_epoch) == 0 or self.step == total
                ):
                    facts["held_out_loss"] = self._evaluate(held_out)
                self.history.add(step=self.step, epoch=self.step / per_epoch, **facts)

                # Each rank has its own signals and clock, but all must save together.
                stop, due = self._ranks.sum(
                    np.array([interrupted.is_set(), self._is_due(began, total)], np.int32)
                )
                if stop or due:
                    self._save()
                if stop:
                    self._console.print(f"{self._kept}; go on with --auto-resume")
                    raise KeyboardInterrupt
                self._report(progress, facts, total)

    def _is_due(self, began: float, total: int) -> bool:
        """Whether to save after the step that began then. The next is taken to last as long."""
        every, now = self._settings.checkpoint_save_steps, time.monotonic()
        counted = every > 0 and (self.step % every == 0 or self.step == total)
        return counted or now + (now - began) - self._saved_at >= _SAVE_SECONDS

    @contextmanager
    def _explaining_a_lost_rank(self) -> Iterator[None]:
        """While signals are deferred: torchrun's SIGTERM may end this rank before its error is shown."""
        try:
            yield
        except LostRank:
            advice = f"{self._kept}. Repeat the command with --auto-resume"
            sys.stderr.write(f"rank {self._ranks.rank} lost another after step {self.step}; {advice}\n")
            raise

    def _report(self, progress: Progress, facts: Mapping[str, float], total: int) -> None:
        left = timedelta(seconds=round(facts["seconds"] * (total - self.step)))
        status = f"loss {facts['loss']:.4f}, {facts['tokens'] / facts['seconds']:.0f} tokens/s, {left} left"
        progress.update(progress.task_ids[0], completed=self.step, description=status)
        if progress.disable and (time.monotonic() - self._said > _LINE_SECONDS or self.step == total):
            self._said = time.monotonic()
            self._console.print(f"step {self.step}/{total}: {status}")
        if "held_out_loss" in facts:
            self._console.print(f"step {self.step}: held-out loss {facts['held_out_loss']:.4f}")

    def finite_parameters(self) -> Array:
        parameters = self._steps.lora.parameters.numpy()
        if not np.isfinite(parameters).all():
            raise self._diverged("the adapter is not finite")
        return parameters

    def _take_step(self, batch: Array, rate: float) -> dict[str, float]:
        start = time.perf_counter()
        loss, norm = self._steps.train(batch, rate)
        self.step += 1
        if not math.isfinite(loss + norm):
            raise self._diverged(f"the loss is {loss:g} and the gradient's norm {norm:g}")
        seconds = time.perf_counter() - start
        return {
            "loss": loss,
            "learning_rate": rate,
            "grad_norm": norm,
            "tokens": used(batch),
            "seconds": seconds,
        }

    def _evaluate(self, rows: Array) -> float:
        loss = self._steps.evaluate(rows)
        if not math.isfinite(loss):
            raise self._diverged(f"the held-out loss is {loss:g}")
        return loss

    def _diverged(self, problem: str) -> TrainingError:
        return TrainingError(
            f"at step {self.step} {problem}, so training has stopped; no adapter was written, and "
            f"{self._kept}. Try a lower learning rate; --lora takes a checkpoint to start from"
        )

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        if self._ranks.leads:
            self._write_checkpoint()
        # A rank that left now would have torchrun end the one that is writing.
        self._ranks.wait()
        if not self._ranks.leads:
            self._kept = f"rank 0 has the checkpoint of step {self.step}"

    def _write_checkpoint(self) -> None:
        lora, state = self._steps.lora, self._steps.optimiser.state_dict()
        weights, first, second = map(
            lora.weights, (self.finite_parameters(), state["exp_avg.0"], state["exp_avg_sq.0"])
        )
        try:
            path = self._writer.save(self.step, weights, first, second, self.history)
            self._kept = f"the last checkpoint is {path}"
            self._writer.write_log(self.history)
        except OSError as error:
            raise TrainingError(f"cannot save step {self.step}: {error}; {self._kept}") from None
