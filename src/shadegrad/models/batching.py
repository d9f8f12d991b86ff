"""Answers many prompts at once. A step of decoding reads each weight once, for all the texts in its slots.

A prompt is prefilled in the model's own session, and its state is then copied to a free slot. So the slots
need no plans for prefill, and no room for a chunk's padding.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shadegrad.core.errors import OutOfMemoryError
from shadegrad.core.integers import ceil_pow2
from shadegrad.models.generation import Answer
from shadegrad.models.layers.step import Capacity
from shadegrad.models.plans import InferencePlans, PendingToken
from shadegrad.models.prompt_cache import PromptCache
from shadegrad.models.prompts import common_length
from shadegrad.models.sampling import Sampling
from shadegrad.models.session import state_bytes
from shadegrad.runtime.device import free_bytes

_HEADROOM = 512
"""The tokens that a slot has room for at first. Most answers end long before their limit."""
_SMALLEST_CONTEXT = 256
_KEPT_BYTES = 512 << 20
"""Slots up to this size stay for the next call, which then need not capture their plan again."""


@dataclass(eq=False)
class _Job:
    text: list[int]
    """The prompt and its answer so far."""
    answer: Answer
    length: int
    """What the text may grow to."""
    steps: int = 0
    """Those that it may still take in its slot."""

    def add(self, token: int) -> None:
        self.text.append(token)
        self.answer.add(token)
        if len(self.text) == self.length and not self.answer.reason:
            self.answer.end("context")


class Batcher:
    def __init__(self, cache: PromptCache) -> None:
        self._cache, self._own = cache, cache.plans
        self._slots: InferencePlans | None = None

    def run(self, answers: Sequence[Answer], sampling: Sampling, batch_size: int | None) -> None:
        """Brings each answer to its end."""
        device, context = self._own.decoder.device, self._own.session.capacity.context
        # A GPU reads the weights no faster for few rows than for a tile's height. A CPU pays for each row.
        batch_size = batch_size or (8 if device.limits.software else 32)
        jobs = [_Job(list(x.prompt), x, min(len(x.prompt) + x.most, context + 1)) for x in answers]
        self._cache.forget()
        try:
            # A text that outgrows its slot, or LongRoPE's short context, is prefilled again in a later round.
            while jobs := [job for job in jobs if not job.answer.reason]:
                self._round(jobs, sampling, batch_size)
        finally:
            self._cache.forget()
            if (
                self._slots
                and self._bytes(self._slots.session.capacity.context, len(self._slots)) > _KEPT_BYTES
            ):
                self._slots = None

    def _round(self, jobs: list[_Job], sampling: Sampling, batch_size: int) -> None:
        plans = self._plans_for(jobs, sampling, batch_size)
        jobs = [job for job in jobs if self._context_for(job) <= plans.session.capacity.context]
        waiting = self._prefilled(jobs, sampling)
        slots: list[_Job | None] = [None] * len(plans)
        pending: deque[tuple[PendingToken, list[_Job | None]]] = deque()
        picking = sampling.picking
        while True:
            for slot, job in enumerate(slots):
                if not (job and job.steps and not job.answer.reason):
                    slots[slot] = self._refill(plans, slot, waiting, sampling, was_taken=job is not None)
            if running := [job for job in slots if job]:
                pending.append((plans.next_token(picking), list(slots)))
                for job in running:
                    job.steps -= 1
            if not pending:
                return
            if len(pending) > 1 or not running or not plans.can_queue_ahead(picking):
                tokens, owners = pending.popleft()
                for job, token in zip(owners, tokens.wait(), strict=True):
                    # A step that was queued ahead may have run past an answer's end.
                    if job and not job.answer.reason:
                        job.add(token)

    def _prefilled(self, jobs: list[_Job], sampling: Sampling) -> Iterator[_Job]:
        """Each job that goes on after its first token, while the model's own session holds its text."""
        # Texts that start alike become neighbours, and that start is read once.
        jobs = sorted(jobs, key=lambda job: job.text)
        shared = common_length(jobs[0].text[:-1], jobs[-1].text) if len(jobs) > 1 else 0
        for job in jobs:
            self._own.sampler.start(sampling, job.text)
            hidden = self._cache.read_sharing(job.text, shared)
            job.add(*self._own.first_token(hidden, sampling.picking).wait())
            if not job.answer.reason:
                yield job

    def _refill(
        self, plans: InferencePlans, slot: int, waiting: Iterator[_Job], sampling: Sampling, was_taken: bool
    ) -> _Job | None:
        for job in waiting:
            job.steps = min(job.length - len(job.text), plans.room(len(job.text) - 1))
            if job.steps:
                if plans is not self._own:
                    plans.adopt(self._own, slot)
                    plans.sampler.start(sampling, job.text, slot)
                return job
        if was_taken:
            # An idle slot still takes each step. From length 0 it cannot fill up before the others end.
            plans.clear(0, slot)
        return None

    def _plans_for(self, jobs: list[_Job], sampling: Sampling, batch_size: int) -> InferencePlans:
        """Slots for the longest jobs of which a full batch fits, or else fewer slots for the shortest."""
        own, needs = self._own, [self._context_for(job) for job in jobs]
        # The other half is for the plans, and for whatever else uses the device.
        budget = free_bytes(own.decoder.device) // 2
        if self._slots:
            budget += self._bytes(self._slots.session.capacity.context, len(self._slots)) // 2
        for context in sorted(set(needs), reverse=True):
            wanted = min(batch_size, sum(need <= context for need in needs))
            count = min(wanted, budget // self._bytes(context, 1))
            if count == wanted:
                break
        while count > 1:
            try:
                return self._slots_of(context, count, sampling)
            except OutOfMemoryError:
                # Not every driver tells how much it has.
                self._slots, count = None, count // 2
        return own

    def _slots_of(self, context: int, count: int, sampling: Sampling) -> InferencePlans:
        if not self._slots or (self._slots.session.capacity.context, len(self._slots)) != (context, count):
            self._slots = None
            self._slots = InferencePlans(self._own.decoder, context, (), self._cache_type, count)
        for slot in range(count):
            self._slots.clear(0, slot)
            self._slots.sampler.start(sampling, [0], slot)
        # Here, where running out of memory loses nothing.
        self._slots.decode_plan(sampling.picking)
        return self._slots

    def _context_for(self, job: _Job) -> int:
        """A power of two, so that like calls share a plan, and a text is moved only a few times."""
        needed = min(job.length - 1, len(job.text) + _HEADROOM)
        return min(max(_SMALLEST_CONTEXT, ceil_pow2(needed)), self._own.session.capacity.context)

    def _bytes(self, context: int, count: int) -> int:
        return count * state_bytes(self._own.decoder.description, Capacity(context, 1, self._cache_type))

    @property
    def _cache_type(self) -> str:
        return self._own.session.capacity.cache_type
