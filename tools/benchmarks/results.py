"""What a run found."""

from dataclasses import dataclass, field

from .measure import Measurement
from .worker import BACKENDS


@dataclass
class Comparison:
    name: str
    measurements: dict[str, Measurement]
    target: float | None
    fastest_peer: str | None = field(init=False)
    ratios: dict[str, float] = field(init=False)
    """Our time on each backend over that of the fastest correct peer."""

    def __post_init__(self) -> None:
        times = {name: found.seconds for name, found in self.measurements.items() if found.seconds}
        self.fastest_peer = min(times.keys() - set(BACKENDS), key=times.__getitem__, default=None)
        self.ratios = {
            name: times[name] / times[self.fastest_peer]
            for name in BACKENDS
            if name in times and self.fastest_peer
        }


@dataclass
class Figure:
    """A number about ours alone."""

    section: str
    name: str
    unit: str
    values: dict[str, float | None]
    """By backend; None where ours was wrong or failed."""
    target: float | None
    """The most that it should be."""


@dataclass
class Results:
    setting: dict[str, str]
    """The device, the host and the versions."""
    comparisons: list[Comparison] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Only ours can fail a run."""
