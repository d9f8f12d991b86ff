"""When a driver's device is closed, and what happens to it at exit."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shadegrad.core.errors import DeviceError


def close_with(owner: object, device: Any) -> "weakref.finalize[..., object]":
    """Closes `device` once `owner` is collected; not at exit, when other handlers may still free tensors."""
    closer = weakref.finalize(owner, _in_own_process, os.getpid(), device.close)
    closer.atexit = False
    return closer


def finish_at_exit(owner: object, device: Any, wait: Callable[[], object]) -> None:
    """A software driver's threads crash if the libraries under them shut down while they run."""
    weakref.finalize(owner, _in_own_process, os.getpid(), lambda: device.lost or wait())


def _in_own_process(pid: int, action: Callable[[], object]) -> None:
    # A forked child has none of the driver's threads, and would wait for them for ever.
    if pid == os.getpid():
        with suppress(DeviceError):
            action()
