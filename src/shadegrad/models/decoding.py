"""The decoding loop, which keeps a GPU at work while the host handles a token."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from shadegrad.models.plans import InferencePlans, PendingToken
from shadegrad.models.prompt_cache import PromptCache
from shadegrad.models.prompts import EncodedPrompt
from shadegrad.models.sampling import Picking, Sampling


class TimedToken(NamedTuple):
    token: int
    seconds: float
    """What it took to compute, without the time in which the device only waited for the caller."""
    read: int = 1
    """The tokens that went through the model for it."""


def continued(
    cache: PromptCache, prompt: EncodedPrompt, sampling: Sampling, length: int, start: float
) -> Iterator[TimedToken]:
    """The tokens that bring a prompt to `length`. The first is timed from `start`."""
    plans, picking = cache.plans, sampling.picking
    plans.sampler.start(sampling, prompt.tokens)
    # It comes round again only for a text that outgrows LongRoPE's short context.
    while len(prompt.tokens) < length:
        hidden, read = cache.read(prompt, length)
        # Decoding starts only after this token, which would otherwise wait while its plan is captured.
        (token,) = plans.first_token(hidden, picking).wait()
        first = TimedToken(token, time.perf_counter() - start, read)
        steps = min(length - len(prompt.tokens) - 1, plans.room(len(prompt.tokens)))
        for timed in chain([first], decode(plans, picking, steps)):
            cache.text.append(timed.token)
            yield timed
        prompt, start = replace(prompt, tokens=list(cache.text)), time.perf_counter()


def decode(plans: InferencePlans, picking: Picking, steps: int) -> Iterator[TimedToken]:
    """Up to `steps` tokens after the first. If the caller stops early, at most one queued step is wasted."""
    ahead: PendingToken | None = None
    end = usual_seconds = 0.0
    for left in reversed(range(steps)):
        start, previous_end, overlapped = time.perf_counter(), end, ahead is not None
        pending = ahead or plans.next_token(picking)
        queued = time.perf_counter()
        ahead = plans.next_token(picking) if left and plans.can_queue_ahead(picking) else None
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
