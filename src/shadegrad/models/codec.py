"""The operations on tokens that `Tokenizer` is built from. Training needs them too, to mask answers."""

import operator
import re
import reprlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, ModelError
from shadegrad.models import chat
from shadegrad.models.conversation import Conversation, check_text
from shadegrad.models.long_text import encode_in_windows
from shadegrad.models.vocabulary import backend
from shadegrad.models.vocabulary.common import ALPHABET, BYTE_TOKENS, SPACE, Vocabulary, reading

_BREAK = "\ufdd0\ufdd1"
"""Two noncharacters. Put inside a special token's text, they stop it matching. The normalizer drops them."""
_WIDE_SPACE = re.compile(r"(?=[^\S\0-\x7f])")
_AS_LATIN1 = {ord(letter): byte for byte, letter in enumerate(ALPHABET)}


def _either(with_tools: str, without: str) -> str:
    """One template that writes exactly what either would. Jinja drops a template's last line feed."""
    first, second = with_tools.removesuffix("\n"), without.removesuffix("\n")
    return "{% if tools %}\n" + first + "{%+ else %}\n" + second + "{%+ endif %}"


class Codec:
    def __init__(self, vocabulary: Vocabulary) -> None:
        rules = vocabulary.rules
        special = {token: x for token, x in rules.added.items() if x.special or token in vocabulary.ends}
        # Special tokens must be matched before the normalizer drops the breaks.
        self.added = {**rules.added, **{token: x._replace(normalized=False) for token, x in special.items()}}
        normalizer = backend.normalizers([backend.replacing(_BREAK, ""), *backend.steps(rules.normalizer)])
        self._backend = backend.build(
            rules.model, self.added, normalizer=normalizer, pre_tokenizer=rules.pre_tokenizer
        )
        # The library has its own copy of the tokens and merges, and ours can take 100 MB.
        self.vocabulary = replace(vocabulary, rules=replace(rules, model={"vocab": {}}))
        self.stop_tokens = vocabulary.ends
        if set(map(self._backend.token_to_id, ("<|return|>", "<|call|>"))) <= vocabulary.ends:
            # In gpt-oss this closes one message of several.
            self.stop_tokens -= {self._backend.token_to_id("<|end|>")}
        self._special = {each.content for each in special.values() if len(each.content) > 1} | {_BREAK}
        self._lengths = {len(each) for each in self._special}
        self._openings = re.compile(f"[{re.escape(''.join({each[0] for each in self._special}))}]")

    def encode(self, text: str, add_special: bool = True, parse_special: bool = True) -> Array:
        check_text(text, "the text")
        text = text.replace(_BREAK, self._hidden(_BREAK)) if parse_special else self._hidden(text)
        return np.insert(self.ids(text), 0, self.missing_bos() if add_special else [])

    def missing_bos(self, ids: Sequence[int] = ()) -> list[int]:
        """BOS, if the model wants it and `ids` lack it."""
        bos = self.vocabulary.named.get("bos")
        return [bos] if self.vocabulary.add_bos and bos is not None and bos not in ids[:1] else []

    def ids(self, text: str) -> Array:
        """Encodes the text as it stands: adds no BOS, and hides no special token."""
        if self.vocabulary.rules.strips_ascii_only:
            text = _WIDE_SPACE.sub(_BREAK, text)
        with reading(self.vocabulary.name):
            return encode_in_windows(
                text, lambda part: self._backend.encode(part, add_special_tokens=False).ids
            )

    def _hidden(self, text: str) -> str:
        """Puts a break after the first character of each special token, so that it is encoded as text."""

        def broken(found: re.Match[str]) -> str:
            at = found.start()
            return found[0] + _BREAK * any(text[at : at + n] in self._special for n in self._lengths)

        return self._openings.sub(broken, text)

    def token_bytes(self, token: int) -> bytes:
        try:
            token = operator.index(token)
        except TypeError:
            raise ArgumentTypeError(f"a token is {type(token).__name__}; give whole numbers") from None
        if not 0 <= token < 1 << 32:
            raise ArgumentError(f"{token} is not a token id")
        # A model may have more rows than its tokenizer has tokens.
        text: str = (
            self.added[token].content if token in self.added else self._backend.id_to_token(token) or ""
        )
        if not self.vocabulary.rules.byte_level:
            return bytes([BYTE_TOKENS[text]]) if text in BYTE_TOKENS else text.replace(SPACE, " ").encode()
        if token in self.added:
            return text.encode()
        return text.translate(_AS_LATIN1).encode("latin-1", "replace")

    def encode_chat(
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
        ids = self.ids(text)
        if hidden != plain:
            # In an odd vocabulary, merges can put a special token together again.
            merged = any(
                (content := self.added[token].content) in self._special
                and np.count_nonzero(ids == token) > text.count(content)
                for token in self.added.keys() & np.unique(ids).tolist()
            )
            if merged or text.replace(_BREAK, "") != template.render(plain, prompt):
                raise ModelError(
                    f"{template.name}: a message holds the text of a special token, and this template or "
                    "vocabulary cannot keep it as text; remove it, or encode the result of render_chat"
                )
        return hidden, text, ids

    def template(self, given: str | None, default: str | None) -> chat.Template:
        """The `given` template, or else `default` together with the model's template for tools."""
        name, named = self.vocabulary.name, self.vocabulary.named
        if given is None and default is None:
            raise ModelError(f"{name} has no chat template; give one, or use plain text")
        tokens = {f"{role}_token": self._backend.id_to_token(token) or "" for role, token in named.items()}
        if given is None and default and self.vocabulary.tool_template:
            given = _either(self.vocabulary.tool_template, default)
        return chat.Template(check_text(default if given is None else given, "chat_template"), name, tokens)
