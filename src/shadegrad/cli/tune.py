"""Time each kernel's schedules and tiles on a device, check their results, and store the fastest."""

import argparse
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from shadegrad.cli import selection
from shadegrad.core.cases import Case
from shadegrad.core.errors import ArgumentError
from shadegrad.runtime import tuning
from shadegrad.runtime.device import Device
from shadegrad.runtime.inspection import Inspector
from shadegrad.runtime.op import Op
from shadegrad.testing.tuner import Rejection, Tuner, Verdict


def configure(parser: argparse.ArgumentParser) -> None:
    selection.add_options(parser)
    parser.add_argument("--reset", action="store_true", help="forget the stored results, and time nothing")


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _line(verdict: Verdict) -> str:
    key, default, before, winner, seconds = verdict
    text = f"{key}: keeps {winner}" if winner == before else f"{key}: {before} -> {winner}"
    if winner in seconds:
        text += f", {_duration(seconds[winner])}"
        if winner != default and default in seconds:
            text += f", {seconds[default] / seconds[winner]:.2f}x the speed of the default {default}"
    return text


def _tune(device: Device, file: tuning.TuningFile, cases: Sequence[tuple[Op, Case]]) -> bool:
    print(f"{device.spec}  {device.name} ({device.driver})", flush=True)
    progress = Progress(
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
        expand=True,
        console=Console(stderr=True),
        # A thread that draws would disturb the timing.
        auto_refresh=False,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = progress.add_task("", total=len(cases))
    tuner = Tuner(device, file, lambda text: progress.update(task, description=text, refresh=True))
    timed = changed = wrong = 0
    with progress:
        for op, case in cases:
            for event in tuner.tune(op, case):
                if isinstance(event, Rejection):
                    wrong += event.wrong
                    print(f"  {'FAIL' if event.wrong else 'left out'} {event.subject}: {event.reason}")
                else:
                    timed, changed = timed + 1, changed + (event.winner != event.before)
                    print(f"  {_line(event)}", flush=True)
            progress.update(task, advance=1, description="", refresh=True)
    print(f"  {timed} choices timed, {changed} changed, {wrong} failed" + f"; see {file.path}" * bool(timed))
    return not wrong


def run(arguments: argparse.Namespace) -> bool:
    if arguments.reset and (arguments.ops or arguments.load):
        raise ArgumentError("tune: --reset forgets all of a device's results, so leave out -o and --load")
    ops = selection.ops(arguments.ops, arguments.load)
    cases = [(op, case) for op in ops for case in op.tuning_cases()]
    if not (cases or arguments.reset):
        raise ArgumentError(f"tune: there is nothing to tune in {', '.join(op.name for op in ops)}")
    files = {
        device: Inspector(device).tuning_file
        for device in selection.devices(arguments.backend, arguments.limits)
    }
    if arguments.reset:
        for device, file in files.items():
            print(f"{device.spec}: {f'removed {file.path}' if file.delete() else 'was not tuned'}")
        return True
    for file in files.values():
        file.check_writable()
    if not tuning.enabled():
        print(f"shadegrad: the results take effect only once {tuning.SWITCH} is unset", file=sys.stderr)
    verdicts = [_tune(device, file, cases) for device, file in files.items()]
    return all(verdicts)
