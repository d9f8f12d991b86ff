"""A device: an adapter under a set of limits, on which plans run."""

import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from shadegrad.core.errors import ArgumentTypeError, DeviceError
from shadegrad.core.limits import Limits
from shadegrad.runtime import advice, tuning, vetting
from shadegrad.runtime.backends.base import Adapter, Backend
from shadegrad.runtime.execution.connection import Connection
from shadegrad.runtime.execution.context import Context
from shadegrad.runtime.execution.kernels import CompiledKernel
from shadegrad.runtime.execution.pool import Memory
from shadegrad.runtime.executors.current import current, using
from shadegrad.runtime.executors.eager import EAGER
from shadegrad.runtime.process import refuse_if_forked

_opening = threading.RLock()


class Device(Context):
    """Get one from `shadegrad.device`."""

    backend: str
    name: str
    kind: str
    """One of "discrete", "integrated", "virtual", "software" and "other"."""
    driver: str

    def __init__(
        self, spec: str, adapter: Adapter, base: "Device | None" = None, held_to: Limits | None = None
    ):
        super().__init__(spec)
        self.backend = spec.partition(":")[0]
        self.name, self.kind, self.driver = adapter.name, adapter.kind, adapter.driver
        self._adapter, self._base, self._held_to = adapter, base, held_to
        self._opened: Connection | None = None
        self._faults: dict[str, str] | None = None
        """Once it is vetted, the features that were turned off, each with the check that it failed."""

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
        current.executor.check_can_wait()
        queue = self._connection.queue
        with queue.lock:
            read = self._error_flags.start_read()
            queue.finish()
            self._error_flags.finish_read(read)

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
            connection.queue.profiled = False
            try:
                with using(EAGER):
                    found = vetting.faults(self.backend, self._adapter, connection.limits, stand_in)
            finally:
                connection.queue.profiled = True
            connection.pool.reset_peak()
        connection.limits, self._faults = vetting.without(connection.limits, *found), found

    def _hold_to(self, label: str, limits: Limits) -> "Device":
        """Another device on the same connection, under stricter limits."""
        base = self._base or self
        return Device(f"{base.spec}@{label}", self._adapter, base, limits)


def free_bytes(device: Device, host: bool = False) -> int:
    """What could still be allocated on it, or in the host memory that its kernels can bind."""
    return device._connection.pool.free_bytes(host)


def planning_device(limits: Limits) -> Device:
    """A device that is nothing but limits, for a dry run."""

    def refuse(_: Limits) -> Backend:
        raise DeviceError("this device only plans; use it in a dry run")

    adapter = Adapter("a device for planning", "other", 0, "", limits, refuse)
    device = Device("planning:0", adapter)
    device.limits, device._tuning = limits, {}
    return device
