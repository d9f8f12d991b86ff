"""Keeps Mesa's layers from writing to standard error."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_wayland_noise() -> Iterator[None]:
    """Outside a desktop session, Mesa's device-selection layer prints errors as it looks for Wayland.

    The loader decides on the layer when an instance is created, so that is the call to wrap.
    """
    wanted = ("XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME", "NODEVICE_SELECT")
    if sys.platform != "linux" or any(name in os.environ for name in wanted):
        yield
        return
    os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        os.environ.pop("NODEVICE_SELECT", None)
