"""Keeps forks and Ctrl-C from leaving a driver in a broken state."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from shadegrad.core.errors import ForkError

_driver_objects: list[object] = []
_forked = False


def uses_driver(owner: object) -> None:
    """Notes that `owner` holds driver handles, which a forked child must neither use nor free."""
    _driver_objects.append(owner)


def refuse_if_forked() -> None:
    if _forked:
        raise ForkError(
            "this process was forked after a GPU driver was loaded, and drivers do not survive a fork; "
            "start workers with multiprocessing.get_context('spawn'), or fork before using shadegrad"
        )


def _after_fork() -> None:
    global _forked
    if _driver_objects:
        _forked = True
        # Destructors would wait for driver threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_driver_objects))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def uninterrupted(action: Callable[..., None], *arguments: Any) -> None:
    """Runs a short action, and delivers any Ctrl-C after it: a batch must go out exactly once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        action(*arguments)
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *received: caught.append(received))
    try:
        action(*arguments)
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
