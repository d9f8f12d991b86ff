"""Turns what a caller gives as a prompt into token ids."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from shadegrad.core.errors import ArgumentError, ArgumentTypeError, ModelError
from shadegrad.models.chat import PROBE, template_text
from shadegrad.models.conversation import Message, checked, checked_options, checked_tools
from shadegrad.models.description import Description
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.models.turn_end import turn_end
from shadegrad.ops import checks

BYTES = bytes | bytearray
"""They are sequences of numbers, and would pass for token ids."""
_NEXT_TURN = [{"role": "assistant", "content": PROBE}, {"role": "user", "content": PROBE + "?"}]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two texts start with alike."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@dataclass(frozen=True)
class EncodedPrompt:
    tokens: list[int]
    source: str | list[Message] | None = None
    """The text or the messages that it was made from."""
    next_turn: Callable[[], Sequence[int]] | None = None
    """Gives the prompt of a further turn, in which a template may have rewritten this one."""

    def continues(self, earlier: "EncodedPrompt") -> bool:
        pairs = (self.source or (), earlier.source), (self.tokens, earlier.tokens)
        return any(old and len(new) > len(old) and new[: len(old)] == old for new, old in pairs)

    def lasting(self) -> int:
        """How many of its tokens a further turn is likely to start with."""
        return common_length(self.tokens, self.next_turn()) if self.next_turn else len(self.tokens)


def checked_token(token: Any, described: Description) -> int:
    return checks.whole("a token id", token, 0, described.vocabulary - 1)


def checked_tokens(tokens: Any, described: Description, context: int) -> list[int]:
    tokens = tokens.tolist() if isinstance(tokens, np.ndarray) else tokens
    if not isinstance(tokens, Sequence) or isinstance(tokens, BYTES):
        raise ArgumentTypeError(
            f"the prompt is {type(tokens).__name__}; give text, a list of messages or a list of token ids"
        )
    if len(tokens) == 0:
        raise ArgumentError("the prompt has no tokens")
    if len(tokens) > context:
        raise ArgumentError(
            f"the prompt has {len(tokens)} tokens, but the context holds {context}; shorten it, or "
            f"load the model with a larger context (it was trained for {described.context})"
        )
    return [checked_token(each, described) for each in tokens]


class PromptEncoder:
    """For one call's template, system message, tools and options."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        described: Description,
        context: int,
        system: Any,
        raw: bool,
        chat_template: Any,
        tools: Any,
        template_options: Any,
    ) -> None:
        self._tokenizer, self._described, self._context, self._raw = tokenizer, described, context, raw
        self._template = None if chat_template is None else template_text(chat_template)
        self._tools, self._options = checked_tools(tools), checked_options(template_options)
        if not isinstance(system, str | None):
            raise ArgumentTypeError(f"system is {type(system).__name__}; give the text of the system message")
        self._opening = [] if system is None else [{"role": "system", "content": system}]

    @cached_property
    def turn_ends(self) -> list[int]:
        """The token with which the template ends an answer, unless the model stops there anyway."""
        end = turn_end(self._tokenizer, self._template)
        return [] if end is None else [end]

    def __call__(self, prompt: Any) -> EncodedPrompt:
        has_template = self._template is not None or self._tokenizer.chat_template
        if isinstance(prompt, str) and not self._raw and has_template:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            messages = self._checked_messages(prompt)
            tokens = self._checked(self._chat(messages))
            return EncodedPrompt(tokens, messages, lambda: self._next_turn(messages) or tokens)
        if self._opening or self._tools or self._options:
            raise ArgumentError(
                "system, tools and template_options go to the chat template, which raw text, token ids and a "
                "model without a template do not use"
            )
        if isinstance(prompt, str):
            return EncodedPrompt(self._checked(self._tokenizer.encode(prompt)), prompt)
        return EncodedPrompt(self._checked(prompt))

    def _checked(self, tokens: Any) -> list[int]:
        return checked_tokens(tokens, self._described, self._context)

    def _checked_messages(self, messages: Any) -> list[Message]:
        """A copy, as a caller goes on to change the list."""
        renderer = self._tokenizer._template(self._template)
        conversation = checked(messages, self._tools, self._options)
        if self._opening:
            if conversation.messages[0]["role"] == "system":
                raise ArgumentError("the messages start with a system message already; leave out system")
            conversation = checked([*self._opening, *messages], self._tools, self._options)
            marked = [{"role": "system", "content": PROBE}, *conversation.messages[1:]]
            if PROBE not in renderer.render(replace(conversation, messages=marked), True):
                warnings.warn("the chat template leaves out the system message", stacklevel=4)
        if self._tools and not renderer.writes_tools(conversation):
            raise ModelError(
                f"{renderer.name}: the chat template leaves out the tools; give a chat_template that writes "
                "them, or describe them in the system message"
            )
        if unused := [name for name in self._options if not renderer.mentions(name)]:
            warnings.warn(f"the chat template does not use {', '.join(map(repr, unused))}", stacklevel=4)
        return conversation.messages

    def _chat(self, messages: list[Message]) -> list[int]:
        return self._tokenizer.encode_chat(
            messages,
            add_generation_prompt=True,
            chat_template=self._template,
            tools=self._tools,
            template_options=self._options,
        )

    def _next_turn(self, messages: list[Message]) -> list[int] | None:
        try:
            return self._chat([*messages, *_NEXT_TURN])
        except ModelError:
            # The template takes no such turn, which is no fault of this prompt.
            return None
