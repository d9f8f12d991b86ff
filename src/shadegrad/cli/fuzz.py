"""Draw awkward shapes, views and limits, and check the plans, the kernels' accesses and their values."""

import argparse
import shlex
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterable

from shadegrad.cli import selection
from shadegrad.core.errors import ArgumentError
from shadegrad.core.profiles import profile
from shadegrad.runtime.device import Device
from shadegrad.testing.fuzz.choices import Chooser, from_text, to_text
from shadegrad.testing.fuzz.trials import Outcome, Trial, campaign

_PLANS_PER_CASE = 100


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=_natural, default=0, metavar="N")
    parser.add_argument(
        "--cases",
        type=_natural,
        default=60,
        metavar="N",
        help=f"cases on each device, dealt out over the ops and schedules; {_PLANS_PER_CASE} times as many plans",
    )
    selection.add_options(parser)
    parser.add_argument("--plans-only", action="store_true", help="use no device")
    parser.add_argument("--replay", metavar="CHOICES", help="run one case again, as a failure prints it")


def _command(arguments: argparse.Namespace, trial: Trial, outcome: Outcome) -> str:
    words = ["shadegrad", "fuzz", "-o", trial.op.name, "--schedule", trial.schedule]
    words += ["-b", trial.device.spec, "--seed", str(arguments.seed)] if trial.device else ["--plans-only"]
    words += ["--limits", arguments.limits] if arguments.limits else []
    words += [word for file in arguments.load for word in ("--load", str(file))]
    return shlex.join([*words, "--replay", to_text(outcome.choices)])


def _report(arguments: argparse.Namespace, label: str, outcomes: Iterable[tuple[Trial, Outcome]]) -> bool:
    start, counts = time.perf_counter(), Counter[str]()
    for trial, outcome in outcomes:
        counts[outcome.status] += 1
        if outcome.status == "failed":
            print(f"FAIL {trial.op.name}({outcome.case}), {trial.schedule} schedule, {outcome.layer} layer")
            print(textwrap.indent("\n".join(filter(None, [outcome.problem, outcome.picture])), "  "))
            print(f"  Reproduce with:\n  {_command(arguments, trial, outcome)}", flush=True)
        elif outcome.status == "refused" and trial.device:
            print(f"  refused {trial.op.name}({outcome.case}): {outcome.problem}", file=sys.stderr)
    print(
        f"{label}: {counts['passed']} passed, {counts['failed']} failed, {counts['refused']} refused by a limit, "
        f"in {time.perf_counter() - start:.1f} s",
        flush=True,
    )
    return not counts["failed"] and counts["passed"] > 0


def run(arguments: argparse.Namespace) -> bool:
    ops = selection.ops(arguments.ops, arguments.load)
    limits = profile(arguments.limits) if arguments.limits else None
    variants = [(op, each) for op in ops for each in op.schedules if arguments.schedule in (None, each)]
    if not variants or not arguments.cases:
        raise ArgumentError("fuzz: there is nothing to run; check --cases, -o and --schedule")
    targets: list[Device | None] = [None] if arguments.plans_only or arguments.replay is None else []
    if not arguments.plans_only:
        targets += selection.devices(arguments.backend, None)

    good = True
    for device in targets:
        usable = variants
        if device and "subgroups" not in device.limits.features:
            print(f"{device.spec} has no subgroups, so that schedule is left out", file=sys.stderr)
            usable = [(op, schedule) for op, schedule in variants if schedule != "subgroup"]
        trials = [Trial(op, schedule, device, limits, arguments.seed) for op, schedule in usable]
        outcomes: Iterable[tuple[Trial, Outcome]]
        if arguments.replay is not None or not trials:
            outcomes = ((trial, trial.run(Chooser(given=from_text(arguments.replay)))) for trial in trials)
        else:
            outcomes = campaign(trials, arguments.cases * (1 if device else _PLANS_PER_CASE), arguments.seed)
        good &= _report(arguments, f"{device.spec}, audit and values" if device else "plans", outcomes)
    return good
