"""The decoding loop, which keeps a GPU at work while the host handles a token."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from shadegrad.models.plans import InferencePlans, PendingToken


class TimedToken(NamedTuple):
    token: int
    seconds: float
    """What it took to compute, without the time in which the device only waited for the caller."""


def continued(
    plans: InferencePlans, prompt: Sequence[int], top_k: int, length: int, start: float
) -> Iterator[TimedToken]:
    """The tokens that bring a new text to `length`. The first is timed from `start`."""
    text = list(prompt)
    # It comes round again only for a text that outgrows LongRoPE's short context.
    while len(text) < length:
        hidden = plans.last_hidden(text)
        # Decoding starts only after this token, which would otherwise wait while its plan is captured.
        (first,) = plans.first_token(hidden, top_k).wait()
        steps = min(length - len(text) - 1, plans.room(len(text)))
        for timed in chain([TimedToken(first, time.perf_counter() - start)], decode(plans, top_k, steps)):
            text.append(timed.token)
            yield timed
        start = time.perf_counter()


def decode(plans: InferencePlans, top_k: int, steps: int) -> Iterator[TimedToken]:
    """Up to `steps` tokens after the first. If the caller stops early, at most one queued step is wasted."""
    ahead: PendingToken | None = None
    end = usual_seconds = 0.0
    for left in reversed(range(steps)):
        start, previous_end, overlapped = time.perf_counter(), end, ahead is not None
        pending = ahead or plans.next_token(top_k)
        queued = time.perf_counter()
        ahead = plans.next_token(top_k) if left and plans.can_queue_ahead(top_k) else None
        (token,) = pending.wait()
        end = time.perf_counter()
        seconds = end - start
        if overlapped:
            # The step began during the caller's time and may have ended there, so a slow caller would make
            # it look free. It counts as long as the last step that was timed from its start.
            seconds = max(seconds, min(end - previous_end, usual_seconds))
        else:
            usual_seconds = end - queued
        yield TimedToken(token, seconds)
