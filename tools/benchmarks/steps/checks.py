"""Runs `test-ops` and `fuzz` on both backends at once, with the ops dealt out among processes."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress

from ..bench import Bench
from ..results import Row
from ..worker import UNTUNED, NoAnswerError

FUZZ_CASES_PER_OP = 2

Command = list[str]


def run_checks(bench: Bench) -> Iterator[Row]:
    groups, outcomes = {}, {}
    for backend in bench.backends:
        try:
            spec, ops = bench.workers[backend].ask("call", "spec_and_ops")
        except NoAnswerError as error:
            outcomes |= {(check, backend): ("failed", [error.note]) for check in ("test-ops", "fuzz")}
        else:
            dealt = commands(spec, ops[:: bench.sizes.scale])
            groups |= {(check, backend): group for check, group in dealt.items()}
    env = os.environ | bench.device.only_its_driver | UNTUNED
    alone = len(bench.results.tables) == 1
    outcomes |= run_all(groups, env, bench.deadline.patience(share=1 if alone else 0.4))
    for (check, backend), (_, said) in outcomes.items():
        bench.results.failures += [f"{backend}, {check}: {line}" for line in said]
    for check in ("test-ops", "fuzz"):
        yield Row(check, {backend: outcomes[check, backend][0] for backend in bench.backends})


def commands(spec: str, ops: Sequence[str]) -> dict[str, list[Command]]:
    """Most of their time goes to compiling, which uses one core a process."""
    start, cores = [sys.executable, "-Pum", "shadegrad"], os.cpu_count() or 1

    def dealt(processes: int) -> list[Sequence[str]]:
        count = min(max(processes, 1), len(ops))
        return [ops[index::count] for index in range(count)]

    return {
        "test-ops": [
            [*start, "test-ops", "-b", spec, "-o", ",".join(some)] for some in dealt(cores * 3 // 8)
        ],
        "fuzz": [
            [*start, "fuzz", "-b", spec, "-o", ",".join(some), "--cases", str(FUZZ_CASES_PER_OP * len(some))]
            for some in dealt(cores // 8)
        ],
    }


def run_all(groups: Mapping[object, list[Command]], env: Mapping[str, str], seconds: float | None) -> dict:
    """For each group: passed, failed or timed out, and what its processes said about that."""
    end = None if seconds is None else time.monotonic() + seconds
    with ExitStack() as stack:

        def start(command: Command) -> tuple[subprocess.Popen, object]:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            # In a group of its own, since the fuzzer has children.
            process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
            stack.callback(_stop, process)
            return process, log

        outcomes = {}
        for key, running in {key: list(map(start, group)) for key, group in groups.items()}.items():
            status, said = "passed", []
            for process, log in running:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(None if end is None else max(end - time.monotonic(), 0))
                finished = process.poll() is not None
                _stop(process)
                log.seek(0)
                lines = [line.strip() for line in log if line.strip()]
                failures = [line for line in lines if "FAIL" in line or line.startswith("shadegrad fuzz")]
                if failures or (finished and process.returncode):
                    status = "failed"
                    said += failures[:8] or [f"status {process.returncode}", *lines[-2:]]
                elif not finished and status == "passed":
                    status = "timed out"
            outcomes[key] = status, said
        return outcomes


def _stop(process: subprocess.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
