"""The options of a call that generates, checked before any work."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.models.decoder import Decoder
from shadegrad.models.generation import Answer
from shadegrad.models.prompts import BYTES, EncodedPrompt, PromptEncoder, checked_token
from shadegrad.models.sampling import Sampling
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.ops import checks
from shadegrad.runtime.settings import PRECISIONS


@contextmanager
def called(name: str, *others: type[Exception]) -> Iterator[None]:
    """Puts `name` before the message of an error in the arguments, or of the `others`."""
    kinds: tuple[type[Exception], ...] = (ArgumentError, ArgumentTypeError, *others)
    try:
        yield
    except kinds as error:
        raise type(error)(f"{name}: {error}") from None


class Request:
    def __init__(
        self,
        tokenizer: Tokenizer,
        decoder: Decoder,
        context: int,
        max_tokens: int | None,
        *,
        stop: Any,
        system: Any,
        raw: bool,
        chat_template: Any,
        tools: Any,
        template_options: Any,
        precision: str | None,
        **sampling: Any,
    ) -> None:
        self._tokenizer, described = tokenizer, decoder.description
        self.encode = PromptEncoder(
            tokenizer, described, context, system, raw, chat_template, tools, template_options
        )
        self.most = context + 1 if max_tokens is None else checks.whole("max_tokens", max_tokens, 0)
        self.sampling = Sampling(**sampling)
        self._stops = [x if isinstance(x, str) else checked_token(x, described) for x in _listed_stops(stop)]
        if precision is None:
            quantized = any(weight.dtype.quantized for weight in decoder.weights.values())
            precision = "exact" if self.sampling.greedy and not quantized else "fast"
        self.precision = checks.one_of("precision", precision, PRECISIONS)

    def answer(self, prompt: EncodedPrompt) -> Answer:
        ends = self.encode.turn_ends if isinstance(prompt.source, list) else []
        return Answer(self._tokenizer, prompt.tokens, self.most, [*self._stops, *ends])


def _listed_stops(stop: Any) -> list[Any]:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | BYTES) else [stop]
    for each in stops:
        if not isinstance(each, str | int | np.integer) or each == "":
            raise ArgumentError(f"stop holds {each!r}; give token ids, or strings that are not empty")
    return stops
