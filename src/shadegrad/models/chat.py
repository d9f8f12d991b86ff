"""Renders conversations with a model's chat template."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shadegrad.core.errors import ArgumentError, ArgumentTypeError, ModelError
from shadegrad.core.files import as_path
from shadegrad.models import sandbox
from shadegrad.models.call_styles import STYLES, Style
from shadegrad.models.conversation import REASONING_FIELDS, Conversation, Message, checked, checked_tools
from shadegrad.models.formats.disk import read_text

PROBE = "Probe7f3a"
"""A word to look for in what a template writes."""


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
    source = read_text(path := as_path("chat_template", given))
    if not reads_messages(source) or path.suffix.lower() == ".json":
        raise ModelError(f"{path} is not a chat template; give a Jinja file that writes out `messages`")
    return source


def read_tools(path: Path) -> list[dict[str, Any]] | None:
    text = read_text(path)
    try:
        return checked_tools(text)
    except (ArgumentError, ArgumentTypeError) as error:
        raise ArgumentError(f"{path}: {error}") from None


def _with_reasoning_aliases(message: Message) -> Message:
    """Templates differ in the name under which they look for an answer's reasoning."""
    reasoning = next((x for x in map(message.get, REASONING_FIELDS) if x and isinstance(x, str)), None)
    if reasoning is None:
        return message
    return message | {name: message.get(name) or reasoning for name in REASONING_FIELDS}


@dataclass(frozen=True)
class Template:
    source: str
    name: str
    tokens: Mapping[str, str]
    """`bos_token` and the like."""

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        messages = [_with_reasoning_aliases(each) for each in conversation.messages]
        if any("tool_calls" in each for each in messages):
            messages = self._call_style(messages)
        return self._render(conversation.with_messages(messages), add_generation_prompt)

    def mentions(self, name: str) -> bool:
        """Whether it may read a variable or a field of that name."""
        return name in self._words

    def writes_tools(self, conversation: Conversation) -> bool:
        """Whether the prompt for an answer would differ without the conversation's tools."""
        bare = Conversation(conversation.messages, None, conversation.options)
        return self.render(conversation, True) != self.render(bare, True)

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.source))

    @cached_property
    def _call_style(self) -> Style:
        question = {"role": "user", "content": "Question"}
        call = {"role": "assistant", "function_call": {"name": PROBE, "arguments": {"x": "y"}}}
        first = checked([question, call]).messages
        second = checked([question, call, {"role": "tool", "content": "Result"}]).messages
        # One call has no id, and the other has one as long as OpenAI's.
        second[1]["tool_calls"][0]["id"] = second[2]["tool_call_id"] = "call_" + "0" * 24
        for style in STYLES:
            with suppress(ModelError):
                if all(PROBE in self._render(Conversation(style(each)), False) for each in (first, second)):
                    return style
        return STYLES[0]

    def _render(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        variables = {**self.tokens, "documents": None, **conversation.options}
        variables |= {"messages": conversation.messages, "tools": conversation.tools}
        try:
            text = sandbox.render(self.source, variables | {"add_generation_prompt": add_generation_prompt})
            text.encode()
        except Exception as error:
            line = f" at line {error.line}" if isinstance(error, sandbox.RenderError) and error.line else ""
            raise ModelError(f"{self.name}: the chat template failed{line}: {error}") from error
        return text
