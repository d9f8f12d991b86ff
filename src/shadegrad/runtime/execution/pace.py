"""Sizes submissions from how long earlier ones took.

A long one trips the driver's watchdog, which allows about two seconds, and short ones leave a fast GPU idle.
Only the grouping of launches depends on this, so results do not.
"""

from collections import deque

TARGET_SECONDS = 0.05
"""Far under the watchdog, since the next kernels may do much less work a second than the last ones."""
FIRST_WORK = 4e9
_LEAST_WORK = FIRST_WORK / 16
_MOST_LAUNCHES = 8
"""Kernels that skip their work look fast, so a submission holds at most this many full launches."""
_GROWTH = 4
_BLOCKED_SECONDS = 2e-4
"""A wait that took this long saw the work end. After a shorter one, it may have ended at any earlier time."""


class Pace:
    def __init__(self, launch_work: float) -> None:
        self._launch_work = launch_work
        self._budget = min(FIRST_WORK, launch_work)
        self._running: deque[tuple[float, float]] = deque()
        """The work of each submission that has not been seen to end, and when it was submitted."""
        self._free_from = 0.0
        """The device cannot have started the first of them before this."""

    def should_start(self, work: float) -> bool:
        """Whether a batch should go now. The host may record nothing more for a long time."""
        return not self._running or work >= self._budget / 4

    def budget(self, launch_work: float) -> float:
        """The work for one submission, on a device that a profile may hold to smaller launches."""
        return min(self._budget, launch_work * max(1.0, self._budget / self._launch_work))

    def submitted(self, work: float, now: float) -> None:
        self._running.append((work, now))

    def waited(self, running: int, since: float, now: float) -> None:
        """Notes a wait that ended with at most `running` submissions left."""
        ended = [self._running.popleft() for _ in range(len(self._running) - running)]
        if not ended:
            return
        start, blocked = max(ended[0][1], self._free_from), now - since >= _BLOCKED_SECONDS
        self._free_from = now if blocked else start
        seconds = max(now - start, _BLOCKED_SECONDS)
        fitting = sum(work for work, _ in ended) * TARGET_SECONDS / seconds
        if fitting > self._budget:
            self._budget = min(fitting, self._budget * _GROWTH, self._launch_work * _MOST_LAUNCHES)
        elif blocked and seconds > TARGET_SECONDS * len(ended):
            # Short submissions prove nothing slow: their time is mostly latency.
            self._budget = max(fitting, min(_LEAST_WORK, self._budget))
