"""Ways to time one launch of prepared work, in seconds."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .contender import Prepared

BURST_SECONDS = 0.015
LONGEST_BURST = 32


class Timer(NamedTuple):
    """Contenders take turns, so that a busy spell of the machine falls on all of them."""

    sample: Callable[[Prepared], float]
    turns: int = 9
    turn_seconds: float = 0.06
    enough_seconds: float = 1.5
    """A slow contender takes no more turns once it has had this long."""


def _call_to_finish(work: Prepared) -> float:
    start = time.perf_counter()
    result = work.launch()
    work.wait()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def _throughput(work: Prepared) -> float:
    """Launches back to back, so that the wait at the end hardly counts."""
    once = _call_to_finish(work)
    if once > BURST_SECONDS:
        return once
    burst = min(math.ceil(BURST_SECONDS / once), LONGEST_BURST)
    start = time.perf_counter()
    for _ in range(burst):
        work.launch()
    work.wait()
    return (time.perf_counter() - start) / burst


def _host_cost(burst: int, work: Prepared) -> float:
    """The calling thread's CPU time, which leaves out a software driver's threads and any wait."""
    start = time.thread_time()
    for _ in range(burst):
        work.launch()
    elapsed = time.thread_time() - start
    work.wait()
    return elapsed / burst


LATENCY = Timer(_call_to_finish)
THROUGHPUT = Timer(_throughput, turns=5, turn_seconds=0, enough_seconds=0.4)
# Enough launches to include whole submissions, and too few to fill the queue and wait for the device.
EAGER_COST = Timer(partial(_host_cost, 128))
REPLAY_COST = Timer(partial(_host_cost, 1))
