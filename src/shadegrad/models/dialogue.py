"""A conversation that grows a turn at a time, and drops its oldest turns when the context is full."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from shadegrad.core.errors import ModelError
from shadegrad.models.conversation import Message
from shadegrad.models.generation import Generation
from shadegrad.models.model import Model
from shadegrad.models.tokenizer import codec_of


class Dialogue:
    """`options` are those of `Model.generate`."""

    def __init__(self, model: Model, system: str | None, options: Mapping[str, Any]) -> None:
        if options.get("chat_template") is None and not model.tokenizer.chat_template:
            raise ModelError(
                f"{model.name} has no chat template, so it is probably a base model; choose its instruct "
                "version, give --chat-template FILE, or continue plain text with `shadegrad generate`"
            )
        self._model, self._options = model, options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[list[Message]] = []
        """Each is a question and its answer."""
        # This computes nothing, and reports a bad option before the user has typed a question.
        model.generate("Hi", system=system, **options)

    def clear(self) -> None:
        self._turns = []

    def ask(self, question: str) -> tuple[Generation, int]:
        """The answer, and how many turns were dropped to make room for it. `note` then adds the turn."""
        context, most = self._model.context, self._options.get("max_tokens")
        room = context // 4 if most is None else min(most, context // 4)
        dropped = 0
        if self._length(self._messages(question)) > context - room:
            # What is left must be read again, so it frees enough for several turns.
            dropped = bisect_left(
                range(len(self._turns)),
                True,
                key=lambda first: self._length(self._messages(question, first)) <= context // 2,
            )
        answer = self._model.generate(self._messages(question, dropped), **self._options)
        del self._turns[:dropped]
        return answer, dropped

    def note(self, question: str, answer: Generation, text: str) -> None:
        """Adds a turn, with as much of the answer as was shown."""
        turn = [{"role": "user", "content": question}, {"role": "assistant", "content": text}]
        try:
            self._length([*self._opening, *turn, turn[0]])
        except ModelError:
            # gpt-oss and Gemma 4 mark their reasoning with special tokens, and take back only the rest.
            tokenizer = self._model.tokenizer
            added = codec_of(tokenizer).added
            for mark in {added[x].content for x in answer.tokens if x in added and added[x].special}:
                text = text.rpartition(mark)[2]
            turn[1]["content"] = text
        self._turns.append(turn)

    def _messages(self, question: str, first: int = 0) -> list[Message]:
        earlier = [message for turn in self._turns[first:] for message in turn]
        return [*self._opening, *earlier, {"role": "user", "content": question}]

    def _length(self, messages: list[Message]) -> int:
        given = {name: self._options.get(name) for name in ("chat_template", "tools", "template_options")}
        return len(self._model.tokenizer.encode_chat(messages, add_generation_prompt=True, **given))
