"""Draw awkward shapes, views and limits, and check the plans, the kernels' accesses and their values."""

import argparse
import multiprocessing
import os
import signal
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from shadegrad.cli import selection
from shadegrad.core.errors import ArgumentError
from shadegrad.core.limits import Limits
from shadegrad.core.planner import ALL_SCHEDULES, SCHEDULE_FEATURES
from shadegrad.core.profiles import profile
from shadegrad.core.systems import command_line
from shadegrad.runtime.device import Device
from shadegrad.runtime.op import Op
from shadegrad.runtime.registry import OPS
from shadegrad.testing.fuzz.choices import Chooser, from_text, to_text
from shadegrad.testing.fuzz.trials import Outcome, Tally, Trial, campaign

_PLANS_PER_CASE = 100
_MOST_WORKERS = 60
"""Windows waits on at most 63 handles, of which the pool needs a few for itself."""


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seed",
        type=_natural,
        default=0,
        metavar="N",
        help="the same seed draws the same cases (default: 0)",
    )
    parser.add_argument(
        "--cases",
        type=_natural,
        default=60,
        metavar="N",
        help=f"on each device, shared among ops, with {_PLANS_PER_CASE} plans for each (default: 60)",
    )
    selection.add_options(parser)
    selection.add_schedule_option(parser)
    parser.add_argument("--plans-only", action="store_true", help="use no device")
    parser.add_argument("--replay", metavar="CHOICES", help="run one case again, as a failure prints it")


def _command(arguments: argparse.Namespace, trial: Trial, outcome: Outcome) -> str:
    words = ["shadegrad", "fuzz", "-o", trial.op.name, "--schedule", trial.schedule]
    words += ["-b", trial.device.spec, "--seed", str(arguments.seed)] if trial.device else ["--plans-only"]
    words += ["--limits", arguments.limits] if arguments.limits else []
    words += [word for file in arguments.load for word in ("--load", str(file))]
    return command_line([*words, "--replay", to_text(outcome.choices)])


def _report(
    arguments: argparse.Namespace, label: str, tallies: Iterable[tuple[Trial, Tally]], start: float
) -> bool:
    counts = Counter[str]()
    for trial, tally in tallies:
        counts["passed"] += tally.passed
        for outcome in tally.others:
            counts[outcome.status] += 1
            if outcome.status == "failed":
                print(
                    f"FAIL {trial.op.name}({outcome.case}), {trial.schedule} schedule, {outcome.layer} layer"
                )
                print(textwrap.indent("\n".join(filter(None, [outcome.problem, outcome.picture])), "  "))
                print(f"  Reproduce with:\n  {_command(arguments, trial, outcome)}", flush=True)
            elif trial.device:
                print(f"  refused {trial.op.name}({outcome.case}): {outcome.problem}", file=sys.stderr)
    print(
        f"{label}: {counts['passed']} passed, {counts['failed']} failed, "
        f"{counts['refused']} refused by a limit, after {time.perf_counter() - start:.1f} s",
        flush=True,
    )
    return not counts["failed"] and counts["passed"] > 0


def _trials(arguments: argparse.Namespace, ops: Sequence[Op], device: Device | None) -> list[Trial]:
    limits = profile(arguments.limits) if arguments.limits else None
    schedules = [arguments.schedule] if arguments.schedule else list(ALL_SCHEDULES)
    schedules = [name for name in schedules if any(name in op.schedules for op in ops)]
    for holder, held in ((arguments.limits, limits), (device and device.spec, device and device.limits)):
        for name, feature in SCHEDULE_FEATURES.items():
            if held and feature not in held.features and name in schedules:
                schedules.remove(name)
                # A feature that the profile lacks is reported once, with the plan-only trials.
                if held is not limits or not device:
                    print(f"{holder} has no {feature}, so the {name} schedule is left out", file=sys.stderr)
    trials = [
        Trial(op, each, device, limits, arguments.seed)
        for op in ops
        for each in op.schedules
        if each in schedules
    ]
    if not trials or not arguments.cases:
        raise ArgumentError("fuzz: there is nothing to run; check --cases, -o and --schedule")
    return trials


def _shares(cases: int, trials: int, seed: int) -> list[int]:
    """How many cases each trial gets: round robin, starting at a trial that the seed picks."""
    return [len(range((index - seed) % trials, cases, trials)) for index in range(trials)]


def _device_shares(arguments: argparse.Namespace, trials: int) -> list[int]:
    """No op of a user's file goes without a case."""
    return _shares(max(arguments.cases, trials * bool(arguments.load)), trials, arguments.seed)


def _start_worker(files: Sequence[Path]) -> None:
    # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    selection.ops(None, files)


def _check_plans(task: tuple[str, str, Limits | None, int, int]) -> Tally:
    name, schedule, limits, seed, count = task
    return campaign(Trial(OPS[name], schedule, None, limits, seed), count)


def _fuzz_plans(arguments: argparse.Namespace, trials: list[Trial]) -> bool:
    start, shares = (
        time.perf_counter(),
        _shares(arguments.cases * _PLANS_PER_CASE, len(trials), arguments.seed),
    )
    tasks = [(t.op.name, t.schedule, t.limits, t.seed, n) for t, n in zip(trials, shares, strict=True)]
    workers = min(len(tasks), os.cpu_count() or 1, _MOST_WORKERS)
    with multiprocessing.get_context("spawn").Pool(workers, _start_worker, (arguments.load,)) as pool:
        return _report(arguments, "plans", zip(trials, pool.imap(_check_plans, tasks), strict=True), start)


def _fuzz_devices(arguments: argparse.Namespace, trials: dict[Device, list[Trial]]) -> bool:
    start = time.perf_counter()
    with selection.side_by_side(len(trials)) as workers:
        streams = [
            zip(
                each,
                worker.map(campaign, each, _device_shares(arguments, len(each))),
                strict=True,
            )
            for worker, each in zip(workers, trials.values(), strict=True)
        ]
        verdicts = [
            _report(arguments, f"{device.spec}, audit and values", stream, start)
            for device, stream in zip(trials, streams, strict=True)
        ]
    return all(verdicts)


def _replay(arguments: argparse.Namespace, trials: list[Trial]) -> bool:
    start, choices = time.perf_counter(), from_text(arguments.replay)
    outcomes = [trial.run(Chooser(given=choices)) for trial in trials]
    tallies = [Tally(1, []) if outcome.status == "passed" else Tally(0, [outcome]) for outcome in outcomes]
    return _report(arguments, "replay", zip(trials, tallies, strict=True), start)


def run(arguments: argparse.Namespace) -> bool:
    ops = selection.ops(arguments.ops, arguments.load)
    devices = {} if arguments.plans_only else selection.devices_for(ops, arguments.backend, None)
    plans, on_devices = (
        _trials(arguments, ops, None),
        {device: _trials(arguments, own, device) for device, own in devices.items()},
    )
    if arguments.replay is not None:
        return _replay(arguments, [trial for each in on_devices.values() for trial in each] or plans)
    return all([_fuzz_plans(arguments, plans), _fuzz_devices(arguments, on_devices)])
