"""What ours and each peer offer to the benchmark."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from .data import Array, Inputs
from .workloads import Workload


class UnsupportedError(Exception):
    """The contender cannot do this workload on the device."""


class MissingError(Exception):
    """The contender is not installed, or cannot use the device."""


class WrongError(Exception):
    """The contender has checked its own result, which is wrong."""


@dataclass(frozen=True)
class Prepared:
    """A workload with its inputs already on the device."""

    launch: Callable[[], Any]
    wait: Callable[[], object]
    read: Callable[[Any], list[Array]]
    """Turns what `launch` returned into arrays, with their elements in the formula's order."""
    note: str = ""


class Contender(Protocol):
    version: str

    def prepare(self, workload: Workload, inputs: Inputs, copies: int, cleanup: ExitStack) -> list[Prepared]:
        """Each way it has to do the work, valid until `cleanup` closes. The fastest correct one counts.

        With no `copies`, a launch is one plain call. Otherwise it is a recorded graph of that many calls,
        each with inputs and results of its own, and `read` gives those of the last.
        """
