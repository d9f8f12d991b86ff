"""A device: an adapter under a set of limits, on which plans run."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentTypeError, CaptureError
from shadegrad.core.limits import Limits
from shadegrad.runtime import advice, tuning, vetting
from shadegrad.runtime.backends.base import Adapter
from shadegrad.runtime.execution.connection import Connection, Prepared
from shadegrad.runtime.execution.error_flags import ErrorFlags
from shadegrad.runtime.execution.kernels import CompiledKernel
from shadegrad.runtime.execution.pool import Memory
from shadegrad.runtime.execution.storage import Storage, tick
from shadegrad.runtime.process import refuse_if_forked
from shadegrad.runtime.trace import capturing

_CACHED_PLANS = 8192
_DERIVED_PER_STORAGE = 8
_opening = threading.RLock()


class Device:
    """Get one from `shadegrad.device`."""

    spec: str
    """What `shadegrad.device` takes to give this one, such as "vulkan:0"."""
    backend: str
    name: str
    kind: str
    """One of "discrete", "integrated", "virtual", "software" and "other"."""
    driver: str

    def __init__(
        self, spec: str, adapter: Adapter, base: "Device | None" = None, held_to: Limits | None = None
    ):
        self.spec = spec
        self.backend = spec.partition(":")[0]
        self.name, self.kind, self.driver = adapter.name, adapter.kind, adapter.driver
        self._adapter, self._base, self._held_to = adapter, base, held_to
        self._opened: Connection | None = None
        self._faults: dict[str, str] | None = None
        """Once it is vetted, the features that were turned off, each with the check that it failed."""
        self._plans: dict[Hashable, Prepared] = {}

    def __repr__(self) -> str:
        return f"<shadegrad device {self.spec}: {self.name}>"

    def __copy__(self) -> "Device":
        return self

    def __deepcopy__(self, memo: Any) -> "Device":
        return self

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
        queue = self._connection.queue
        with queue.lock:
            queue.finish()
            self._error_flags.check()

    def memory(self) -> Memory:
        """Bytes that tensors hold now and at most, and that idle in the pool."""
        return self._connection.pool.memory()

    def reset_peak_memory(self) -> None:
        """Lowers the peak to what is in use."""
        self._connection.pool.reset_peak()

    def empty_pool(self) -> None:
        """Gives idle buffers back to the driver."""
        self._connection.pool.empty()

    def compiled_kernels(self) -> list[CompiledKernel]:
        """Every kernel that has been compiled for it, the oldest first."""
        return list(self._connection.kernels.values())

    @cached_property
    def _connection(self) -> Connection:
        if self._base:
            return self._base._connection
        refuse_if_forked()
        with _opening:
            self._opened = self._opened or Connection(self._adapter, self.spec)
            if self._faults is None:
                self._vet(self._opened)
                advice.give_once(self._adapter)
        return self._opened

    def _vet(self, connection: Connection) -> None:
        """The checks leave no mark on a capture or a profile that is under way, nor on the memory's peak."""

        def stand_in(limits: Limits) -> Device:
            device = Device(self.spec, self._adapter)
            device._connection, device.limits, device._tuning = connection, limits, {}
            return device

        found = {}
        if not connection.queue.backend.compile_only:
            trace, capturing.trace, connection.queue.profiled = capturing.trace, None, False
            try:
                found = vetting.faults(self.backend, self._adapter, connection.limits, stand_in)
            finally:
                capturing.trace, connection.queue.profiled = trace, True
            connection.pool.reset_peak()
        connection.limits, self._faults = vetting.without(connection.limits, *found), found

    @cached_property
    def _error_flags(self) -> ErrorFlags:
        """Only under the queue's lock, so that there is never a second."""
        return ErrorFlags(self._connection)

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
        return trace.upload(self, sizes, data) if trace else self._connection.store(sizes, data)

    def _keep(self, key: Hashable, prepared: Prepared) -> None:
        with self._connection.queue.lock:
            if len(self._plans) >= _CACHED_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = prepared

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
            for (view, source, key, error_flag, shares), sizes in prepared.slots:
                if error_flag:
                    storage = self._error_flags.arm(error_flag)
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
