"""What runs in a contender's process. It holds one workload at a time, ready to be timed."""

import math
import re
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .contender import Contender, Prepared
from .data import Array
from .timing import Timer
from .workloads import Workload

MOST_COPIES = 256


@dataclass(frozen=True)
class FirstCall:
    note: str
    seconds: float
    finite: bool
    samples: list[Array]
    input_bytes: int
    result_bytes: int


def copies_for(distinct_bytes: int, bytes_each: int) -> int:
    return min(math.ceil(distinct_bytes / bytes_each), MOST_COPIES)


def peak_resident_bytes() -> int:
    """`getrusage` would count the peak of the process that started this one."""
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


class Session:
    def __init__(self, contender: Contender) -> None:
        self._contender = contender
        self._cleanup = ExitStack()
        self._ways: list[Prepared] = []
        self._copies = 0

    def prepare(self, workload: Workload, distinct_bytes: int) -> list[FirstCall]:
        """Runs each way once. With `distinct_bytes`, as a graph that goes through that much memory."""
        inputs = workload.inputs()
        self._copies = copies_for(distinct_bytes, workload.least_bytes(inputs))
        self._ways = self._contender.prepare(workload, inputs, self._copies, self._cleanup)
        input_bytes = sum(array.nbytes for array in inputs.values())
        return [_first_call(workload, work, input_bytes) for work in self._ways]

    def turn(self, way: int, timer: Timer) -> float:
        """The median seconds of one call."""
        end = time.perf_counter() + timer.turn_seconds
        samples = [timer.sample(self._ways[way])]
        while time.perf_counter() < end:
            samples.append(timer.sample(self._ways[way]))
        return statistics.median(samples) / max(self._copies, 1)

    def memory(self) -> tuple[int, int]:
        return self._contender.memory(self._ways[0])

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._contender, method)(*args)

    def timed(self, method: str) -> tuple[float, Any]:
        start = time.perf_counter()
        answer = self.call(method)
        return time.perf_counter() - start, answer

    def peak_resident_bytes(self) -> int:
        return peak_resident_bytes()

    def release(self) -> None:
        self._ways = []
        self._cleanup.close()


def _first_call(workload: Workload, work: Prepared, input_bytes: int) -> FirstCall:
    start = time.perf_counter()
    result = work.launch()
    work.wait()
    seconds = time.perf_counter() - start
    arrays = work.read(result)
    finite = all(np.isfinite(array).all() for array in arrays)
    samples = [workload.sample(array) for array in arrays]
    return FirstCall(work.note, seconds, finite, samples, input_bytes, sum(array.nbytes for array in arrays))
