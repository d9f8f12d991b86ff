"""Generated text, which ends at a stop token or a stop string."""

from collections.abc import Iterator, Sequence
from typing import Literal

from shadegrad.models.decoding import TimedToken
from shadegrad.models.tokenizer import TextStream, Tokenizer, codec_of

Reason = Literal["", "stop", "length", "context"]


class Answer:
    """Takes tokens one at a time, until it has a `reason` to end."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], most: int, stop: Sequence[str | int]
    ) -> None:
        self.prompt, self.most = prompt, most
        self.tokens: list[int] = []
        self.reason: Reason = "" if most else "length"
        self._stop_tokens = tokenizer.stop_tokens | {each for each in stop if not isinstance(each, str)}
        self._stop_texts = [each for each in stop if isinstance(each, str)]
        self._stream = TextStream(codec_of(tokenizer), prompt)
        self._unread = ""

    def add(self, token: int) -> None:
        if token in self._stop_tokens:
            self.end("stop")
            return
        self.tokens.append(token)
        self._append(self._stream.add(token))
        if len(self.tokens) == self.most and not self.reason:
            self.end("length")

    def end(self, reason: Reason) -> None:
        self.reason = reason
        self._append(self._stream.end())

    def take(self) -> str:
        """The text since the last call, but for what may turn out to be the start of a stop string."""
        text, stops = self._unread, ("",) if self.reason else ("", *self._stop_texts)
        safe = next(
            at for at in range(self._tail(), len(text) + 1) if any(x.startswith(text[at:]) for x in stops)
        )
        self._unread = text[safe:]
        return text[:safe]

    def _append(self, piece: str) -> None:
        start = self._tail()
        self._unread += piece
        if found := [at for stop in self._stop_texts if (at := self._unread.find(stop, start)) >= 0]:
            self._unread, self.reason = self._unread[: min(found)], "stop"

    def _tail(self) -> int:
        """From where on the unread text may hold the start of a stop string."""
        return max(0, len(self._unread) - max(map(len, self._stop_texts), default=0))


class Generation(Iterator[str]):
    """From `Model.generate`. Iterate for pieces of text as they come, or take `text()` for the rest."""

    def __init__(self, source: Iterator[TimedToken], answer: Answer) -> None:
        self.prompt_tokens = list(answer.prompt)
        self.prompt_tokens_read = 0
        """How many of them were read. The KV cache held the others from an earlier turn."""
        self.tokens = answer.tokens
        """Those generated so far, without a stop token."""
        self.reason: Reason = ""
        """Why it ended."""
        self.prompt_seconds = self.generation_seconds = 0.0
        """Until the first token, and for those after it. Time spent waiting for the caller is not counted."""
        self.steps = 0
        """Tokens read after the first."""
        self._pieces = self._stream(source, answer)

    def __next__(self) -> str:
        return next(self._pieces)

    def text(self) -> str:
        return "".join(self)

    def _stream(self, source: Iterator[TimedToken], answer: Answer) -> Iterator[str]:
        while not answer.reason:
            if (timed := next(source, None)) is None:
                answer.end("context")
            else:
                if self.tokens:
                    self.generation_seconds += timed.seconds
                    self.steps += 1
                else:
                    self.prompt_seconds, self.prompt_tokens_read = timed.seconds, timed.read
                answer.add(timed.token)
            if piece := answer.take():
                yield piece
        self.reason = answer.reason
