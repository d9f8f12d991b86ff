"""A device: an adapter under a set of limits, on which plans run."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shadegrad.core.cases import Array
from shadegrad.core.errors import ArgumentTypeError, CaptureError, OutOfRangeError
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Plan, Slot
from shadegrad.core.view import View, buffer_sizes
from shadegrad.runtime import tuning
from shadegrad.runtime.backends.base import Adapter
from shadegrad.runtime.execution.connection import Connection
from shadegrad.runtime.execution.pool import Memory
from shadegrad.runtime.execution.queue import Step
from shadegrad.runtime.execution.storage import Storage, tick
from shadegrad.runtime.process import refuse_if_forked
from shadegrad.runtime.trace import capturing

_CACHED_PLANS = 8192
_DERIVED_PER_STORAGE = 8
_opening = threading.RLock()


class Prepared(NamedTuple):
    """A plan with its pipelines."""

    slots: tuple[tuple[Slot, list[int]], ...]
    """The plan's own storages, with the sizes of their buffers."""
    stages: tuple[tuple[frozenset[int], list[Step]], ...]
    """The slots that each stage writes, and its steps."""
    steps: list[Step]
    """Those of all stages."""
    changed_inputs: tuple[int, ...]
    outputs: tuple[tuple[int, View | None], ...]
    """Each result's slot, and its view as a tensor has it."""
    fingerprint: int
    """Of the call's key as text, since Python gives -1 and -2 one hash."""

    def steps_without(self, reused: Set[int]) -> list[Step]:
        """Less those that write slots whose values are there already."""
        return [step for written, own in self.stages if written.isdisjoint(reused) for step in own]


