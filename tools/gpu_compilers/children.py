"""Has a worker go through many items in one process on a mock, and starts another after a crash."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..bootstrap.process import ROOT
from .targets import Drivers

Json = dict[str, Any]

ITEM_SECONDS = 300
_SETTINGS = {
    # Left to choose, shadegrad would pass over a mock that fails to open and take another backend.
    "SHADEGRAD_DEVICE": "vulkan",
    "SHADEGRAD_COMPILE_ONLY": "1",
    "SHADEGRAD_TUNING": "0",
    "SHADEGRAD_VALIDATE": "0",
}


@dataclass
class Outcome:
    opening: Json = field(default_factory=dict)
    """What the worker said once it had its device."""
    results: dict[str, Json] = field(default_factory=dict)
    """By item. One that failed has `failure`, which says how."""
    failure: str = ""
    """Why the worker did not come to its items."""


@dataclass(frozen=True)
class Worker:
    drivers: Drivers
    target: str
    module: str
    """In the package `workers`."""
    request: Json
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(self, items: Sequence[str] | None = None) -> Outcome:
        """Those items; with None, all that the worker has."""
        outcome = Outcome()
        while True:
            events, ending = self._start(items)
            if not events:
                outcome.failure = ending
                return outcome
            outcome.opening, *rest = events
            outcome.results |= {event["item"]: event["result"] for event in rest if "result" in event}
            if not ending:
                return outcome
            if not rest or "result" in rest[-1]:
                outcome.failure = ending
                return outcome
            outcome.results[rest[-1]["item"]] = {"failure": ending}
            wanted = outcome.opening["items"] if items is None else items
            if not (items := [item for item in wanted if item not in outcome.results]):
                return outcome

    def _start(self, items: Sequence[str] | None) -> tuple[list[Json], str]:
        """The events that it logged, and how it ended unless that was well."""
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables = {**_SETTINGS, **self.drivers.variables(self.target), **self.variables, "PYTHONPATH": path}
        with tempfile.TemporaryDirectory(dir=self.drivers.scratch) as folder:
            log = Path(folder, "log.jsonl")
            log.touch()
            module = f"tools.gpu_compilers.workers.{self.module}"
            child = subprocess.run(
                [*self.drivers.loader(self.target), sys.executable, "-Pm", module, log],
                env=os.environ | variables,
                input=json.dumps(self.request | {"items": items}),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            events = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        return events, _ending(child.returncode, child.stdout) if child.returncode or not events else ""


def _ending(status: int, output: str) -> str:
    last_words = output.strip().splitlines()[-1:]
    if status == -signal.SIGALRM:
        return f"TIMEOUT after {ITEM_SECONDS} s"
    if status < 0:
        return ": ".join([f"CRASH with {signal.Signals(-status).name}", *last_words])
    return ": ".join([f"ERROR with exit status {status}", *last_words])
