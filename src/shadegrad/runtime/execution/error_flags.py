"""Words in which kernels report an index out of range, to be raised at the next read-back."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import OutOfRangeError
from shadegrad.runtime.backends.base import Region
from shadegrad.runtime.execution.connection import Connection
from shadegrad.runtime.execution.gather import Gather
from shadegrad.runtime.execution.storage import Storage

_CLEAR = np.zeros(8, np.uint8)
"""A flag, and the value for the message."""


class CheckedRead(NamedTuple):
    """A read-back under way, whose last ranges are error flags."""

    gather: Gather
    ranges: int
    """How many the caller asked for."""
    flags: list[tuple[threading.Thread, str, int]]
    """The caller and the message of each, and the index of its range."""


class ErrorFlags:
    """The caller holds the queue's lock."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._watched: dict[tuple[threading.Thread, str, Storage | None], Storage] = {}
        """By caller and message, and by itself for an error flag that a captured plan owns."""
        self._unchecked: deque[CheckedRead] = deque()
        """Reads whose flags nobody has looked at, the oldest first."""
        self._problems: WeakKeyDictionary[threading.Thread, list[str]] = WeakKeyDictionary()
        """What each thread has yet to be told."""

    def arm(self, message: str) -> Storage:
        """The error flag that this thread's calls share until the next read-back."""
        key = threading.current_thread(), message, None
        if key not in self._watched:
            self._watched[key] = new_error_flag(self._connection)
        return self._watched[key]

    def watch(self, message: str, error_flag: Storage) -> None:
        """Has the next read-back check, and reset, an error flag that outlives it."""
        self._watched[threading.current_thread(), message, error_flag] = error_flag

    def start_read(self, ranges: Sequence[Sequence[Region]] = ()) -> CheckedRead:
        """Starts one read-back of these ranges and of all watched flags. It need never be finished.

        The device resets the flags as it reads them. The host would be too late, and would wipe out what
        the work queued in the meantime has reported.
        """
        queue = self._connection.queue
        if queue.backend.compile_only:
            self._watched.clear()
        indices = {flag: len(ranges) + at for at, flag in enumerate(dict.fromkeys(self._watched.values()))}
        regions = [(flag.buffers[0], 0, _CLEAR.size) for flag in indices]
        read = CheckedRead(
            Gather(queue, [*ranges, *([region] for region in regions)], cleared=regions),
            len(ranges),
            [(caller, message, indices[flag]) for (caller, message, _), flag in self._watched.items()],
        )
        # In this order, a flag is watched or in a started read wherever Ctrl-C falls.
        self._unchecked.append(read)
        read.gather.start()
        self._watched.clear()
        return read

    def finish_read(self, read: CheckedRead) -> list[Array]:
        """The bytes of its ranges. Raises what its flags show, and those of the reads before it."""
        thread = threading.current_thread()
        data = read.gather.finish()
        while any(each is read for each in self._unchecked):
            oldest = self._unchecked[0]
            if oldest.gather.started:
                self._note_problems(oldest, data if oldest is read else oldest.gather.finish(), thread)
            self._unchecked.popleft()
        if problems := self._problems.pop(thread, None):
            raise OutOfRangeError("; ".join(problems))
        return data[: read.ranges]

    def _note_problems(self, read: CheckedRead, data: list[Array], reader: threading.Thread) -> None:
        for caller, message, index in read.flags:
            raised, value = data[index].view(np.int32).tolist()
            if raised:
                # Either thread may be the one that uses the result, so both are told.
                for thread in {caller, reader}:
                    self._problems.setdefault(thread, []).append(message.format(value))


def new_error_flag(connection: Connection) -> Storage:
    return connection.store([_CLEAR.size], _CLEAR)
