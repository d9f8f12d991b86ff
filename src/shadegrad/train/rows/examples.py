"""Turns records and plain text into tokens, and marks those to learn."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import DataError, ModelError
from shadegrad.models.chat import Template
from shadegrad.models.conversation import REASONING_FIELDS, Conversation
from shadegrad.models.long_text import shared_start
from shadegrad.models.tokenizer import Tokenizer, codec_of
from shadegrad.train.readers.records import Chat, Completion, Instruction, Record
from shadegrad.train.rows.omissions import REASONING, SYSTEM, TOOLS, Omission, omissions
from shadegrad.train.rows.packing import Example
from shadegrad.train.rows.restoring import (
    PROMPT_END,
    THOUGHT,
    RestoringTemplate,
    with_last_prompt,
    with_last_reasoning,
)
from shadegrad.train.rows.turns import Encoded, Turns

_NO_ASSISTANT = (
    "plain text has no assistant to learn from; give conversations, or turn assistant_loss_only off"
)
_KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "weight", "label", THOUGHT, PROMPT_END}


def _is_known(role: str, name: str, value: Any) -> bool:
    """Whether a message's field is checked as a text, or holds none. A result's name repeats its call's."""
    reasoning = name in REASONING_FIELDS and isinstance(value, str)
    return reasoning or name in _KNOWN_FIELDS or (role, name) == ("tool", "name")


