"""What ours and each peer offer to the benchmark."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from .workloads import Array, Inputs, Workload


class UnsupportedError(Exception):
    """The contender cannot do this workload on the device."""


class MissingError(Exception):
    """The contender is not installed, or cannot use the device."""


@dataclass(frozen=True)
class Prepared:
    """A workload with its inputs already on the device."""

    launch: Callable[[], Any]
    wait: Callable[[], object]
    read: Callable[[Any], list[Array]]
    """Turns what `launch` returned into arrays laid out as the formula's are."""
    note: str = ""


class Contender(Protocol):
    version: str

    def prepare(self, workload: Workload, inputs: Inputs) -> Iterator[Prepared]:
        """Each way it has to do the work, valid until the next. The fastest correct one counts."""
