"""A plan for each length of prefill and one for decoding, over one set of weights and one session."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import shadegrad as sg
from shadegrad.core.errors import ModelError
from shadegrad.models.decoder import Decoder
from shadegrad.models.layers.step import Capacity
from shadegrad.models.sampling import Picking, Sampler
from shadegrad.models.session import Session, Snapshot
from shadegrad.runtime.capture.plan import CapturedPlan
from shadegrad.runtime.readback import PendingRead, overlaps_host
from shadegrad.runtime.settings import current_precision
from shadegrad.runtime.tensor_base import value_of

_COMPUTE_BOUND = 256
"""From this length on, reading the weights is a small part of a chunk's time."""
_SHORT_PROMPT = 32
"""Up to this length, reading the weights once more costs more than skipping some blocks saves."""


class Extent(NamedTuple):
    """What the work that has been queued leaves in a sequence, a step that ran in vain included."""

    length: int = 0
    reach: int = 0
    """No row was written for this position or a later one, even by padding or before going back."""
    settled: bool = True
    """False after Ctrl-C in a step, which some layers may have taken and others not."""
    is_long: bool = False


class PendingToken:
    """Each sequence's token on its way to the host, in one read-back with the states it was picked from."""

    def __init__(self, token: sg.Tensor, hidden: sg.Tensor) -> None:
        self.hidden = hidden
        """On the device, until the next step overwrites it."""
        self._read = PendingRead(token.device, value_of(token), value_of(hidden))

    def wait(self) -> list[int]:
        token, hidden = self._read.finish()
        # After the last norm, whatever overflowed on the way has become NaN.
        if not np.isfinite(hidden).all():
            raise ModelError(
                "the model's output is NaN: its weights or adapter are broken, or its keys and values exceed "
                "the KV cache's type; try an f32 cache"
            )
        return [int(each) for each in token.ravel()]