def _serious(found: set[Omission]) -> set[Omission]:
    return {each for each in found if each.remedy}


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    template: str | None
    """In place of the model's own."""
    options: Mapping[str, Any]
    """For the template, unless a record has its own."""
    assistant_only: bool
    vocabulary: int

    def written(self, record: Record) -> tuple[Record, set[Omission]]:
        """The form of the record in which most of it reaches the model, and what still does not."""
        has_template = (self.template or self.tokenizer.chat_template) is not None
        if isinstance(record, Instruction):
            record = record.chat if has_template or record.chat.conversation.tools else record.plain
        if not isinstance(record, Chat):
            return record, set()
        if not has_template:
            raise DataError("this is a conversation, but the model has no chat template; give chat_template")
        conversation = replace(record.conversation, options={**self.options, **record.conversation.options})
        found = omissions(self._template, conversation, self.assistant_only)
        for mends, restored in (
            ({SYSTEM, TOOLS}, self._with_last_prompt),
            ({REASONING}, with_last_reasoning),
        ):
            if found & mends:
                with suppress(ModelError):
                    other = restored(conversation)
                    left = omissions(self._template, other, self.assistant_only)
                    if _serious(left) < _serious(found):
                        conversation, found = other, left
        return record._replace(conversation=conversation), found | self._unread(conversation)

    def example(self, record: Record) -> Example:
        """Of a record from `written`."""
        if isinstance(record, Chat):
            return self._chat(record)
        if isinstance(record, Completion):
            return self._completion(record)
        if self.assistant_only:
            raise DataError(_NO_ASSISTANT)
        return self._completion(Completion("", str(record)))

    def plain_tokens(self, text: str) -> Array:
        if self.assistant_only:
            raise DataError(_NO_ASSISTANT)
        return self._tokens(text)

    def stretches(self, tokens: Array, context: int) -> list[Example]:
        """Of plain text, which is all learned."""
        return self.windows(Example(tokens, np.broadcast_to(True, tokens.shape)), context)

    def windows(self, example: Example, context: int) -> list[Example]:
        """Each fills a row. It opens with BOS if the model wants that, else with the token before it."""
        tokens, learned = example
        spans = [slice(at, at + context + 1) for at in range(0, len(tokens) - 1, context)]
        if self._wants_bos:
            return [Example(np.concatenate([tokens[:1], tokens[x][1:]]), learned[x]) for x in spans]
        return [Example(tokens[x], learned[x]) for x in spans]

    @cached_property
    def _wants_bos(self) -> bool:
        return bool(self.tokenizer.encode(""))

    @cached_property
    def _template(self) -> Template:
        own = codec_of(self.tokenizer).template(self.template, self.tokenizer.chat_template)
        return RestoringTemplate(own.source, own.name, own.tokens)

    @cached_property
    def _turns(self) -> Turns:
        return Turns(self._template)

    def _with_last_prompt(self, conversation: Conversation) -> Conversation:
        messages = list(conversation.messages)
        # What follows the last answer teaches nothing then, and would take the system message with it.
        while self.assistant_only and len(messages) > 1 and messages[-1]["role"] != "assistant":
            messages.pop()
        return with_last_prompt(conversation.with_messages(messages))

    def _unread(self, conversation: Conversation) -> set[Omission]:
        """The options that the template never names, and the messages' other fields that it does not use."""
        fields = {
            name
            for message in conversation.messages
            for name, value in message.items()
            if value not in ("", [], {}) and not _is_known(message["role"], name, value)
        }
        options = [name for name in conversation.options if not self._template.mentions(name)]
        unused = [name for name in fields if not self._uses(conversation, name)]
        return {
            Omission(f"the {kind} {str(name)[:40]!r}")
            for kind, names in (("option", options), ("messages' field", unused))
            for name in names
        }

    def _uses(self, conversation: Conversation, field: str) -> bool:
        """That the template names it is not enough: most have `name`, but only for tools."""
        if not self._template.mentions(field):
            return False
        without = [
            {name: x for name, x in each.items() if name != field or _is_known(each["role"], name, x)}
            for each in conversation.messages
        ]
        with suppress(ModelError):
            return self._template.render(conversation.with_messages(without)) != self._template.render(
                conversation
            )
        return True

    def _checked(self, tokens: Array) -> Array:
        """A tokenizer may have added tokens for which the model has no embedding."""
        if (token := int(tokens.max(initial=0))) >= self.vocabulary:
            text = self.tokenizer.decode([token])
            raise DataError(f"token {token} ({text!r}) is past the {self.vocabulary} that the model has")
        return tokens

    def _tokens(self, text: str) -> Array:
        """Text may spell special tokens, as a rendered conversation does. BOS comes once."""
        tokens = self._checked(codec_of(self.tokenizer).encode(text))
        return tokens[1:] if tokens[:2].tolist() == [self.tokenizer.bos] * 2 else tokens

    def _completion(self, record: Completion) -> Example:
        text, eos = record.prompt + record.completion, self.tokenizer.eos
        tokens = self._tokens(text)
        # A token that holds the prompt's end and the completion's start counts.
        first = shared_start(self._tokens(record.prompt), tokens) if self.assistant_only else 0
        if eos is not None and eos not in tokens[first:][-1:]:
            tokens = np.append(tokens, self._checked(np.array([eos], np.int32)))
        learned = np.zeros(len(tokens), bool)
        learned[first:] = bool(text.strip())
        return Example(tokens, learned)

    def _chat(self, record: Chat) -> Example:
        codec = codec_of(self.tokenizer)
        hidden, text, ids = codec.encode_chat(self._template, record.conversation, False)
        learned = np.full(len(ids), not self.assistant_only)
        if self.assistant_only or record.muted:
            encoded = Encoded(self.tokenizer, hidden, text, ids)
            answers = [at for at, each in enumerate(hidden.messages) if each["role"] == "assistant"]
            if self.assistant_only or not record.muted.isdisjoint(answers):
                for at, span in zip(answers, self._turns.answers(encoded), strict=True):
                    if at in record.muted or at >= record.prompt:
                        learned[encoded.tokens(span)] = at not in record.muted
            if not self.assistant_only and (others := record.muted.difference(answers)):
                for span in self._turns.contents(encoded, others):
                    learned[encoded.tokens(span)] = False
        bos = codec.missing_bos(ids[:1].tolist())
        return Example(self._checked(np.insert(ids, 0, bos)), np.insert(learned, 0, [False] * len(bos)))
