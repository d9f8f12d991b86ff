"""Reuses buffers. One queue orders all work, so a buffer can be handed out again while still in flight."""

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from shadegrad.core.errors import OutOfMemoryError
from shadegrad.core.integers import round_up
from shadegrad.core.view import BUFFER_GRAIN
from shadegrad.runtime.backends.base import Adapter, Buffer
from shadegrad.runtime.execution.capacity import capacity, host_capacity
from shadegrad.runtime.execution.queue import Queue

_LARGE_BYTES = 4 << 20
"""Buffers from this size on take most of a device, so they must waste little."""
_SPARE_BYTES = 256 << 20
"""Idle buffers may always take this much, or as much as was ever in use."""


@dataclass(frozen=True)
class Memory:
    """Bytes of device memory."""

    in_use: int
    peak: int
    pooled: int


@lru_cache(maxsize=4096)
def _size_class(size: int, largest: int) -> int:
    """Sizes 12.5% apart at most, so that a growing tensor often fits again, and large ones 1.6% apart."""
    grain = max(BUFFER_GRAIN, 1 << max(size.bit_length() - (4 if size < _LARGE_BYTES else 7), 0))
    return min(round_up(max(size, 1), grain), largest)


class _Lender(ABC):
    """The buffers of one kind of memory."""

    def __init__(self, queue: Queue, adapter: Adapter) -> None:
        self._queue, self._adapter = queue, adapter
        self._largest = adapter.limits.buffer_bytes // BUFFER_GRAIN * BUFFER_GRAIN
        self.capacity = self._measure(0)
        self._idle: defaultdict[int, list[Buffer]] = defaultdict(list)
        self._sizes: dict[Buffer, int] = {}
        self._lent: dict[weakref.ref[object], list[Buffer]] = {}
        self._returned: deque[weakref.ref[object]] = deque()
        self._in_use = self._peak = self._pooled = 0

    @abstractmethod
    def _measure(self, held: int) -> int:
        """The capacity as it is now, of which `held` bytes are allocated."""

    @abstractmethod
    def _new_buffer(self, size: int) -> Buffer: ...

    @abstractmethod
    def _out_of_memory(self, wanted: int) -> OutOfMemoryError: ...

    def rounded(self, size: int) -> int:
        """The bytes that it takes for a buffer of this size."""
        return _size_class(size, self._largest)

    def lend(self, owner: object, sizes: Sequence[int]) -> list[Buffer]:
        """Buffers of at least these sizes, while `owner` lives. The caller holds the queue's lock."""
        if self._returned:
            self._collect()
        # An owner can die at any point of any thread. This callback takes no lock and, being no Python
        # code, cannot swallow a Ctrl-C as a destructor would.
        loan = weakref.ref(owner, self._returned.append)
        lent = self._lent[loan] = []
        for wanted in sizes:
            size = _size_class(wanted, self._largest)
            if idle := self._idle[size]:
                lent.append(idle.pop())
                self._pooled -= size
            else:
                try:
                    lent.append(self._allocate(size, sum(sizes[len(lent) :])))
                except OutOfMemoryError:
                    # The traceback keeps the owner alive.
                    self._returned.append(loan)
                    raise
            self._in_use += size
        if self._in_use > self._peak:
            self._peak = self._in_use
        return lent

    def _allocate(self, size: int, wanted: int) -> Buffer:
        if self._in_use + wanted > self.capacity:
            self._raise_capacity()
        if self._in_use + wanted > self.capacity:
            raise self._out_of_memory(wanted)
        if self._pooled > min(max(_SPARE_BYTES, self._peak), self.capacity - self._in_use - size):
            self._give_back()
        try:
            buffer = self._new_buffer(size)
        except OutOfMemoryError:
            self._give_back()
            try:
                buffer = self._new_buffer(size)
            except OutOfMemoryError as error:
                raise self._out_of_memory(wanted) from error
        self._sizes[buffer] = size
        return buffer

    def _raise_capacity(self) -> None:
        """Another program may have let go of memory. One that takes more does not end a run that fitted."""
        if self._adapter.kind != "software":
            self.capacity = max(self.capacity, self._measure(self._in_use + self._pooled))

    def _free_bytes(self) -> int:
        with self._queue.lock:
            self._collect()
            self._raise_capacity()
            return max(0, self.capacity - self._in_use)

    def _collect(self) -> None:
        while self._returned:
            for buffer in self._lent.pop(self._returned.popleft(), ()):
                size = self._sizes[buffer]
                self._idle[size].append(buffer)
                self._in_use -= size
                self._pooled += size

    def _give_back(self) -> None:
        """Frees every idle buffer."""
        with self._queue.lock:
            self._collect()
            self._queue.finish()
            for size, idle in self._idle.items():
                while idle:
                    buffer = idle.pop()
                    self._pooled -= size
                    del self._sizes[buffer]
                    self._queue.backend.free(buffer)

    def memory(self) -> Memory:
        with self._queue.lock:
            self._collect()
            return Memory(self._in_use, self._peak, self._pooled)

    def reset_peak(self) -> None:
        self._peak = self.memory().in_use


class HostPool(_Lender):
    """Buffers in the system's memory that kernels can bind."""

    def _measure(self, held: int) -> int:
        return host_capacity(self._adapter, held) if "host_memory" in self._adapter.limits.features else 0

    def _new_buffer(self, size: int) -> Buffer:
        return self._queue.backend.allocate_host(size)

    def _out_of_memory(self, wanted: int) -> OutOfMemoryError:
        if "host_memory" not in self._adapter.limits.features:
            return OutOfMemoryError("this device's kernels cannot bind host memory")
        return OutOfMemoryError(
            f"the system's memory has no room for {wanted:,} more bytes beside the {self._in_use:,} that the "
            f"device keeps there, of {self.capacity:,} at most; use a shorter context or a smaller batch"
        )


class Pool(_Lender):
    """Buffers in the device's memory. Those of `host` count neither in `memory` nor against `capacity`."""

    def __init__(self, queue: Queue, adapter: Adapter) -> None:
        super().__init__(queue, adapter)
        self.host = HostPool(queue, adapter)

    def free_bytes(self, host: bool = False) -> int:
        """What could still be allocated, idle buffers included."""
        return (self.host if host else self)._free_bytes()

    def empty(self) -> None:
        """Gives every idle buffer back to the driver, the host's too."""
        self._give_back()
        self.host._give_back()

    def _measure(self, held: int) -> int:
        return capacity(self._adapter, held)

    def _new_buffer(self, size: int) -> Buffer:
        return self._queue.backend.allocate(size)

    def _out_of_memory(self, wanted: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"the device has no room for {wanted:,} more bytes beside the {self._in_use:,} in use; "
            "delete tensors, use a smaller batch, or store weights as f16 or quantised"
        )
