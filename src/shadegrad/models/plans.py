"""A plan for each length of prefill and one for decoding, over one set of weights and one session."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ModelError
from shadegrad.models.decoder import Decoder
from shadegrad.models.layers.step import Capacity
from shadegrad.models.session import Session
from shadegrad.runtime.capture.plan import CapturedPlan
from shadegrad.runtime.readback import PendingRead, overlaps_host
from shadegrad.runtime.settings import current_precision
from shadegrad.runtime.tensor_base import value_of

GREEDY = -1
"""In place of top-k, where 0 stands for all tokens."""
_COMPUTE_BOUND = 256
"""From this length on, reading the weights is a small part of a chunk's time."""
_SHORT_PROMPT = 32
"""Up to this length, reading the weights once more costs more than skipping some blocks saves."""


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
    """Each is captured when it is first needed, for the precision in force."""

    def __init__(
        self, decoder: Decoder, context: int, chunks: Sequence[int], cache_type: str, sequences: int = 1
    ) -> None:
        self.decoder, self.chunks, device = decoder, sorted({1, *chunks}), decoder.device
        self.session = Session(decoder, Capacity(context, self.chunks[-1], cache_type), sequences)
        self._tokens = sg.zeros((sequences, 1), "i32", device)
        self._settings = sg.ones((2,), device=device)
        self._uniform_samples = sg.zeros((context + 1, 1), device=device)
        """By position, so that a step of sampling needs nothing from the host."""
        self._captured: dict[Hashable, CapturedPlan] = {}

    def prefill_plan(self, chunk: int, sequence: int = 0, blocks: int | None = None) -> CapturedPlan:
        """Takes `chunk` tokens followed by how many of them are real, and gives their hidden states."""

        def run(given: sg.Tensor) -> sg.Tensor:
            session = self.session[sequence]
            session.decoder = self.decoder.first_blocks(blocks)
            return session.advance(given[None, :chunk], given[chunk:])[0]

        return self._plan((chunk, sequence, blocks), run, np.zeros(chunk + 1, np.int32))

    def prefill(
        self, tokens: Sequence[int], sequence: int = 0, resume: bool = False, blocks: int | None = None
    ) -> Iterator[sg.Tensor]:
        """Gives each chunk's hidden states [tokens, width], which the next overwrites.

        With `resume`, the sequence holds a start of `tokens` already, and only the rest is computed. What it
        holds includes the token of a step that was queued in vain, since a recurrent state cannot go back.
        With `blocks`, only so many run.
        """
        session, is_long = self.session[sequence], self.decoder.description.is_long
        done = int(session.lengths.item()) if resume else 0
        if not 0 < done < len(tokens) or is_long(done) != is_long(len(tokens)):
            session.clear(is_long(len(tokens)))
            done = 0
        while left := len(tokens) - done:
            chunk = next((each for each in self.chunks if each >= left), self.chunks[-1])
            shorter = max(each for each in self.chunks if each <= left)
            # Padding costs as much as tokens do, and each further chunk reads the weights again.
            most = 3 * chunk // 4 if shorter >= _COMPUTE_BOUND else chunk // 2
            if left <= min(most, 3 * shorter):
                chunk = shorter
            count = min(chunk, left)
            given = np.array([*tokens[done : done + count], *[0] * (chunk - count), count], np.int32)
            yield self.prefill_plan(chunk, sequence, blocks)(given)[:count]
            done += count

    def last_hidden(self, tokens: Sequence[int], sequence: int = 0) -> sg.Tensor:
        """Prefills a new text, and gives its last hidden state [1, width].

        The blocks after the last one with a state leave nothing for later tokens, so they get only the last.
        """
        states = [block.mixer.state(self.session.capacity) for block in self.decoder.description.blocks]
        needed = max(index for index, state in enumerate(states) if state) + 1
        if skips := needed < len(states) and len(tokens) > _SHORT_PROMPT:
            list(self.prefill(tokens[:-1], sequence, blocks=needed))
        *_, hidden = self.prefill(tokens, sequence, resume=skips)
        return hidden[-1:]

    def set_sampling(self, temperature: float, top_p: float, uniform_samples: Array) -> None:
        self._settings.copy_(np.array([temperature, top_p]))
        self._uniform_samples.copy_(uniform_samples[:, None])

    def room(self, length: int) -> int:
        """The steps of decoding that a text can take until the context ends or it needs a new prefill."""
        short, context = self.decoder.description.short_context, self.session.capacity.context
        return (min(short, context) if short and length <= short else context) - length

    def first_token(self, hidden: sg.Tensor, top_k: int, sequence: int = 0) -> PendingToken:
        """The token that follows a prefill, from its last hidden state [1, width]."""
        token = self._tokens[sequence : sequence + 1]
        pick = partial(self._pick, top_k, self.session[sequence], token)
        self._plan(("first", top_k, sequence), pick, hidden)(hidden)
        return PendingToken(token, hidden)

    def decode_plan(self, top_k: int) -> CapturedPlan:
        """Feeds each sequence its last token, which is still on the device. Gives their hidden states."""

        def run() -> sg.Tensor:
            hidden = self.session.advance(self._tokens)[:, 0]
            self._pick(top_k, self.session, self._tokens, hidden)
            return hidden

        return self._plan(("decode", top_k), run)

    def step_plan(self) -> CapturedPlan:
        """Takes a token and its position from the host, and gives logits."""

        def run(token: sg.Tensor, position: sg.Tensor) -> sg.Tensor:
            self.session.seek(position)
            return self.decoder.logits(self.session.advance(token[None])[0])[0]

        # It cannot know how long a text will be, so the context decides, as it does in llama.cpp.
        self.session.clear(long=True)
        return self._plan("step", run, *np.zeros((2, 1), np.int32))

    def next_token(self, top_k: int) -> PendingToken:
        return PendingToken(self._tokens, self.decode_plan(top_k)())

    def can_queue_ahead(self, top_k: int) -> bool:
        """Whether it pays to queue a step of decoding before the last one's token is known."""
        return overlaps_host(self.decoder.device, self.decode_plan(top_k).submissions)

    def _plan(self, name: Hashable, function: Callable[..., object], *examples: Any) -> CapturedPlan:
        key = name, current_precision.get()
        if key not in self._captured:
            inputs = [sg.tensor(each, device=self.decoder.device) for each in examples]
            with sg.no_grad():
                self._captured[key] = sg.capture(function, *inputs)
        return self._captured[key]

    def _pick(self, top_k: int, session: Session, tokens: sg.Tensor, hidden: sg.Tensor) -> None:
        logits = self.decoder.logits(hidden)
        if top_k == GREEDY:
            token = sg.argmax(logits, -1)
        else:
            logits, ids = sg.top_k(logits, top_k) if top_k else (logits, None)
            uniform = sg.embedding(session.lengths, self._uniform_samples)[:, 0]
            temperature, top_p = self._settings
            token = sg.sample(logits, uniform, temperature=temperature, top_p=top_p, ids=ids)
        tokens.copy_(token[:, None])
