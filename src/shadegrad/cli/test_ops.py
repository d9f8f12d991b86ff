"""Check the ops against their references, check their gradients, time them, or list what is supported."""

import argparse
import re
import sys
from dataclasses import replace
from functools import partial
from itertools import cycle

from shadegrad.cli import reports, selection
from shadegrad.core.errors import ArgumentError, Error
from shadegrad.runtime.device import Device
from shadegrad.runtime.inspection import Inspector
from shadegrad.runtime.settings import compile_only
from shadegrad.testing import runner
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.case_text import parse_for_any


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "mode",
        nargs="?",
        choices=list(runner.MODES),
        default="test",
        help="check values (the default), check gradients, time, or only plan",
    )
    selection.add_options(parser)
    selection.add_schedule_option(parser)
    selection.add_case_option(parser)
    parser.add_argument("-p", "--params", metavar="REGEX", help="only cases whose line matches")
    parser.add_argument(
        "--output", choices=list(reports.FORMATS), default="console", help="(default: console)"
    )


def _perf(job: runner.Job, device: Device) -> runner.Result:
    """Its time, unless the device only compiles, and the figures of its kernels."""
    result = reports.PerfResult(**vars(runner.run("support" if compile_only() else "perf", job, device)))
    if result.status != "ok":
        return result
    plan, inspector = plan_case(job.op, job.case, device.limits, job.schedule), Inspector(device)
    try:
        kernels = dict.fromkeys(inspector.compiled(stage) for stage in plan.stages if stage.launches)
        figures = [
            reports.KernelFigures(kernel.template, found.registers, found.spills, found.occupancy)
            for kernel in kernels
            if (found := kernel.statistics)
        ]
    except Error as error:
        return replace(result, status="fail", reason=str(error))
    return replace(result, kernels=tuple(figures))


def run(arguments: argparse.Namespace) -> bool:
    try:
        pattern = re.compile(arguments.params) if arguments.params else None
    except re.error as error:
        raise ArgumentError(f"-p: {arguments.params!r} is not a regular expression: {error}") from None
    ops = selection.ops(arguments.ops, arguments.load)
    if arguments.case:
        if not (arguments.ops or arguments.load):
            raise ArgumentError("--case needs an op; name it with -o")
        own = [
            runner.Job(*each, arguments.schedule) for x in arguments.case for each in parse_for_any(ops, x)
        ]
        jobs = [job for job in own if not pattern or pattern.search(f"{job.op.name}({job.params})")]
    else:
        jobs = list(runner.jobs(arguments.mode, ops, pattern, arguments.schedule))
    if not jobs:
        raise ArgumentError(
            f"no {arguments.mode} case of {', '.join(op.name for op in ops)} matches the filters"
        )
    devices = selection.devices_for(
        list(dict.fromkeys(job.op for job in jobs)), arguments.backend, arguments.limits
    )

    report = reports.FORMATS[arguments.output](arguments.mode)
    run_job = _perf if arguments.mode == "perf" else partial(runner.run, arguments.mode)
    passed = 0
    with selection.side_by_side(1 if arguments.mode == "perf" else len(devices)) as workers:
        streams = [
            worker.map(partial(run_job, device=device), [job for job in jobs if job.op in devices[device]])
            for worker, device in zip(cycle(workers), devices)
        ]
        for number, (device, stream) in enumerate(zip(devices, streams, strict=True), 1):
            report.start(f"Backend {number}/{len(devices)}: {device.spec}, {device.name}, {device.driver}")
            results = []
            for result in stream:
                results.append(result)
                report.add(result)
            statuses = {result.status for result in results}
            good = "ok" in statuses and "fail" not in statuses
            report.conclude(device.spec, results, good)
            passed += good
    report.finish()
    # Standard output stays one JSON or CSV document.
    print(
        f"{passed}/{len(devices)} backends passed",
        file=sys.stdout if arguments.output == "console" else sys.stderr,
    )
    return passed == len(devices)
