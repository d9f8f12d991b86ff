"""Brings the values of views to the host, together with the device's error flags."""

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.view import View
from shadegrad.runtime import host
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.executors.current import current


class PendingRead:
    """One read-back, of values as they are now. Later work may overwrite them, and it may be abandoned."""

    def __init__(self, device: Device, *values: tuple[Storage, View]) -> None:
        current.executor.check_can_wait()
        self._device, self._views = device, [view for _, view in values]
        ranges = [storage.regions(*host.byte_range(view)) if view.size else [] for storage, view in values]
        with device._connection.queue.lock:
            self._read = device._error_flags.start_read(ranges)

    def finish(self) -> list[Array]:
        """Waits for the work that was queued before it, and raises if that met an index out of range."""
        with self._device._connection.queue.lock:
            data = self._device._error_flags.finish_read(self._read)
        return [
            host.decode(each, view) if view.size else np.empty(view.shape, view.dtype.numpy)
            for each, view in zip(data, self._views, strict=True)
        ]


def read(device: Device, storage: Storage, view: View) -> Array:
    return PendingRead(device, (storage, view)).finish()[0]


def overlaps_host(device: Device, submissions: int) -> bool:
    """Whether work of this many submissions runs while the host goes on, and at no cost to the host.

    A software driver would take the host's own cores for it.
    """
    return not device.limits.software and device._connection.queue.takes_at_once(submissions)
