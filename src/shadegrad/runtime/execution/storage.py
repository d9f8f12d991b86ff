"""The buffers behind a tensor and its views, addressed as one run of bytes."""

import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from shadegrad.core.dtypes import Array
from shadegrad.runtime.backends.base import Buffer, Region
from shadegrad.runtime.execution.gather import Gather
from shadegrad.runtime.execution.pool import Pool
from shadegrad.runtime.execution.queue import Queue

tick = itertools.count().__next__
"""A clock that never shows the same time twice."""


class Storage:
    __slots__ = ("__weakref__", "born", "buffers", "derived", "host", "savers", "sizes", "version")

    def __init__(self, pool: Pool, sizes: Sequence[int], host: bool = False) -> None:
        """The caller holds the queue's lock."""
        self.sizes = sizes
        self.host = host
        """Its buffers lie in the system's memory, which kernels reach over the bus."""
        self.derived: dict[Hashable, Storage] = {}
        """What kernels have computed from these bytes; emptied when they change."""
        self.born = self.version = tick()
        """The version changes whenever the bytes do."""
        self.savers: set[weakref.ref[Any]] | None = None
        """What the tape keeps of it."""
        self.buffers = (pool.host if host else pool).lend(self, sizes)

    def _pieces(self, start: int, end: int) -> Iterator[tuple[Buffer, int, int, int]]:
        """Each part of a range: its buffer, its offsets in the buffer and in the range, and its size."""
        base = 0
        for buffer, size in zip(self.buffers, self.sizes, strict=True):
            low, high = max(start, base), min(end, base + size)
            if low < high:
                yield buffer, low - base, low - start, high - low
            base += size

    def upload(self, queue: Queue, data: Array) -> None:
        """Fills the storage from a flat array of bytes."""
        for buffer, _, at, size in self._pieces(0, len(data)):
            whole = size - size % 4
            if whole:
                queue.write(buffer, 0, data[at : at + whole].data)
            if whole < size:
                queue.write(buffer, whole, memoryview(data[at + whole : at + size].tobytes().ljust(4, b"\0")))

    def regions(self, start: int, end: int) -> list[Region]:
        """Where a range of its bytes lies."""
        return [(buffer, offset, size) for buffer, offset, _, size in self._pieces(start, end)]

    def download(self, queue: Queue, start: int, end: int) -> Array:
        """Waits for a range of its bytes, and checks no error flags."""
        gather = Gather(queue, [self.regions(start, end)])
        gather.start()
        return gather.finish()[0]
