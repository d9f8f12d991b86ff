"""Runs each call at once: it takes memory from the pool, and appends dispatches to the queue."""

from collections.abc import Callable
from operator import attrgetter

from shadegrad.core.dtypes import Array
from shadegrad.core.planner import Slot
from shadegrad.core.view import View, buffer_sizes
from shadegrad.runtime.execution.context import Context
from shadegrad.runtime.execution.slots import PlannedCall, Supply, bind_slots
from shadegrad.runtime.execution.storage import Storage, tick
from shadegrad.runtime.executors.base import BoundGraph, Executor

_DERIVED_PER_STORAGE = 8
_derived = attrgetter("derived")


class Eager(Executor):
    def allocate(self, device: Context, view: View) -> Storage:
        with device._connection.queue.lock:
            return Storage(device._connection.pool, buffer_sizes(view))

    def upload(self, device: Context, view: View, data: Array) -> Storage:
        return device._connection.store(buffer_sizes(view), data)

    def overwrite(self, device: Context, storage: Storage, data: Array) -> bool:
        storage.upload(device._connection.queue, data)
        return True

    def run(
        self,
        device: Context,
        planned: PlannedCall,
        inputs: list[Storage],
        allocate: Callable[[Slot], Storage] | None = None,
    ) -> list[Storage]:
        """Extends `inputs` to all slots. With `allocate`, that gives each its own storage."""
        connection = device._connection
        if (compiled := planned.steps) is None:
            pairs = zip(planned.plan.stages, planned.labels, strict=True)
            compiled = planned.steps = [connection.steps(stage, labels) for stage, labels in pairs]
        with connection.queue.lock:
            if allocate or (supply := device._supply) is None:
                supply = _supply(device, allocate)
            stages, fresh = bind_slots(planned, inputs, supply)
            buffers = []
            for storage in inputs:
                buffers.append(storage.buffers)
            for changed in planned.changed_inputs:
                inputs[changed].version = tick()
            for stage in stages:
                connection.queue.record(compiled[stage], buffers, device.limits.work)
            for derived, key, storage in fresh:
                if len(derived) >= _DERIVED_PER_STORAGE:
                    del derived[next(iter(derived))]
                derived[key] = storage
        return inputs

    def replay(self, device: Context, bound: BoundGraph) -> None:
        bound.replay.run()

    def check_can_wait(self) -> None:
        return


def _supply(device: Context, allocate: Callable[[Slot], Storage] | None) -> Supply:
    pool, arm = device._connection.pool, device._error_flags.arm
    if allocate:
        return Supply(allocate, arm, _derived, shares=False)
    device._supply = Supply(lambda slot: Storage(pool, slot.sizes, slot.host), arm, _derived, shares=True)
    return device._supply


EAGER = Eager()
