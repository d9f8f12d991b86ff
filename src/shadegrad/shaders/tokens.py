"""Splits shader text into tokens that can be rewritten in place, keeping every line where it is."""

import re
from itertools import accumulate

from shadegrad.core.errors import ShaderError
from shadegrad.shaders.source import Source

# `>` stands alone, so that `vec4<u32>>` closes two brackets.
_TOKEN = re.compile(
    r"((?:\s|//[^\n]*|/\*.*?\*/)*+)"
    r"(0x\w+|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\w*|\w+|->|<<=?|[-+*/%&|^=!<]=|&&|\|\||\+\+|--|.|\Z)",
    re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Tokens:
    def __init__(self, source: Source) -> None:
        self.source = source
        pairs = _TOKEN.findall(source.text)
        self.gaps: list[str] = [gap for gap, _ in pairs]
        self.words: list[str] = [word for _, word in pairs]
        self.output = list(self.words)
        self._lines = list(accumulate(gap.count("\n") for gap in self.gaps))

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, at: int) -> str:
        return self.words[at] if 0 <= at < len(self.words) else ""

    def closing(self, at: int) -> int:
        """Where the bracket that opens at `at` is closed."""
        opener, depth = self.words[at], 0
        for index in range(at, len(self.words)):
            depth += (self.words[index] == opener) - (self.words[index] == _CLOSERS[opener])
            if depth == 0:
                return index
        raise self.error(at, f"'{opener}' is never closed")

    def replace(self, start: int, end: int, text: str) -> None:
        """Puts `text` in place of the tokens from `start` up to `end`."""
        self.output[start:end] = [text] + [""] * (end - start - 1)
        for at in range(start + 1, end):
            if "\n" not in self.gaps[at]:
                self.gaps[at] = ""

    def erase(self, span: range) -> None:
        """Removes tokens and the comments before them."""
        for at in span:
            self.gaps[at], self.output[at] = "\n" * self.gaps[at].count("\n"), ""

    def origin(self, at: int) -> str:
        return self.source.origins[self._lines[at]]

    def text(self, start: int, end: int) -> str:
        """The tokens from `start` up to `end` on one line, for a message; dots if they are many."""
        if self.words[start] == "(" and self.closing(start) == end - 1:
            start, end = start + 1, end - 1
        text = "".join(" " * bool(self.gaps[at]) + self.words[at] for at in range(start, end)).strip()
        return text if len(text) <= 60 else "..."

    def error(self, at: int, problem: str, lines_before: int = 0) -> ShaderError:
        return self.source.error(self._lines[min(at, len(self) - 1)] + 1 - lines_before, problem)

    def rewritten(self) -> Source:
        return Source("".join(map(str.__add__, self.gaps, self.output)), self.source.origins)
