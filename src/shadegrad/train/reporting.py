"""Shows a run's steps: as a bar in a terminal, and elsewhere as a line now and then."""

import math
import sys
import time
from collections.abc import Mapping
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from shadegrad.train.figures import HELD_OUT, StepFigures

_LINE_SECONDS = 10


def stderr_console(shown: bool = True) -> Console:
    """It prints text as it is."""
    return Console(stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _listed(figures: Mapping[str, float], held_out: bool) -> str:
    """The loss and its own figures, of the training rows or of the held-out ones."""
    return ", ".join(
        f"{name.removeprefix(HELD_OUT).replace('_', ' ')} {value:.4f}"
        for name, value in figures.items()
        if name.startswith(HELD_OUT) == held_out
    )


class Report:
    def __init__(self, console: Console, done: int, total: int) -> None:
        self._console, self._said = console, -math.inf
        self.bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            disable=not console.is_terminal,
            # What `on_step` prints must still reach a file or a pipe.
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
        )
        self._task = self.bar.add_task("", total=total, completed=done)

    def step(self, figures: StepFigures) -> None:
        step, total, seconds = figures.step, figures.total, figures.seconds
        means = _listed({"loss": figures.loss, **figures.extra}, held_out=False)
        left = timedelta(seconds=round(seconds * (total - step)))
        status = f"{means}, {figures.tokens / seconds:.0f} tokens/s, {left} left"
        self.bar.update(self._task, completed=step, description=status)
        if self.bar.disable and (time.monotonic() - self._said > _LINE_SECONDS or step == total):
            self._said = time.monotonic()
            self._console.print(f"step {step}/{total}: {status}")

    def held_out(self, step: int, figures: Mapping[str, float]) -> None:
        self._console.print(f"step {step}: held-out {_listed(figures, held_out=True)}")
