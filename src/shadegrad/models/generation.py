"""A stream of generated text, which ends at a stop token or a stop string."""

from collections.abc import Iterator, Sequence
from typing import Literal

from shadegrad.models.decoding import TimedToken
from shadegrad.models.tokenizer import Tokenizer


class Generation(Iterator[str]):
    """From `Model.generate`. Iterate for pieces of text as they come, or take `text()` for the rest."""

    def __init__(
        self,
        source: Iterator[TimedToken],
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        most: int,
        stop: Sequence[str | int],
    ) -> None:
        self.prompt_tokens = list(prompt)
        self.tokens: list[int] = []
        """Those generated so far, without a stop token."""
        self.reason: Literal["", "stop", "length", "context"] = ""
        """Why it ended."""
        self.prompt_seconds = self.generation_seconds = 0.0
        """Until the first token, and for those after it. Time spent waiting for the caller is not counted."""
        self.steps = 0
        """Tokens read after the first."""
        self._stop_tokens = tokenizer.stop_tokens | {each for each in stop if not isinstance(each, str)}
        stop_texts = [each for each in stop if isinstance(each, str)]
        self._pieces = self._until(stop_texts, tokenizer._stream(self._take(source, most), after=prompt))

    def __next__(self) -> str:
        return next(self._pieces)

    def text(self) -> str:
        return "".join(self)

    def _take(self, source: Iterator[TimedToken], most: int) -> Iterator[int]:
        while len(self.tokens) < most:
            if (timed := next(source, None)) is None:
                self.reason = "context"
                return
            token, seconds = timed
            if self.tokens:
                self.generation_seconds += seconds
                self.steps += 1
            else:
                self.prompt_seconds = seconds
            if token in self._stop_tokens:
                self.reason = "stop"
                return
            self.tokens.append(token)
            yield token
        self.reason = "length"

    def _until(self, stops: Sequence[str], pieces: Iterator[str]) -> Iterator[str]:
        """Holds back whatever may turn out to be the start of a stop string."""
        held = ""
        for piece in pieces:
            held += piece
            if found := [held.index(stop) for stop in stops if stop in held]:
                held, self.reason = held[: min(found)], "stop"
                break
            safe = next(
                at for at in range(len(held) + 1) if any(s.startswith(held[at:]) for s in ("", *stops))
            )
            if safe:
                yield held[:safe]
                held = held[safe:]
        if held:
            yield held
