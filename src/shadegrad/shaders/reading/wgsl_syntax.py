"""Cuts WGSL into tokens and top-level declarations. The driver's compiler checks the rest."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shadegrad.core.errors import ShaderError
from shadegrad.shaders.reading.text import without_comments

# A '>' stays apart from what follows it, as it may close a type.
_TOKEN = re.compile(
    r"0[xX][\w.]+|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\w*|\w+|&&|\|\||\+\+|--|<<=?|->|[-+*/%&|^=!<]=|\S"
)
_CLOSING = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def tokenize(text: str) -> list[Token]:
    return [Token(found[0], found.start()) for found in _TOKEN.finditer(without_comments(text, nested=True))]


def spelled(tokens: Sequence[Token]) -> str:
    """Their text, with a space only where there was one."""
    return "".join(
        " " * (at > 0 and tokens[at - 1].end < each.start) + each.text for at, each in enumerate(tokens)
    )


def closing(tokens: Sequence[Token], at: int) -> int:
    """Where the bracket that opens at `at` closes."""
    opening, depth = tokens[at].text, 0
    for index in range(at, len(tokens)):
        depth += (tokens[index].text == opening) - (tokens[index].text == _CLOSING[opening])
        if not depth:
            return index
    raise ShaderError(f"a {opening!r} is never closed, at `{spelled(tokens[max(at - 3, 0) : at + 6])}`")


def split(tokens: Sequence[Token], separator: str = ",") -> list[Sequence[Token]]:
    """At each separator outside brackets and the arguments of types."""
    parts, start, at, depth = [], 0, 0, 0
    while at < len(tokens):
        text = tokens[at].text
        if text in _CLOSING:
            at = closing(tokens, at)
        elif text == "<" and re.fullmatch(r"var|array|atomic|vec\d|mat\dx\d|texture\w*", tokens[at - 1].text):
            depth += 1
        elif text == ">" and depth:
            depth -= 1
        elif text == separator and not depth:
            parts.append(tokens[start:at])
            start = at + 1
        at += 1
    return [part for part in (*parts, tokens[start:]) if part]


class Declaration(NamedTuple):
    attributes: dict[str, list[Sequence[Token]]]
    """Each with its arguments."""
    tokens: Sequence[Token]
    """From after the attributes on, without a last ';'."""
    start: int
    end: int

    @property
    def keyword(self) -> str:
        return self.tokens[0].text

    @property
    def named_at(self) -> int:
        texts = [each.text for each in self.tokens[:8]]
        return texts.index(">") + 1 if texts[:2] == ["var", "<"] else 1

    @property
    def name(self) -> str:
        return self.tokens[self.named_at].text

    @property
    def type(self) -> Sequence[Token]:
        """Of a variable or a constant. It is empty where none is written."""
        return split(self.tokens, "=")[0][self.named_at + 2 :]

    @property
    def value(self) -> Sequence[Token]:
        return self.tokens[len(split(self.tokens, "=")[0]) + 1 :]


def attributes_at(tokens: Sequence[Token], at: int) -> tuple[dict[str, list[Sequence[Token]]], int]:
    """Those that start at `at`, and where they end."""
    found: dict[str, list[Sequence[Token]]] = {}
    while tokens[at].text == "@":
        name, at = tokens[at + 1].text, at + 2
        found[name] = []
        if tokens[at].text == "(":
            end = closing(tokens, at)
            found[name], at = split(tokens[at + 1 : end]), end + 1
    return found, at


def declarations(tokens: Sequence[Token]) -> Iterator[Declaration]:
    at = 0
    while at < len(tokens):
        start = tokens[at].start
        attributes, at = attributes_at(tokens, at)
        braced = tokens[at].text in ("fn", "struct")
        ending = "{" if braced else ";"
        end = next((i for i in range(at, len(tokens)) if tokens[i].text == ending), None)
        if end is None:
            raise ShaderError(f"a {ending!r} is missing after `{spelled(tokens[at : at + 8])}`")
        end = closing(tokens, end) if braced else end
        if end > at:
            yield Declaration(attributes, tokens[at : end + braced], start, tokens[end].end)
        at = end + 1
