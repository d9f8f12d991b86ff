"""Turns text and conversations into token ids, and ids into text."""

import codecs
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shadegrad.core.errors import ArgumentTypeError
from shadegrad.models import chat
from shadegrad.models.codec import Codec
from shadegrad.models.conversation import Messages, Tools, checked
from shadegrad.models.vocabulary import read_folder, read_gguf
from shadegrad.models.vocabulary.common import Vocabulary, reading


def from_gguf(fields: Mapping[str, Any], name: str) -> "Tokenizer":
    """From a GGUF file's metadata, as plain values by key. Errors call the file `name`."""
    with reading(name):
        return Tokenizer(read_gguf.read(fields, name))


def from_folder(folder: Path) -> "Tokenizer":
    with reading(folder):
        return Tokenizer(read_folder.read(folder))


def codec_of(tokenizer: "Tokenizer") -> Codec:
    """For the package's own use. As a member it would be part of the public interface."""
    return tokenizer._codec


def use_template(tokenizer: "Tokenizer", text: str) -> None:
    """In place of the model's, and of its template for tools."""
    tokenizer.chat_template = text
    tokenizer._codec.vocabulary = replace(tokenizer._codec.vocabulary, tool_template=None)


class TextStream:
    """The text that tokens add to those in `after`, each character as soon as all its bytes came."""

    def __init__(self, codec: Codec, after: Sequence[int]) -> None:
        self._codec, self._utf8 = codec, codecs.getincrementaldecoder("utf-8")("replace")
        self._utf8.decode(b"".join(map(codec.token_bytes, after[-3:])))
        self._prefixed = codec.vocabulary.rules.space_prefix and len(after) == 0

    def add(self, token: int) -> str:
        piece, prefixed, self._prefixed = self._codec.token_bytes(token), self._prefixed, False
        return self._utf8.decode(piece.removeprefix(b" ") if prefixed else piece)

    def end(self) -> str:
        return self._utf8.decode(b"", final=True)


class Tokenizer:
    """Get one from `Model.tokenizer`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._codec = Codec(vocabulary)
        self.bos, self.eos = vocabulary.named.get("bos"), vocabulary.named.get("eos")
        self.chat_template = vocabulary.chat_template
        self.stop_tokens = self._codec.stop_tokens
        """Every token that ends generation."""

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS if the model wants it. Without `parse_special`, "<s>" is just text."""
        ids: list[int] = self._codec.encode(text, add_special, parse_special).tolist()
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out."""
        if not isinstance(ids, Iterable):
            raise ArgumentTypeError(f"ids is {type(ids).__name__}; give a list of token ids")
        return "".join(self._stream(ids))

    def _stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        stream = TextStream(self._codec, after)
        yield from filter(None, map(stream.add, tokens))
        if text := stream.end():
            yield text

    def render_chat(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = False,
        chat_template: str | None = None,
        tools: Tools | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> str:
        """`template_options` are further variables for the template, such as `enable_thinking`."""
        conversation = checked(messages, tools, template_options)
        return self._template(chat_template).render(conversation, add_generation_prompt)

    def encode_chat(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = False,
        chat_template: str | None = None,
        tools: Tools | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Only the template makes special tokens: in a message, a tool or an option their text stays text."""
        template, conversation = self._template(chat_template), checked(messages, tools, template_options)
        ids: list[int] = self._codec.encode_chat(template, conversation, add_generation_prompt)[2].tolist()
        return self._codec.missing_bos(ids) + ids

    def _template(self, source: str | None) -> chat.Template:
        return self._codec.template(source, self.chat_template)
