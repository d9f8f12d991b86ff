"""The benchmark as a list of named steps, each of which measures something and records it."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from . import cases, timing
from .device import PhysicalDevice
from .measure import Measurement, Trial
from .results import Comparison, Figure, Results
from .worker import BACKENDS, Worker
from .workloads import Attention, AttentionBackward, Workload

MIB = 1 << 20
HOST = "Host cost of a cached call"
COLD = "First call with empty shader caches"
SCALING = "Ten times the size, over the usual size"
MASKS = f"Attention at {cases.MASKED_TOKENS} x {cases.MASKED_TOKENS}"
MEMORY = "Memory of the causal attention backward beyond its inputs and results, one head of 64"

Values = dict[str, float | None]


class Bench:
    def __init__(self, device: PhysicalDevice, workers: Mapping[str, Worker], results: Results) -> None:
        self._device = device
        self._workers = workers
        self._results = results
        self._backends = [name for name in BACKENDS if name in workers]

    def compare(self, workload: Workload, target: float | None) -> None:
        trial = Trial.of(workload, timing.call_to_finish)
        measurements = {name: self._measure(worker, trial) for name, worker in self._workers.items()}
        self._results.comparisons.append(Comparison(workload.name, measurements, target))

    def host_cost(self, workload: Workload) -> None:
        seconds = _pick(self._ours(Trial.of(workload, timing.host_cost)), "seconds", 1e6)
        self._record(HOST, workload.name, "us", seconds, cases.HOST_MICROSECONDS)

    def cold_compile(self, workload: Workload) -> None:
        trial = Trial.of(workload, None)
        found = {}
        for backend in self._backends:
            with tempfile.TemporaryDirectory() as empty:
                no_caches = {
                    "SHADEGRAD_CACHE_DIR": empty,
                    "MESA_SHADER_CACHE_DISABLE": "true",
                    "__GL_SHADER_DISK_CACHE": "0",
                }
                with Worker(backend, self._device, no_caches) as worker:
                    found[backend] = self._measure(worker, trial)
        self._record(COLD, workload.name, "s", _pick(found, "first_call_seconds"), cases.COLD_SECONDS)

    def scaling(self, usual: Workload, tenfold: Workload) -> None:
        small, large = (self._ours(Trial.of(size, timing.call_to_finish, True)) for size in (usual, tenfold))
        for label, quantity in (("time", "seconds"), ("peak memory", "peak_bytes")):
            ratios = _ratios(_pick(large, quantity), _pick(small, quantity))
            self._record(SCALING, f"{tenfold.name}: {label}", "x", ratios, 10 * cases.LINEAR_SLACK)

    def masks(self, heads: int) -> None:
        def seconds(kind: type[Attention | AttentionBackward], **options: bool | int) -> Values:
            workload = kind(heads, heads, cases.MASKED_TOKENS, cases.MASKED_TOKENS, **options)
            return _pick(self._ours(Trial.of(workload, timing.call_to_finish)), "seconds")

        unmasked = {}
        for direction, kind in (("forward", Attention), ("backward", AttentionBackward)):
            unmasked[direction] = seconds(kind)
            for label, (options, target) in cases.MASKS.items():
                shares = _ratios(seconds(kind, **options), unmasked[direction])
                self._record(MASKS, f"{direction}, {label}, over unmasked", "x", shares, target)
        ratios = _ratios(unmasked["backward"], unmasked["forward"])
        self._record(MASKS, "backward over forward, unmasked", "x", ratios, cases.BACKWARD_OVER_FORWARD)

    def backward_memory(self) -> None:
        extra = {}
        for tokens in cases.BACKWARD_MEMORY_TOKENS:
            trial = Trial.of(AttentionBackward(1, 1, tokens, tokens, causal=True), None, True)
            extra[tokens] = _pick(self._ours(trial), "extra_bytes", 1 / MIB)
            self._record(MEMORY, f"{tokens} tokens", "MiB", extra[tokens], None)
        short, long = cases.BACKWARD_MEMORY_TOKENS
        growth = _ratios(extra[long], extra[short])
        self._record(MEMORY, f"{long} over {short}", "x", growth, long / short * cases.LINEAR_SLACK)

    def _ours(self, trial: Trial) -> dict[str, Measurement]:
        return {backend: self._measure(self._workers[backend], trial) for backend in self._backends}

    def _measure(self, worker: Worker, trial: Trial) -> Measurement:
        found = worker.measure(trial)
        self._results.setting[worker.name] = worker.version
        if worker.name in BACKENDS and found.status != "ok":
            self._results.failures.append(
                f"{worker.name}, {trial.workload.name}: {found.status}: {found.note}"
            )
        return found

    def _record(self, section: str, name: str, unit: str, values: Values, target: float | None) -> None:
        self._results.figures.append(Figure(section, name, unit, values, target))


def steps(large: bool) -> Iterator[tuple[str, Callable[[Bench], None]]]:
    for workload, target in (cases.LARGE if large else cases.AGAINST_PEERS).items():
        yield f"peers: {workload.name}", partial(Bench.compare, workload=workload, target=target)
    for workload in cases.TINY:
        yield f"host: {workload.name}", partial(Bench.host_cost, workload=workload)
    for workload in cases.COLD:
        yield f"cold: {workload.name}", partial(Bench.cold_compile, workload=workload)
    for usual, tenfold in cases.TENFOLD.items():
        yield f"scaling: {usual.name}", partial(Bench.scaling, usual=usual, tenfold=tenfold)
    # With few heads a real GPU is mostly idle, and skipping tiles saves it no time.
    yield "masks: attention", partial(Bench.masks, heads=32 if large else 2)
    yield "memory: attention_backward", Bench.backward_memory


def _pick(measurements: Mapping[str, Measurement], quantity: str, scale: float = 1) -> Values:
    values = {name: getattr(found, quantity) for name, found in measurements.items()}
    return {name: None if value is None else value * scale for name, value in values.items()}


def _ratios(above: Values, below: Values) -> Values:
    return {
        name: None if value is None or not below[name] else value / below[name]
        for name, value in above.items()
    }
