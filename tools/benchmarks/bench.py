"""What a section measures with."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from . import timing
from .cases import ModelSizes
from .deadline import Deadline
from .device import PhysicalDevice
from .race import Measurement, race
from .results import BACKENDS, Results, Row, Values
from .worker import Worker
from .workloads import Workload

MIB = 1 << 20

Found = dict[str, Measurement]


class Case(NamedTuple):
    """Stands for a workload that has no formula, such as a whole model."""

    name: str


@dataclasses.dataclass
class Bench:
    device: PhysicalDevice
    sizes: ModelSizes
    deadline: Deadline
    workers: Mapping[str, Worker]
    results: Results
    _replayed: dict[Workload, Found] = dataclasses.field(default_factory=dict)

    @property
    def backends(self) -> list[str]:
        return [name for name in BACKENDS if name in self.workers]

    def race(
        self, workload: Workload, timer: timing.Timer | None, names: Iterable[str] = BACKENDS, **options: int
    ) -> Found:
        workers = [self.workers[name] for name in names if name in self.workers]
        return self.noted(workload, race(workers, workload, timer, **options))

    def replay(self, workload: Workload, names: Iterable[str]) -> Found:
        """As recorded graphs over more memory than any cache holds. Sections share these measurements."""
        names = [name for name in names if name in self.workers]
        if not self._replayed.get(workload, {}).keys() >= set(names):
            self._replayed[workload] = self.race(
                workload, timing.THROUGHPUT, names, distinct_bytes=self.sizes.distinct_bytes
            )
        return {name: self._replayed[workload][name] for name in names}

    def noted(self, workload: Workload | Case, found: Found) -> Found:
        """Anything amiss with ours fails the run."""
        for name, each in found.items():
            if name in BACKENDS and each.status != "ok":
                self.results.failures.append(f"{name}, {workload.name}: {each.status}: {each.note}")
        return found


def both(target: float) -> dict[str, float]:
    return dict.fromkeys(BACKENDS, target)


def pick(found: Found, quantity: str = "seconds", scale: float = 1.0) -> Values:
    return {
        name: getattr(each, quantity) * scale if each.status == "ok" else each.status
        for name, each in found.items()
    }


def ratios(above: Values, below: Values) -> Values:
    def ratio(first: float | str, second: float | str) -> float | str:
        return first if isinstance(first, str) else second if isinstance(second, str) else first / second

    return {name: ratio(value, below[name]) for name, value in above.items()}


def speed_up(workload: Workload | Case, found: Found, least: dict[str, float], unit: str = "x") -> Row:
    """Our speed over that of the fastest correct peer, as a factor or in percent."""
    peers = {name: each for name, each in found.items() if name not in BACKENDS}
    best = min((each.seconds for each in peers.values() if each.seconds), default=None)
    if best is not None:
        best *= 100 if unit == "%" else 1
    elif peers and all(each.status in ("unsupported", "wrong") for each in peers.values()):
        best = "no rival"
    else:
        best = "no peer"
    ours = pick({name: each for name, each in found.items() if name in BACKENDS})
    values = {name: each if isinstance(each, str) else best for name, each in ours.items()}
    notes = [
        f"{name}, {workload.name}: {each.note}"
        for name, each in peers.items()
        if each.note and each.status not in ("missing", "unsupported")
    ]
    return Row(workload.name, ratios(values, ours), unit, least, {}, pick(found, scale=1e3), notes)
