"""Ways to time prepared work, in seconds."""

import statistics
import time
from collections.abc import Callable

from .contender import Prepared

Timer = Callable[[Prepared], float]

WARM_UP_SECONDS = 0.2
SAMPLING_SECONDS = 0.7
FEWEST_SAMPLES = 5
BURST = 128
"""Enough calls to include whole submissions, and too few to fill the queue and wait for the device."""


def call_to_finish(work: Prepared) -> float:
    def sample() -> float:
        start = time.perf_counter()
        result = work.launch()
        work.wait()
        elapsed = time.perf_counter() - start
        del result
        return elapsed

    return _median(sample)


def host_cost(work: Prepared) -> float:
    """The calling thread's CPU time, which leaves out a software driver's threads and any wait."""

    def sample() -> float:
        start = time.thread_time()
        for _ in range(BURST):
            work.launch()
        elapsed = time.thread_time() - start
        work.wait()
        return elapsed / BURST

    return _median(sample)


def _median(sample: Callable[[], float]) -> float:
    _repeat(sample, 1, WARM_UP_SECONDS)
    return statistics.median(_repeat(sample, FEWEST_SAMPLES, SAMPLING_SECONDS))


def _repeat(sample: Callable[[], float], times: int, seconds: float) -> list[float]:
    deadline = time.perf_counter() + seconds
    samples: list[float] = []
    while len(samples) < times or time.perf_counter() < deadline:
        samples.append(sample())
    return samples
