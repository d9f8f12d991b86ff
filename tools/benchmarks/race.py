"""Checks each contender's result, and only then times them, in turns."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .data import Array
from .session import FirstCall
from .timing import Timer
from .worker import NoAnswerError, Worker
from .workloads import Workload


@dataclass
class Measurement:
    status: str
    """ok, wrong, unsupported, missing or failed."""
    note: str = ""
    turns: list[float] = field(default_factory=list)
    first_call_seconds: float | None = None
    moved_bytes: int | None = None
    """The inputs and the results of one call."""
    peak_bytes: int | None = None
    extra_bytes: int | None = None
    """The peak, less the inputs and the results."""

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.turns) if self.turns and self.status == "ok" else None


def race(
    workers: Sequence[Worker],
    workload: Workload,
    timer: Timer | None,
    distinct_bytes: int = 0,
    with_memory: bool = False,
) -> dict[str, Measurement]:
    """Each one's fastest correct way. Only ours can report its memory."""
    # All compile and upload at once, while the formula is worked out here.
    for worker in workers:
        worker.send("prepare", workload, distinct_bytes)
    expected = workload.expected(workload.inputs())
    ways: dict[Worker, list[Measurement]] = {}
    for worker in workers:
        try:
            calls = worker.receive()
            ways[worker] = [judge(call, expected, workload.tolerance) for call in calls]
            if with_memory:
                before, peak = worker.ask("memory")
                ways[worker][0].peak_bytes = peak
                ways[worker][0].extra_bytes = peak - before - calls[0].result_bytes
        except NoAnswerError as error:
            ways[worker] = [Measurement(error.status, error.note)]
    if timer:
        _take_turns(ways, timer)
    for worker in workers:
        worker.release()
    return {
        worker.name: min(found, key=lambda way: (way.status != "ok", way.seconds or 0))
        for worker, found in ways.items()
    }


def judge(call: FirstCall, expected: list[Array], tolerance: float) -> Measurement:
    shapes = [array.shape for array in call.samples]
    if shapes != [array.shape for array in expected]:
        return Measurement("wrong", f"the result has shapes {shapes}")
    if not call.finite:
        return Measurement("wrong", "the result is not finite")
    for actual, wanted in zip(call.samples, expected, strict=True):
        nmse = np.square(actual - wanted).sum() / np.square(wanted).sum()
        if not nmse <= tolerance:
            return Measurement("wrong", f"NMSE {nmse:.1e}, above {tolerance:.0e}")
    return Measurement("ok", call.note, [], call.seconds, call.input_bytes + call.result_bytes)


def _take_turns(ways: dict[Worker, list[Measurement]], timer: Timer) -> None:
    spent = {(worker, index): 0.0 for worker, found in ways.items() for index in range(len(found))}
    for _ in range(timer.turns):
        for worker, index in spent:
            way = ways[worker][index]
            if way.status == "ok" and spent[worker, index] < timer.enough_seconds:
                start = time.perf_counter()
                try:
                    way.turns.append(worker.ask("turn", index, timer))
                except NoAnswerError as error:
                    ways[worker] = [Measurement(error.status, error.note)] * len(ways[worker])
                spent[worker, index] += time.perf_counter() - start
