"""The host's side of training: when to evaluate and to save, the best adapter, `on_step` and Ctrl-C."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

import numpy as np
from rich.console import Console

from shadegrad.core.errors import TrainingError
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.train.figures import HELD_OUT, OnStep, StepFigures
from shadegrad.train.identity import Identity
from shadegrad.train.ranks import LostRank, Ranks
from shadegrad.train.reporting import Report
from shadegrad.train.results import checkpoint
from shadegrad.train.results.best import Best, verdict
from shadegrad.train.results.history import History
from shadegrad.train.results.writer import Writer
from shadegrad.train.rows.packing import used
from shadegrad.train.steps import Steps

_DEFERRED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
"""No system has them all."""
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
    numbers = [each for each in signal.Signals if main and each.name in _DEFERRED]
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
    """Every rank runs one. Only the leader's writes, and calls `on_step`."""

    def __init__(
        self,
        steps: Steps,
        identity: Identity,
        writer: Writer,
        ranks: Ranks,
        console: Console,
        on_step: OnStep | None,
    ) -> None:
        self._steps, self._identity, self._writer = steps, identity, writer
        self._ranks, self._console, self._on_step = ranks, console, on_step if ranks.leads else None
        self.step, self.history, self._saved_at = 0, History(), time.monotonic()
        self.best: Best | None = None
        self._kept = "no checkpoint was saved before it"

    def restore(self, saved: checkpoint.Checkpoint) -> None:
        """The weights are the adapter's already."""
        self.step, self.history, self.best = saved.step, saved.history, saved.best(self._identity.start)
        optimiser = self._steps.optimiser
        state = optimiser.state_dict()
        state |= {"exp_avg.0": saved.exp_avg.flat(), "exp_avg_sq.0": saved.exp_avg_sq.flat()}
        optimiser.load_state_dict(state | {"steps": np.full_like(state["steps"], saved.step)})
        self._kept = f"the checkpoint of step {saved.step} is as it was"

    def train(self) -> None:
        total = self._identity.steps(self.step)
        report = Report(self._console, self.step, total)
        # A run may also resume at what is now its last step.
        if self.step in (0, total) and self.step not in self.history.series("held_out_loss"):
            self._evaluate(report)
        with _deferred_interrupt() as interrupted, self._explaining_a_lost_rank(), report.bar:
            while self.step < total:
                began = time.monotonic()
                figures = self._take_step(total, report)
                # Each rank has its own signals and clock, but all must save together.
                if saved := self._ranks.any(self._is_due(began, total)):
                    self._save()
                if self.best and self._ranks.leads:
                    self._writer.offer_best(self.best)
                failure = self._tell(figures)
                stop, failed = self._ranks.sum(
                    np.array([interrupted.is_set(), failure is not None], np.int32)
                )
                if stop or failed:
                    if not saved:
                        self._save()
                    self._stop(failure, bool(failed))

    def finish(self) -> None:
        weights = self._adapter()
        if self._ranks.leads:
            written = self._writer.finish(weights, self.history, self.best)
            self._console.print(f"wrote {', '.join(map(str, written))}")
        if self.best:
            self._console.print(verdict(self.best, self.history, self.step))
        self._ranks.wait()

    def _take_step(self, total: int, report: Report) -> StepFigures:
        settings, batches = self._identity.settings, self._identity.batches
        rows, rate, start = batches[self.step], settings.rate(self.step, total), time.perf_counter()
        loss, norm = self._steps.train(rows, rate)
        self.step += 1
        if not math.isfinite(loss + norm):
            raise self._diverged(f"the loss is {loss:g} and the gradient's norm {norm:g}")
        figures = StepFigures(
            step=self.step,
            total=total,
            epoch=self.step / batches.per_epoch,
            loss=loss,
            learning_rate=rate,
            grad_norm=norm,
            tokens=used(rows),
            seconds=time.perf_counter() - start,
            held_out_loss=None,
            extra=dict(self._steps.figures),
        )
        self.history.add(self.step, {name: value for name, value in figures.items() if name != "total"})
        report.step(figures)
        if self.step % (settings.eval_steps or batches.per_epoch) and self.step < total:
            return figures
        measured = self._evaluate(report)
        held_out_loss = measured.pop("held_out_loss", None)
        return replace(figures, held_out_loss=held_out_loss, extra={**figures.extra, **measured})

    def _evaluate(self, report: Report) -> dict[str, float]:
        """Gives the held-out figures, if there is such data, and notes them."""
        if not len(self._identity.held_out):
            return {}
        loss = self._steps.evaluate(self._identity.held_out)
        if not math.isfinite(loss):
            raise self._diverged(f"the held-out loss is {loss:g}")
        if self.best is None or loss < self.best.loss:
            self.best = Best(self.step, loss, self._adapter())
        measured = {HELD_OUT + name: value for name, value in ({"loss": loss} | self._steps.figures).items()}
        self.history.add(self.step, measured | {"epoch": self.step / self._identity.batches.per_epoch})
        report.held_out(self.step, measured)
        return measured

    def _tell(self, figures: StepFigures) -> BaseException | None:
        """Gives what `on_step` raised, which must wait until the step is saved. `sys.exit` counts too."""
        try:
            if self._on_step is not None:
                self._on_step(figures)
        except BaseException as failure:
            return failure
        return None

    def _stop(self, failure: BaseException | None, failed: bool) -> NoReturn:
        advice = f"{self._kept}; go on with --auto-resume"
        self._console.print(advice)
        if failure is not None:
            failure.add_note(f"Training stopped after step {self.step}; {advice}.")
            raise failure
        if failed:
            raise TrainingError(f"on_step raised an exception on rank 0; {advice}")
        raise KeyboardInterrupt

    def _is_due(self, began: float, total: int) -> bool:
        """Whether to save after the step that began then. The next is taken to last as long."""
        every, now = self._identity.settings.checkpoint_save_steps, time.monotonic()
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

    def _adapter(self) -> LoraWeights:
        parameters = self._steps.lora.parameters.numpy()
        if not np.isfinite(parameters).all():
            raise self._diverged("the adapter is not finite")
        return self._steps.lora.weights(parameters)

    def _diverged(self, problem: str) -> TrainingError:
        best = self._writer.best_written
        written = (
            f"only the best adapter was written, that of step {best}" if best else "no adapter was written"
        )
        return TrainingError(
            f"at step {self.step} {problem}, so training has stopped; {written}, and "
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
        state = self._steps.optimiser.state_dict()
        first, second = map(self._steps.lora.weights, (state["exp_avg.0"], state["exp_avg_sq.0"]))
        try:
            path = self._writer.save(self.step, self._adapter(), first, second, self.history, self.best)
            self._kept = f"the last checkpoint is {path}"
            self._writer.offer_log(self.history)
        except OSError as error:
            raise TrainingError(f"cannot save step {self.step}: {error}; {self._kept}") from None
