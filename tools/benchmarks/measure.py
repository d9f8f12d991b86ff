"""Checks one contender's result, and only then times it."""

import time
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .contender import Contender, Prepared, UnsupportedError
from .timing import Timer
from .workloads import Array, Inputs, Workload


@dataclass(frozen=True)
class Trial:
    workload: Workload
    inputs: Inputs
    expected: list[Array]
    timer: Timer | None
    with_memory: bool = False
    """For ours only: the peers do not report their memory."""

    @classmethod
    def of(cls, workload: Workload, timer: Timer | None, with_memory: bool = False) -> "Trial":
        inputs = workload.inputs(np.random.default_rng(0))
        return cls(workload, inputs, workload.expected(inputs), timer, with_memory)


@dataclass
class Measurement:
    status: Literal["ok", "wrong", "unsupported", "missing", "failed"]
    note: str = ""
    nmse: float | None = None
    seconds: float | None = None
    first_call_seconds: float | None = None
    peak_bytes: int | None = None
    extra_bytes: int | None = None
    """The peak, less the inputs and the results."""


def measure(contender: Contender, trial: Trial) -> Measurement:
    try:
        ways = [_measure(contender, work, trial) for work in contender.prepare(trial.workload, trial.inputs)]
    except UnsupportedError as error:
        return Measurement("unsupported", str(error))
    return min(ways, key=lambda way: (way.status != "ok", way.seconds or 0))


def _measure(contender: Contender, work: Prepared, trial: Trial) -> Measurement:
    start = time.perf_counter()
    result = work.launch()
    work.wait()
    first_call_seconds = time.perf_counter() - start
    arrays = work.read(result)
    del result

    if [array.shape for array in arrays] != [array.shape for array in trial.expected]:
        return Measurement("wrong", f"the result has shapes {[array.shape for array in arrays]}")
    if not all(np.isfinite(array).all() for array in arrays):
        return Measurement("wrong", "the result is not finite")
    nmse = max(map(_nmse, arrays, trial.expected))
    if nmse > trial.workload.tolerance:
        return Measurement("wrong", f"NMSE {nmse:.1e}, above {trial.workload.tolerance:.0e}", nmse)

    measurement = Measurement("ok", work.note, nmse, first_call_seconds=first_call_seconds)
    if trial.timer:
        measurement.seconds = trial.timer(work)
    if trial.with_memory:
        before, measurement.peak_bytes = contender.memory(work)
        measurement.extra_bytes = measurement.peak_bytes - before - sum(array.nbytes for array in arrays)
    return measurement


def _nmse(actual: Array, expected: Array) -> float:
    return float(np.square(actual - expected).sum() / np.square(expected).sum())