class InferencePlans:
    """Each is captured when it is first needed, for the precision in force.

    Only plans for one sequence prefill. Those for several `adopt` their texts, and decode them together.
    """

    def __init__(
        self, decoder: Decoder, context: int, chunks: Sequence[int], cache_type: str, sequences: int = 1
    ) -> None:
        self.decoder, self.chunks, device = decoder, sorted({1, *chunks}), decoder.device
        self.session = Session(decoder, Capacity(context, self.chunks[-1], cache_type), sequences)
        self.sampler = Sampler(decoder.description.vocabulary, context, sequences, device)
        self.extents = [Extent()] * sequences
        self._captured: dict[Hashable, CapturedPlan] = {}
        self._adapter = decoder.adapter
        """The one that the plans were captured with."""
        states = [block.mixer.state(self.session.capacity) for block in decoder.description.blocks]
        stateful = max(index for index, state in enumerate(states) if state) + 1
        self._stateful_blocks = stateful if stateful < len(states) else None
        """The blocks after these leave nothing for later tokens. None if there are no such blocks."""

    def __len__(self) -> int:
        return len(self.extents)

    def clear(self, length: int, sequence: int = 0) -> None:
        """Starts a text whose prompt has `length` tokens."""
        is_long = self.decoder.description.is_long(length)
        self._set(sequence, Extent(is_long=is_long), lambda session: session.clear(is_long))

    def go_back(self, extent: Extent, snapshot: Snapshot | None) -> None:
        self._set(0, extent._replace(settled=True), lambda session: session.go_back(extent.length, snapshot))

    def adopt(self, source: "InferencePlans", sequence: int) -> None:
        """Gives a sequence the text that `source` holds, and the token that it picked next."""
        length = source.extents[0].length
        self.clear(length, sequence)
        self._set(sequence, source.extents[0], lambda session: session.adopt(source.session, length))
        self.sampler.tokens[sequence].copy_(source.sampler.tokens[0])

    def _set(self, sequence: int, extent: Extent, change: Callable[[Session], None]) -> None:
        # If Ctrl-C cuts the change short, the sequence counts as empty.
        self.extents[sequence] = Extent()
        change(self.session[sequence])
        self.extents[sequence] = extent

    @contextmanager
    def _advancing(self, count: int, rows: int) -> Iterator[None]:
        """Round a replay that appends `count` tokens, and with their padding writes so many rows."""
        started = [x._replace(reach=max(x.reach, x.length + rows), settled=False) for x in self.extents]
        self.extents = started
        yield
        self.extents = [x._replace(length=x.length + count, settled=True) for x in started]

    def prefill_plan(self, chunk: int, blocks: int | None = None) -> CapturedPlan:
        """Takes `chunk` tokens followed by how many of them are real, and gives their hidden states."""

        def run(given: sg.Tensor) -> sg.Tensor:
            session = copy(self.session)
            session.decoder = self.decoder.first_blocks(blocks)
            return session.advance(given[None, :chunk], given[chunk:])[0]

        return self._plan((chunk, blocks), run, np.zeros(chunk + 1, np.int32))

    def prefill(
        self, tokens: Sequence[int], resume: bool = False, blocks: int | None = None
    ) -> Iterator[sg.Tensor]:
        """Gives each chunk's hidden states [tokens, width], which the next overwrites.

        With `resume`, the sequence holds a start of `tokens` already, and only the rest is computed. With
        `blocks`, only so many run.
        """
        if not resume:
            self.clear(len(tokens))
        done = self.extents[0].length
        while left := len(tokens) - done:
            chunk = next((each for each in self.chunks if each >= left), self.chunks[-1])
            shorter = max(each for each in self.chunks if each <= left)
            # Padding costs as much as tokens do, and each further chunk reads the weights again.
            most = 3 * chunk // 4 if shorter >= _COMPUTE_BOUND else chunk // 2
            if left <= min(most, 3 * shorter):
                chunk = shorter
            count = min(chunk, left)
            given = np.array([*tokens[done : done + count], *[0] * (chunk - count), count], np.int32)
            plan = self.prefill_plan(chunk, blocks)
            with self._advancing(count, chunk):
                hidden = plan(given)
            yield hidden[:count]
            done += count

    def extend(self, tokens: Sequence[int]) -> None:
        """Brings the text that it holds up to `tokens`, for later tokens to read."""
        list(self.prefill(tokens, resume=True, blocks=self._stateful_blocks))

    def last_hidden(self, tokens: Sequence[int]) -> sg.Tensor:
        """Brings the text that it holds up to `tokens`, and gives their last hidden state [1, width]."""
        if self._stateful_blocks and len(tokens) - self.extents[0].length > _SHORT_PROMPT:
            self.extend(tokens[:-1])
        *_, hidden = self.prefill(tokens, resume=True)
        return hidden[-1:]

    def room(self, length: int) -> int:
        """The steps of decoding that a text can take until the context ends or it needs a new prefill."""
        short, context = self.decoder.description.short_context, self.session.capacity.context
        return (min(short, context) if short and length <= short else context) - length

    def first_token(self, hidden: sg.Tensor, picking: Picking) -> PendingToken:
        """The token that follows a prefill, from its last hidden state [1, width]."""
        self._plan(("first", picking), partial(self._pick, picking), hidden)(hidden)
        return PendingToken(self.sampler.tokens, hidden)

    def decode_plan(self, picking: Picking) -> CapturedPlan:
        """Feeds each sequence its last token, which is still on the device. Gives their hidden states."""

        def run() -> sg.Tensor:
            hidden = self.session.advance(self.sampler.tokens)[:, 0]
            self._pick(picking, hidden)
            return hidden

        return self._plan(("decode", picking), run)

    def step_plan(self) -> CapturedPlan:
        """Takes a token and its position from the host, and gives logits."""

        def run(token: sg.Tensor, position: sg.Tensor) -> sg.Tensor:
            self.session.seek(position)
            return self.decoder.logits(self.session.advance(token[None])[0])[0]

        # It cannot know how long a text will be, so the context decides, as it does in llama.cpp.
        self.session.clear(long=True)
        return self._plan("step", run, *np.zeros((2, 1), np.int32))

    def next_token(self, picking: Picking) -> PendingToken:
        plan = self.decode_plan(picking)
        with self._advancing(1, 1):
            hidden = plan()
        return PendingToken(self.sampler.tokens, hidden)

    def can_queue_ahead(self, picking: Picking) -> bool:
        """Whether it pays to queue a step of decoding before the last one's token is known."""
        return overlaps_host(self.decoder.device, self.decode_plan(picking).submissions)

    def _plan(self, name: Hashable, function: Callable[..., object], *examples: Any) -> CapturedPlan:
        if self._adapter is not self.decoder.adapter:
            self._captured, self._adapter = {}, self.decoder.adapter
        key = name, current_precision.get()
        if key not in self._captured:
            inputs = [sg.tensor(each, device=self.decoder.device) for each in examples]
            with sg.no_grad():
                self._captured[key] = sg.capture(function, *inputs)
        return self._captured[key]

    def _pick(self, picking: Picking, hidden: sg.Tensor) -> None:
        self.sampler.pick(picking, self.decoder.logits(hidden), self.session.lengths)
