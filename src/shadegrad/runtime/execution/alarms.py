"""Words in which kernels report an index out of range, to be raised at the next read-back."""

import threading
from weakref import WeakKeyDictionary

import numpy as np

from shadegrad.core.errors import OutOfRangeError
from shadegrad.runtime.execution.connection import Connection
from shadegrad.runtime.execution.storage import Storage

_SILENT = np.zeros(8, np.uint8)
"""A flag, and the value for the message."""


class Alarms:
    """The caller holds the queue's lock."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._watched: dict[tuple[threading.Thread, str, Storage | None], Storage] = {}
        """By caller and message, and by itself for an alarm that a captured plan owns."""
        self._overheard: WeakKeyDictionary[threading.Thread, list[str]] = WeakKeyDictionary()
        """Problems of a thread's own calls that another thread's read-back found."""

    def arm(self, message: str) -> Storage:
        """The alarm that this thread's calls share until the next check."""
        key = threading.current_thread(), message, None
        if key not in self._watched:
            self._watched[key] = new_alarm(self._connection)
        return self._watched[key]

    def watch(self, message: str, alarm: Storage) -> None:
        """Has the next check read, and reset, an alarm that outlives it."""
        self._watched[threading.current_thread(), message, alarm] = alarm

    def check(self) -> None:
        queue, thread = self._connection.queue, threading.current_thread()
        if queue.backend.compile_only:
            self._watched.clear()
        problems = self._overheard.pop(thread, [])
        raised = set()
        for (caller, message, _), alarm in self._watched.items():
            flag, value = alarm.download(queue, 0, _SILENT.size).view(np.int32)
            if flag:
                raised.add(alarm)
                problems.append(message.format(value))
                # Either thread may be the one that uses the result, so both are told.
                if caller is not thread:
                    self._overheard.setdefault(caller, []).append(problems[-1])
        for alarm in raised:
            alarm.upload(queue, _SILENT)
        self._watched.clear()
        if problems:
            raise OutOfRangeError("; ".join(problems))


def new_alarm(connection: Connection) -> Storage:
    return connection.store([_SILENT.size], _SILENT)
