"""Turns records and plain text into tokens, and marks those to learn."""

import re
from dataclasses import dataclass

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import DataError
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.train.packing import Example
from shadegrad.train.records import Chat, Completion, Instruction, Record

_PIECE = 1 << 16
"""Characters to encode at once: the tokenizer needs hundreds of bytes for each."""
_WORD_END = re.compile(r"(?<=[^\W_])[ \n]")
_NO_ASSISTANT = (
    "plain text has no assistant to learn from; give conversations, or turn assistant_loss_only off"
)


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    template: str | None
    """In place of the model's own."""
    assistant_only: bool
    vocabulary: int

    def checked(self, example: Example) -> Example:
        """A tokenizer may have added tokens for which the model has no embedding."""
        if (token := int(example.tokens.max(initial=0))) >= self.vocabulary:
            text = self.tokenizer.decode([token])
            raise DataError(f"token {token} ({text!r}) is past the {self.vocabulary} that the model has")
        return example

    def example(self, record: Record) -> Example:
        has_template = (self.template or self.tokenizer.chat_template) is not None
        if isinstance(record, Instruction):
            record = record.chat if has_template else record.plain
        if isinstance(record, Chat):
            if not has_template:
                raise DataError(
                    "this is a conversation, but the model has no chat template; give chat_template"
                )
            return self._chat(record)
        if isinstance(record, Completion):
            return self._completion(record)
        if self.assistant_only:
            raise DataError(_NO_ASSISTANT)
        return self._completion(Completion("", record))

    def stretches(self, text: str, context: int) -> list[Example]:
        """Each fills a row. It opens with BOS if the model wants that, else with the token before it."""
        if self.assistant_only:
            raise DataError(_NO_ASSISTANT)
        tokens, has_bos = self._tokens(text), bool(self.tokenizer.encode(""))
        parts = [tokens[at : at + context + 1].copy() for at in range(0, len(tokens) - 1, context)]
        if has_bos:
            for part in parts:
                part[0] = tokens[0]
        return [Example(part, np.ones(len(part), bool)) for part in parts]

    def _tokens(self, text: str) -> Array:
        """Text may spell special tokens, as a rendered conversation does. BOS comes once."""
        pieces: list[Array] = []
        start = 0
        while start < len(text) or not pieces:
            cut = _WORD_END.search(text, start + _PIECE)
            stop = cut.start() if cut else len(text)
            # After a word, a piece gets none of what the tokenizer puts at the start of a text.
            word = "a" if start else ""
            ids = self.tokenizer.encode(word + text[start:stop])
            pieces.append(np.array(ids[len(self.tokenizer.encode(word)) :] if word else ids, np.int32))
            start = stop
        tokens = np.concatenate(pieces)
        return tokens[1:] if tokens[:2].tolist() == [self.tokenizer.bos] * 2 else tokens

    def _completion(self, record: Completion) -> Example:
        text, eos = record.prompt + record.completion, self.tokenizer.eos
        tokens = self._tokens(text)
        first = 0
        if self.assistant_only:
            # A token that holds the prompt's end and the completion's start counts.
            prompt = self._tokens(record.prompt)[: len(tokens)]
            first = int(np.append(prompt == tokens[: len(prompt)], False).argmin())
        if eos is not None and eos not in tokens[first:][-1:]:
            tokens = np.append(tokens, np.int32(eos))
        return Example(tokens, (np.arange(len(tokens)) >= first) & bool(text.strip()))

    def _chat(self, record: Chat) -> Example:
        if self.assistant_only:
            ids, mask = self.tokenizer._encode_chat_masked(record.messages, self.template)
            learned = np.array(mask, bool)
            if not all(record.answers):
                # A header parts each answer from the one before.
                answer = np.cumsum(np.diff(learned, prepend=False) & learned)
                if answer[-1] != len(record.answers):
                    raise DataError("the chat template does not keep the assistant's messages apart")
                learned &= np.array([False, *record.answers])[answer]
        else:
            ids = self.tokenizer.encode_chat(record.messages, chat_template=self.template)
            learned = np.ones(len(ids), bool)
        if any("tool_calls" in each for each in record.messages):
            self._check_tool_calls(record)
        return Example(np.array(ids, np.int32), learned)

    def _check_tool_calls(self, record: Chat) -> None:
        """A template that knows no tools would teach empty answers."""
        renamed = [
            each
            | {
                "tool_calls": [
                    call | {"name": "?", "function": call["function"] | {"name": "?"}} for call in calls
                ]
            }
            if (calls := each.get("tool_calls"))
            else each
            for each in record.messages
        ]
        texts = {
            self.tokenizer.render_chat(each, chat_template=self.template)
            for each in (record.messages, renamed)
        }
        if len(texts) == 1:
            raise DataError("the chat template leaves out tool calls; give a chat_template that writes them")
