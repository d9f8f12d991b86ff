"""One read-back: any ranges of bytes, copied together into a staging buffer."""

from collections.abc import Sequence

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.integers import round_up
from shadegrad.runtime.backends.base import READ_BYTES, Region
from shadegrad.runtime.execution.queue import Queue, Transfer


class Gather:
    """Gives the bytes as they were at `start`, whatever is queued between that and `finish`."""

    def __init__(
        self, queue: Queue, ranges: Sequence[Sequence[Region]], cleared: Sequence[Region] = ()
    ) -> None:
        """Each range is made of some regions. Those in `cleared` are set to zero once all are read."""
        self._queue = queue
        self._spans: list[list[slice]] = []
        """Where each range's regions lie in the data. Devices copy whole words, which may leave gaps."""
        words, total = [], 0
        for regions in ranges:
            self._spans.append([])
            for buffer, offset, size in regions:
                skipped = offset % 4
                self._spans[-1].append(slice(total + skipped, total + skipped + size))
                words.append((buffer, offset - skipped, round_up(skipped + size, 4)))
                total += words[-1][2]
        self._data = np.empty(total, np.uint8)
        self._transfers = [
            Transfer(regions, self._data[index * READ_BYTES :][:READ_BYTES].data)
            for index, regions in enumerate(_cut(words))
        ]
        if cleared:
            self._transfers[-1].cleared = cleared

    @property
    def started(self) -> bool:
        """False also if `start` was interrupted, and then nothing has been cleared."""
        return not self._transfers or self._transfers[-1].started

    def start(self) -> None:
        """Does not wait, unless there are more bytes than the free staging buffers hold."""
        for transfer in self._transfers:
            self._queue.start_read(transfer)

    def finish(self) -> list[Array]:
        """The bytes of each range. Waits only for the work that was queued before `start`."""
        if self._transfers:
            self._queue.finish_read(self._transfers[-1])
        return [self._joined(spans) for spans in self._spans]

    def _joined(self, spans: list[slice]) -> Array:
        whole = self._data[spans[0].start : spans[-1].stop] if spans else self._data[:0]
        if len(whole) == sum(span.stop - span.start for span in spans):
            return whole
        return np.concatenate([self._data[span] for span in spans])


def _cut(regions: Sequence[Region]) -> list[list[Region]]:
    """Groups that fill a staging buffer each, but for the last."""
    groups: list[list[Region]] = []
    room = 0
    for buffer, offset, size in regions:
        end = offset + size
        while offset < end:
            if not room:
                groups.append([])
                room = READ_BYTES
            taken = min(end - offset, room)
            groups[-1].append((buffer, offset, taken))
            offset, room = offset + taken, room - taken
    return groups
