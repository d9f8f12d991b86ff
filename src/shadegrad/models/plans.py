"""A plan for each length of prefill and one for decoding, over one set of weights and one KV cache."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ModelError
from shadegrad.models.cache import KVCache
from shadegrad.models.decoder import Decoder
from shadegrad.runtime.capture.plan import CapturedPlan
from shadegrad.runtime.readback import PendingRead, overlaps_host
from shadegrad.runtime.settings import current_precision
from shadegrad.runtime.tensor_base import value_of

GREEDY = -1
"""In place of top-k, where 0 stands for all tokens."""
_COMPUTE_BOUND = 256
"""From this length on, reading the weights is a small part of a chunk's time."""


class PendingToken:
    """A token on its way to the host, in one read-back with the hidden state that it was picked from."""

    def __init__(self, token: sg.Tensor, hidden: sg.Tensor) -> None:
        self._read = PendingRead(token.device, value_of(token), value_of(hidden))

    def wait(self) -> int:
        token, hidden = self._read.finish()
        # After the last norm, whatever overflowed on the way has become NaN.
        if not np.isfinite(hidden).all():
            raise ModelError(
                "the model's output is NaN: its weights or adapter are broken, or its keys and values exceed "
                "the KV cache's type; try an f32 cache"
            )
        return int(token.item())


class InferencePlans:
    """Each is captured when it is first needed, for the precision in force."""

    def __init__(self, decoder: Decoder, context: int, chunks: Sequence[int], cache_type: str) -> None:
        self.decoder, self.chunks, device = decoder, sorted({1, *chunks}), decoder.device
        self.cache = KVCache(decoder.description, device, context, self.chunks[-1], cache_type)
        self._offsets = sg.tensor(np.arange(self.chunks[-1]), device=device)
        self._token = sg.zeros((1, 1), "i32", device)
        self._settings = sg.ones((2,), device=device)
        self._uniform_samples = sg.zeros((context + 1, 1), device=device)
        """By position, so that a step of sampling needs nothing from the host."""
        self._captured: dict[Hashable, CapturedPlan] = {}

    def prefill_plan(self, chunk: int) -> CapturedPlan:
        """Takes `chunk` tokens followed by how many of them are real, and gives their hidden states."""

        def run(given: sg.Tensor) -> sg.Tensor:
            return self._advance(given[None, :chunk], given[chunk:])

        return self._plan(chunk, run, np.zeros(chunk + 1, np.int32))

    def prefill(self, tokens: Sequence[int]) -> Iterator[sg.Tensor]:
        """Starts a new text. Gives each chunk's hidden states [tokens, width], which the next overwrites."""
        self.cache.clear()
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
            yield self.prefill_plan(chunk)(given)[:count]
            done += count

    def set_sampling(self, temperature: float, top_p: float, uniform_samples: Array) -> None:
        self._settings.copy_(np.array([temperature, top_p]))
        self._uniform_samples.copy_(uniform_samples[:, None])

    def first_token(self, hidden: sg.Tensor, top_k: int) -> PendingToken:
        """The token that follows a prefill, from its last hidden state [1, width]."""
        self._plan(("first", top_k), partial(self._pick, top_k), hidden)(hidden)
        return PendingToken(self._token, hidden)

    def decode_plan(self, top_k: int) -> CapturedPlan:
        """Feeds the last token that was picked, which is still on the device. Gives its hidden state."""

        def run() -> sg.Tensor:
            hidden = self._advance(self._token)
            self._pick(top_k, hidden)
            return hidden

        return self._plan(("decode", top_k), run)

    def step_plan(self) -> CapturedPlan:
        """Takes a token and its position from the host, and gives logits."""

        def run(token: sg.Tensor, position: sg.Tensor) -> sg.Tensor:
            self.cache.length.copy_(position)
            return self.decoder.logits(self._advance(token[None]))[0]

        return self._plan("step", run, *np.zeros((2, 1), np.int32))

    def next_token(self, top_k: int) -> PendingToken:
        return PendingToken(self._token, self.decode_plan(top_k)())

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

    def _advance(self, tokens: sg.Tensor, count: sg.Tensor | None = None) -> sg.Tensor:
        """With `count`, the tokens after that many are padding."""
        start, size = self.cache.length, tokens.shape[1]
        positions, end = start + self._offsets[:size] if size > 1 else start, start + size
        hidden = self.decoder.hidden(tokens, positions, self.cache.attend(positions, end))
        self.cache.length.copy_(end if count is None else start + count)
        return hidden[0]

    def _pick(self, top_k: int, hidden: sg.Tensor) -> None:
        logits = self.decoder.logits(hidden)
        if top_k == GREEDY:
            token = sg.argmax(logits, -1)
        else:
            logits, ids = sg.top_k(logits, top_k) if top_k else (logits, None)
            uniform = sg.embedding(self.cache.length, self._uniform_samples)[0]
            temperature, top_p = self._settings
            token = sg.sample(logits, uniform, temperature=temperature, top_p=top_p, ids=ids)
        self._token.copy_(token)
