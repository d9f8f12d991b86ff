"""Turns text and conversations into token ids, and ids into text."""

import codecs
import operator
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, ModelError
from shadegrad.models import chat
from shadegrad.models.conversation import Conversation, Messages, Tools, check_text, checked
from shadegrad.models.long_text import encode_in_windows
from shadegrad.models.vocabulary import backend, read_folder, read_gguf
from shadegrad.models.vocabulary.common import ALPHABET, BYTE_TOKENS, SPACE, Vocabulary, reading

_BREAK = "\ufdd0\ufdd1"
"""Two noncharacters. Within a special token's text they hide it; the normalizer then drops them."""
_AS_LATIN1 = {ord(letter): byte for byte, letter in enumerate(ALPHABET)}


def from_gguf(fields: Mapping[str, Any], name: str) -> "Tokenizer":
    """From a GGUF file's metadata, as plain values by key. Errors call the file `name`."""
    with reading(name):
        return Tokenizer(read_gguf.read(fields, name))


def from_folder(folder: Path) -> "Tokenizer":
    with reading(folder):
        return Tokenizer(read_folder.read(folder))


def _either(with_tools: str, without: str) -> str:
    """One template that writes exactly what either would. Jinja drops a template's last line feed."""
    first, second = with_tools.removesuffix("\n"), without.removesuffix("\n")
    return "{% if tools %}\n" + first + "{%+ else %}\n" + second + "{%+ endif %}"


class Tokenizer:
    """Get one from `Model.tokenizer`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        rules = vocabulary.rules
        special = {token: x for token, x in rules.added.items() if x.special or token in vocabulary.ends}
        # They must be looked for before the normalizer drops the breaks.
        self._added = {**rules.added, **{token: x._replace(normalized=False) for token, x in special.items()}}
        normalizer = backend.normalizers([backend.replacing(_BREAK, ""), *backend.steps(rules.normalizer)])
        self._backend = backend.build(
            rules.model, self._added, normalizer=normalizer, pre_tokenizer=rules.pre_tokenizer
        )
        # The library has its own copy of the tokens and merges, and ours can take 100 MB.
        self._vocabulary = replace(vocabulary, rules=replace(rules, model={"vocab": {}}))
        self.bos, self.eos = vocabulary.named.get("bos"), vocabulary.named.get("eos")
        self.chat_template = vocabulary.chat_template
        self.stop_tokens = vocabulary.ends
        """Every token that ends generation."""
        if set(map(self._backend.token_to_id, ("<|return|>", "<|call|>"))) <= vocabulary.ends:
            # In gpt-oss this closes one message of several.
            self.stop_tokens -= {self._backend.token_to_id("<|end|>")}
        self._special = {each.content for each in special.values() if len(each.content) > 1} | {_BREAK}
        self._lengths = {len(each) for each in self._special}
        self._openings = re.compile(f"[{re.escape(''.join({each[0] for each in self._special}))}]")

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS if the model wants it. Without `parse_special`, "<s>" is just text."""
        ids: list[int] = self._encode_array(text, add_special, parse_special).tolist()
        return ids

    def _encode_array(self, text: str, add_special: bool = True, parse_special: bool = True) -> Array:
        check_text(text, "the text")
        text = text.replace(_BREAK, self._hidden(_BREAK)) if parse_special else self._hidden(text)
        return np.insert(self._ids(text), 0, self._start() if add_special else [])

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out."""
        if not isinstance(ids, Iterable):
            raise ArgumentTypeError(f"ids is {type(ids).__name__}; give a list of token ids")
        return "".join(self._stream(ids))

    def _stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to those in `after`, each character as soon as all its bytes came."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(b"".join(map(self._bytes, after[-3:])))
        prefixed = self._vocabulary.rules.space_prefix and len(after) == 0
        for token in tokens:
            piece = self._bytes(token)
            if text := decoder.decode(piece.removeprefix(b" ") if prefixed else piece):
                yield text
            prefixed = False
        if text := decoder.decode(b"", final=True):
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
        ids: list[int] = self._encoded_chat(template, conversation, add_generation_prompt)[2].tolist()
        return self._start(ids) + ids

    def _start(self, ids: Sequence[int] = ()) -> list[int]:
        """BOS, if the model wants it and `ids` lack it."""
        wanted = self._vocabulary.add_bos and self.bos not in ids[:1]
        return [self.bos] if wanted and self.bos is not None else []

    def _ids(self, text: str) -> Array:
        """Of a text in which special tokens are already hidden or not, without BOS."""
        with reading(self._vocabulary.name):
            return encode_in_windows(
                text, lambda part: self._backend.encode(part, add_special_tokens=False).ids
            )

    def _hidden(self, text: str) -> str:
        """With a break after the first character of each special token."""

        def broken(found: re.Match[str]) -> str:
            at = found.start()
            return found[0] + _BREAK * any(text[at : at + n] in self._special for n in self._lengths)

        return self._openings.sub(broken, text)

    def _bytes(self, token: int) -> bytes:
        try:
            token = operator.index(token)
        except TypeError:
            raise ArgumentTypeError(f"a token is {type(token).__name__}; give whole numbers") from None
        if not 0 <= token < 1 << 32:
            raise ArgumentError(f"{token} is not a token id")
        # A model may have more rows than its tokenizer has tokens.
        text: str = (
            self._added[token].content if token in self._added else self._backend.id_to_token(token) or ""
        )
        if not self._vocabulary.rules.byte_level:
            return bytes([BYTE_TOKENS[text]]) if text in BYTE_TOKENS else text.replace(SPACE, " ").encode()
        if token in self._added:
            return text.encode()
        return text.translate(_AS_LATIN1).encode("latin-1", "replace")

    def _template(self, source: str | None) -> chat.Template:
        name, named = self._vocabulary.name, self._vocabulary.named
        if source is None and self.chat_template is None:
            raise ModelError(f"{name} has no chat template; give one, or use plain text")
        tokens = {f"{role}_token": self._backend.id_to_token(token) or "" for role, token in named.items()}
        if source is None and self.chat_template and self._vocabulary.tool_template:
            source = _either(self._vocabulary.tool_template, self.chat_template)
        return chat.Template(
            check_text(self.chat_template if source is None else source, "chat_template"), name, tokens
        )

    def _encoded_chat(
        self, template: chat.Template, plain: Conversation, prompt: bool
    ) -> tuple[Conversation, str, Array]:
        """The conversation with its special tokens hidden, its text, and its ids without an added BOS."""
        if not chat.reads_messages(template.source):
            raise ModelError(
                f"{template.name}: the chat template {reprlib.repr(template.source)} never uses `messages`; "
                "give the text of a Jinja template"
            )
        hidden = plain.rewritten(self._hidden)
        text = template.render(hidden, prompt)
        ids = self._ids(text)
        if hidden != plain:
            # In an odd vocabulary, merges can put a special token together again.
            merged = any(
                (content := self._added[token].content) in self._special
                and np.count_nonzero(ids == token) > text.count(content)
                for token in self._added.keys() & np.unique(ids).tolist()
            )
            if merged or text.replace(_BREAK, "") != template.render(plain, prompt):
                raise ModelError(
                    f"{template.name}: a message holds the text of a special token, and this template or "
                    "vocabulary cannot keep it as text; remove it, or encode the result of render_chat"
                )
        return hidden, text, ids
