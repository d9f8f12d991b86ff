"""Brings the values of a view to the host."""

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.view import View
from shadegrad.runtime import host
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.storage import Storage


def read(device: Device, storage: Storage, view: View) -> Array:
    """Waits for the device, and raises if a kernel has met an index out of range."""
    device.synchronize()
    if view.size == 0:
        return np.empty(view.shape, view.dtype.numpy)
    return host.decode(storage.download(device._connection.queue, *host.byte_range(view)), view)
