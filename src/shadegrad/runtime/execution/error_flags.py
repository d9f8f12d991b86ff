"""Words in which kernels report an index out of range, to be raised at the next read-back."""

import threading
from weakref import WeakKeyDictionary

import numpy as np

from shadegrad.core.errors import OutOfRangeError
from shadegrad.runtime.execution.connection import Connection
from shadegrad.runtime.execution.storage import Storage

_SILENT = np.zeros(8, np.uint8)
"""A flag, and the value for the message."""


class ErrorFlags:
    """The caller holds the queue's lock."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._watched: dict[tuple[threading.Thread, str, Storage | None], Storage] = {}
        """By caller and message, and by itself for an error flag that a captured plan owns."""
        self._overheard: WeakKeyDictionary[threading.Thread, list[str]] = WeakKeyDictionary()
        """Problems of a thread's own calls that another thread's read-back found."""

    def arm(self, message: str) -> Storage:
        """The error flag that this thread's calls share until the next check."""
        key = threading.current_thread(), message, None
        if key not in self._watched:
            self._watched[key] = new_error_flag(self._connection)
        return self._watched[key]

    def watch(self, message: str, error_flag: Storage) -> None:
        """Has the next check read, and reset, an error flag that outlives it."""
        self._watched[threading.current_thread(), message, error_flag] = error_flag

    def check(self) -> None:
        queue, thread = self._connection.queue, threading.current_thread()
        if queue.backend.compile_only:
            self._watched.clear()
        problems = self._overheard.pop(thread, [])
        raised = set()
        for (caller, message, _), error_flag in self._watched.items():
            flag, value = error_flag.download(queue, 0, _SILENT.size).view(np.int32)
            if flag:
                raised.add(error_flag)
                problems.append(message.format(value))
                # Either thread may be the one that uses the result, so both are told.
                if caller is not thread:
                    self._overheard.setdefault(caller, []).append(problems[-1])
        for error_flag in raised:
            error_flag.upload(queue, _SILENT)
        self._watched.clear()
        if problems:
            raise OutOfRangeError("; ".join(problems))


def new_error_flag(connection: Connection) -> Storage:
    return connection.store([_SILENT.size], _SILENT)
