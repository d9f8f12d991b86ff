"""The time that a run may take."""

import math
import time


class OutOfTimeError(Exception):
    """The deadline has passed."""


class Deadline:
    def __init__(self, seconds: float = math.inf) -> None:
        self._seconds = seconds
        self._start = time.monotonic()

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def patience(self, share: float) -> float | None:
        """How long one wait may take, so that a hang does not use up the run; None for ever."""
        if math.isinf(self._seconds):
            return None
        return max(min(self._seconds - self.elapsed(), max(share * self._seconds, 60)), 0)

    def check(self) -> None:
        if self.elapsed() >= self._seconds:
            raise OutOfTimeError
