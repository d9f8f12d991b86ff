"""The interface through which tensors and the tape reach a device or a graph."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shadegrad.core.dtypes import Array
from shadegrad.core.view import View
from shadegrad.runtime.execution.context import Context
from shadegrad.runtime.execution.replay import Replay
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.graph import Graph
from shadegrad.runtime.plannable import PlannedOp

Slots = Sequence[Storage] | Mapping[int, Storage]


class BoundGraph(NamedTuple):
    graph: Graph
    storages: Mapping[Storage, Storage]
    """Where the values of its inputs, results and constants are."""
    replay: Replay


class Executor(ABC):
    device: Any = None
    """The one device that it works on, if it is tied to one."""
    journal: Any = None
    """Where the tape keeps aside what it changes, if the calls do not run now."""

    @abstractmethod
    def allocate(self, device: Context, view: View) -> Storage:
        """For a fresh view. It is not yet written."""

    @abstractmethod
    def upload(self, device: Context, view: View, data: Array) -> Storage:
        """For a fresh view, from its bytes."""

    @abstractmethod
    def run(self, device: Context, planned: PlannedOp, inputs: list[Storage]) -> Slots:
        """Gives the storages of at least the inputs and the results."""

    @abstractmethod
    def replay(self, device: Context, bound: BoundGraph) -> None:
        """The caller holds the queue's lock."""

    @abstractmethod
    def check_can_wait(self) -> None:
        """Comes before a read-back, or a wait for the device."""

    def overwrite(self, device: Context, storage: Storage, data: Array) -> bool:
        """Stores bytes in a storage without an op call, if it can."""
        return False

    def version(self, storage: Storage) -> int:
        """As the calls so far leave it."""
        return storage.version

    def stay_on(self, device: Context) -> None:
        """Raises if it cannot work on this device too."""
        return

    def new_scope(self) -> None:
        """No later call may be shared with an earlier one."""
        return