class Device:
    """Get one from `shadegrad.device`."""

    def __init__(
        self, spec: str, adapter: Adapter, base: "Device | None" = None, held_to: Limits | None = None
    ):
        self.spec = spec
        self.backend = spec.partition(":")[0]
        self.name, self.kind, self.driver = adapter.name, adapter.kind, adapter.driver
        self._adapter, self._base, self._held_to = adapter, base, held_to
        self._opened: Connection | None = None
        self._plans: dict[Hashable, Prepared] = {}
        self._alarms: dict[tuple[threading.Thread, str, Storage | None], Storage] = {}
        """By caller and message, and by itself for an alarm that a captured plan owns."""
        self._overheard: WeakKeyDictionary[threading.Thread, list[str]] = WeakKeyDictionary()
        """Problems of a thread's own calls that another thread's read-back found."""

    def __repr__(self) -> str:
        return f"<shadegrad device {self.spec}: {self.name}>"

    def __reduce__(self) -> Any:
        raise ArgumentTypeError("a device and its tensors cannot be pickled; send device.spec and x.numpy()")

    @cached_property
    def limits(self) -> Limits:
        """What plans are made for. Opens the device."""
        real = self._connection.limits
        return real.within(self._held_to) if self._held_to else real

    @cached_property
    def _tuning(self) -> Mapping[str, str]:
        return tuning.load(self.backend, self._adapter, self.limits)

    def synchronize(self) -> None:
        """Waits for all queued work, and raises if a kernel met an index out of range."""
        if capturing.trace:
            raise CaptureError(
                "capture: fn reads a tensor back or waits for the device, which a plan cannot repeat; return "
                "the tensor and read it after the replay, and choose with where() in place of an if"
            )
        queue, thread = self._connection.queue, threading.current_thread()
        with queue.lock:
            queue.finish()
            problems = self._overheard.pop(thread, [])
            raised = set()
            for (caller, message, _), alarm in self._alarms.items():
                flag, value = alarm.download(queue, 0, 8).view(np.int32)
                if flag:
                    raised.add(alarm)
                    problems.append(message.format(value))
                    # Either thread may be the one that uses the result, so both are told.
                    if caller is not thread:
                        self._overheard.setdefault(caller, []).append(problems[-1])
            for alarm in raised:
                alarm.upload(queue, np.zeros(8, np.uint8))
            self._alarms.clear()
            if problems:
                raise OutOfRangeError("; ".join(problems))

    def memory(self) -> Memory:
        """Bytes that tensors hold now and at most, and that idle in the pool."""
        return self._connection.pool.memory()

    def reset_peak_memory(self) -> None:
        self._connection.pool.reset_peak()

    def empty_pool(self) -> None:
        """Gives idle buffers back to the driver."""
        self._connection.pool.empty()

    @cached_property
    def _connection(self) -> Connection:
        if self._base:
            return self._base._connection
        refuse_if_forked()
        with _opening:
            self._opened = self._opened or Connection(self._adapter, self.spec)
        return self._opened

    def _hold_to(self, label: str, limits: Limits) -> "Device":
        """Another device on the same connection, under stricter limits."""
        base = self._base or self
        return Device(f"{base.spec}@{label}", self._adapter, base, limits)

    def _allocate(self, sizes: Sequence[int]) -> Storage:
        if trace := capturing.trace:
            return trace.allocate(self, sizes)
        with self._connection.queue.lock:
            return Storage(self._connection.pool, sizes)

    def _upload(self, sizes: Sequence[int], data: Array) -> Storage:
        trace = capturing.trace
        return trace.upload(self, sizes, data) if trace else self._store(sizes, data)

    def _store(self, sizes: Sequence[int], data: Array) -> Storage:
        connection = self._connection
        with connection.queue.lock:
            storage = Storage(connection.pool, sizes)
            storage.upload(connection.queue, data)
        return storage

    def _prepare(self, plan: Plan, inputs: int, key: Hashable = None, op: str = "") -> Prepared:
        stages = []
        for stage in plan.stages:
            pairs = zip(stage.views, stage.shader.bindings, strict=True)
            written = frozenset(view.slot for view, binding in pairs if binding.access != "read")
            stages.append((written, self._connection.steps(stage, op)))
        changed = tuple({slot for written, _ in stages for slot in written if slot < inputs})
        prepared = Prepared(
            tuple((slot, buffer_sizes(slot.view)) for slot in plan.slots),
            tuple(stages),
            [step for _, steps in stages for step in steps],
            changed,
            tuple((view.slot, view._replace(slot=-1)) if view else (-1, None) for view in plan.outputs),
            hash(repr(key)),
        )
        if key is not None:
            with self._connection.queue.lock:
                if len(self._plans) >= _CACHED_PLANS:
                    del self._plans[next(iter(self._plans))]
                self._plans[key] = prepared
        return prepared

    def _execute(
        self, prepared: Prepared, storages: list[Storage], allocate: Callable[[int], Storage] | None = None
    ) -> None:
        """Queues a plan. `storages` has the inputs', and gets those of the plan's slots."""
        if trace := capturing.trace:
            trace.add(self, prepared, storages)
            return
        connection = self._connection
        with connection.queue.lock:
            buffers = []
            for storage in storages:
                buffers.append(storage.buffers)
            reused: set[int] = set()
            fresh = []
            for (view, source, key, alarm, shares), sizes in prepared.slots:
                if alarm:
                    storage = self._arm(alarm)
                elif shares >= 0 and not allocate:
                    storage = storages[shares]
                elif key and key in storages[source].derived:
                    storage = storages[source].derived[key]
                    reused.add(view.slot)
                else:
                    storage = allocate(view.slot) if allocate else Storage(connection.pool, sizes)
                    if key:
                        fresh.append((storages[source].derived, key, storage))
                storages.append(storage)
                buffers.append(storage.buffers)
            for changed in prepared.changed_inputs:
                storages[changed].derived.clear()
                storages[changed].version = tick()
            steps = prepared.steps_without(reused) if reused else prepared.steps
            connection.queue.record(steps, buffers, self.limits.work)
            for derived, key, storage in fresh:
                if len(derived) >= _DERIVED_PER_STORAGE:
                    del derived[next(iter(derived))]
                derived[key] = storage

    def _arm(self, message: str) -> Storage:
        key = threading.current_thread(), message, None
        if key not in self._alarms:
            self._alarms[key] = self._new_alarm()
        return self._alarms[key]

    def _new_alarm(self) -> Storage:
        return self._store([8], np.zeros(8, np.uint8))

    def _watch(self, message: str, alarm: Storage) -> None:
        """Has the next read-back check, and reset, an alarm that outlives it."""
        self._alarms[threading.current_thread(), message, alarm] = alarm
