"""A dry run, in which tensors take no memory and nothing runs. Functions of them can be traced as usual."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import DeviceError
from shadegrad.core.view import View, buffer_sizes
from shadegrad.runtime.backends.base import Buffer
from shadegrad.runtime.execution.context import Context
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.executors.base import BoundGraph, Executor, Slots
from shadegrad.runtime.executors.current import using
from shadegrad.runtime.graph import Virtual
from shadegrad.runtime.plannable import PlannedOp

_NO_VALUES = "the tensors of a dry run have no values"


class Placeholder(Virtual):
    """It stands for real storage, so any graph may close over it."""

    __slots__ = ()

    @property
    def buffers(self) -> list[Buffer]:  # type: ignore[override]
        raise DeviceError(_NO_VALUES)


class DryRun(Executor):
    def __init__(self) -> None:
        self._alive: WeakSet[Storage] = WeakSet()

    @property
    def memory(self) -> int:
        """The bytes that its tensors would take now."""
        return sum(self.buffer_sizes)

    @property
    def buffer_sizes(self) -> list[int]:
        return [size for storage in self._alive for size in storage.sizes]

    def allocate(self, device: Context, view: View) -> Storage:
        self._alive.add(storage := Placeholder(buffer_sizes(view)))
        return storage

    def upload(self, device: Context, view: View, data: Array) -> Storage:
        return self.allocate(device, view)

    def run(self, device: Context, planned: PlannedOp, inputs: list[Storage]) -> Slots:
        results = {slot.view.slot: self.allocate(device, slot.view) for slot in planned.new_results}
        return dict(enumerate(inputs)) | results

    def replay(self, device: Context, bound: BoundGraph) -> None:
        return

    def check_can_wait(self) -> None:
        raise DeviceError(_NO_VALUES)


@contextmanager
def dry_run() -> Iterator[DryRun]:
    with using(executor := DryRun()):
        yield executor
