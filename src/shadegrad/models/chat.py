"""Renders conversations with a model's chat template, and finds the assistant's turns in them."""

import os
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2

from shadegrad.core.errors import ArgumentError, ArgumentTypeError, ModelError
from shadegrad.models import sandbox
from shadegrad.models.formats.disk import read_text

Messages = Sequence[Mapping[str, Any]]
_PROBE = "Probe7f3a"


class End(NamedTuple):
    """Where a token that ends a turn lies in the text, and whether generation stops at it."""

    start: int
    stop: int
    stops: bool


def reads_messages(source: str) -> bool:
    """Any text is valid Jinja, so a path or a template's name would take the conversation's place."""
    return "messages" in source


def is_template_text(given: object) -> bool:
    return isinstance(given, str) and ("{{" in given or "{%" in given)


def template_text(given: str | os.PathLike[str]) -> str:
    """Of a template that is given as its Jinja text, or as a file."""
    if is_template_text(given):
        return str(given)
    if not isinstance(given, str | os.PathLike):
        raise ArgumentTypeError(f"chat_template is {type(given).__name__}; give Jinja text or a file's path")
    source = read_text(path := Path(given))
    if not reads_messages(source) or path.suffix.lower() == ".json":
        raise ModelError(f"{path} is not a chat template; give a Jinja file that writes out `messages`")
    return source


def check_text(text: Any, what: str) -> str:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"{what} is {type(text).__name__}; give a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{what} is not valid Unicode: character {error.start} is the lone surrogate "
            f"{text[error.start]!r}; give it as UTF-8"
        ) from None
    return text


def checked(messages: Any) -> Messages:
    """A copy made of plain data, so that a template reaches no object of the caller's."""
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise ArgumentTypeError(f"messages is {type(messages).__name__}; give a list of dictionaries")
    if not messages:
        raise ArgumentError("messages is empty; give at least one")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ArgumentError(f"message {index} has no role; give {{'role': 'user', 'content': 'Hello'}}")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise ArgumentError(f"message {index} has the content {message.get('content')!r}; give text")
    return rewritten(messages, lambda text: check_text(text, "a message"))


def rewritten(messages: Messages, change: Callable[[str], str]) -> Messages:
    """With `change` applied to every text in them."""

    def copy(value: Any) -> Any:
        if isinstance(value, str):
            return change(value)
        if isinstance(value, Mapping):
            return {copy(key): copy(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise ArgumentTypeError(f"a message holds {type(value).__name__}; give what JSON can hold")

    return [copy(message) for message in messages]


def _shared(one: str, other: str) -> int:
    """The length of their common start."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


@dataclass(frozen=True)
class Template:
    source: str
    name: str
    tokens: Mapping[str, str]
    """`bos_token` and the like."""

    def render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        variables = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            text = sandbox.render(self.source, {**self.tokens, "tools": None, "documents": None, **variables})
            text.encode()
        except Exception as error:
            line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise ModelError(f"{self.name}: the chat template failed{line}: {error}") from error
        return text

    def assistant_spans(self, messages: Messages, text: str, ends: Sequence[End]) -> list[tuple[int, int]]:
        """Where in `text`, the rendered messages, each answer lies: from its header through its end token."""
        header, prompt = self._headers()
        waiting = deque(self._find(header, messages, text))
        spans: list[tuple[int, int]] = []
        start, continuing = None, False
        for end in ends:
            while waiting and waiting[0] + len(header) <= end.start:
                at = waiting.popleft()
                if not continuing:
                    start = at + len(prompt if text.startswith(prompt, at) else header)
            # After gpt-oss's analysis, the model goes on to write the next header itself.
            continuing = start is not None and not end.stops and text.startswith(header, end.stop)
            if start is not None and not continuing:
                spans.append((start, end.stop))
                start = None
        answers = [message for message in messages if message["role"] == "assistant"]
        if len(spans) != len(answers):
            self._refuse(
                f"{len(answers)} messages are the assistant's, but {len(spans)} turns start with {header!r} "
                "and end with a stop token"
            )
        for answer, (start, stop) in zip(answers, spans, strict=True):
            # Templates trim, and drop reasoning or the text beside a tool call, but they keep the last word.
            if isinstance(answer.get("content"), str) and not answer.get("tool_calls"):
                words = re.findall(r"\w+", answer["content"].rpartition("</think>")[2])
                if words and words[-1] not in text[start:stop]:
                    self._refuse(f"the answer that ends in {words[-1]!r} is not within its turn")
        return spans

    def _headers(self) -> tuple[str, str]:
        """What precedes every answer, and the generation prompt, which may go on to open a think block."""
        user, answer = {"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}
        first = {"role": "user", "content": _PROBE}
        closed, prompted, answered = (
            self.render(messages, prompt).partition(_PROBE)[2]
            for messages, prompt in (([first], False), ([first], True), ([first, answer, user], False))
        )
        # With no generation prompt, as in Mistral's, the answer follows what closes the question.
        skip = _shared(closed, prompted) if prompted != closed else 0
        prompt = prompted[skip:].lstrip()
        header = prompt[: _shared(prompt, answered[skip:].lstrip())]
        if not header:
            self._refuse("the template puts no header before an answer")
        return header, prompt

    def _find(self, header: str, messages: Messages, text: str) -> list[int]:
        """Where the template itself wrote the header: a message that spells it has it blotted out."""
        word = header.strip()
        blotted = [
            {**changed, "role": message["role"]}
            for message, changed in zip(
                messages, rewritten(messages, lambda each: each.replace(word, "_" * len(word))), strict=True
            )
        ]
        same = text if blotted == messages else self.render(blotted)
        if len(same) != len(text):
            self._refuse(f"the template treats {word!r} in a message specially")
        return [found.start() for found in re.finditer(re.escape(header), same)]

    def _refuse(self, why: str) -> NoReturn:
        raise ModelError(f"{self.name}: cannot tell which tokens are the assistant's: {why}")
