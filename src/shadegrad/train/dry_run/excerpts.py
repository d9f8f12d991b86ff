r"""Shows an example as the model reads it, with each run of learned tokens on lines of its own.

    given    '<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n'
    learned  'Good morning.<|im_end|>'

The text is quoted as Python would, so that nothing in it can act on a terminal or pass for a mark.
"""

import codecs
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from rich.cells import cell_len

from shadegrad.models.tokenizer import Tokenizer, codec_of
from shadegrad.train.rows.packing import Example

_WIDTH = 84
"""Of a line's text, between its quotes."""
_MOST_LINES = 3
"""Of one span."""
_FIRST_SPANS, _LAST_SPANS = 2, 3
_UNBROKEN = re.compile(r"<[^<>\s]{1,30}>|\w{1,16} ?|.", re.DOTALL)
"""Lines break between words and special tokens."""


class Span(NamedTuple):
    """A run of tokens that are all learned, or all only given."""

    text: str
    learned: bool
    tokens: int


def spans(example: Example, tokenizer: Tokenizer) -> tuple[Span, ...]:
    """A character whose bytes lie in two spans goes to the second."""
    codec, decoder = codec_of(tokenizer), codecs.getincrementaldecoder("utf-8")("replace")
    # Nothing predicts the first token.
    marks, found, stop = [False, *example.learned[1:].tolist()], [], 0
    for learned, run in groupby(marks):
        start, stop = stop, stop + len(list(run))
        data = b"".join(map(codec.token_bytes, example.tokens[start:stop].tolist()))
        found.append(Span(decoder.decode(data, final=stop == len(marks)), learned, stop - start))
    return tuple(found)


def printable(text: str) -> str:
    """With escapes for control characters, and for those that standard output cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    plain = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return plain.encode(encoding, "backslashreplace").decode(encoding)


def marked_lines(parts: Sequence[Span], mark: str = "learned") -> Iterator[str]:
    """The middle of a long span is left out, and so are the middle spans of a long conversation."""
    hidden = range(_FIRST_SPANS, len(parts) - _LAST_SPANS)
    for at, part in enumerate(parts):
        if at not in hidden or len(hidden) < 2:
            for number, line in enumerate(_quoted_lines(part.text)):
                yield f"{'' if number else mark if part.learned else 'given':9}{line}"
        elif at == hidden.start:
            middle = parts[hidden.start : hidden.stop]
            learned = sum(each.tokens for each in middle if each.learned)
            yield f"{'...':9}{sum(each.tokens for each in middle):,} more tokens, {learned:,} of them learned"


def _quoted(text: str) -> str:
    return printable(repr(text))


def _quoted_lines(text: str) -> list[str]:
    most = _MOST_LINES * _WIDTH
    lines = ["".join(each) for each in _filled(_UNBROKEN.findall(text[: most + 1]), _WIDTH)]
    if len(lines) <= _MOST_LINES:
        return [_quoted(each) for each in lines]
    first = lines[: _MOST_LINES - 1]
    shown = sum(map(len, first))
    ending = reversed(_UNBROKEN.findall(text[max(shown, len(text) - most) :]))
    last = "".join(reversed(next(_filled(ending, _WIDTH * 2 // 3))))
    return [*map(_quoted, first), f"... {len(text) - shown - len(last):,} characters ... {_quoted(last)}"]


def _filled(pieces: Iterable[str], width: int) -> Iterator[list[str]]:
    """The pieces of each line. There is at least one line."""
    line: list[str] = []
    used = 0
    for piece in pieces:
        size = cell_len(_quoted(piece)) - 2
        if line and used + size > width:
            yield line
            line, used = [], 0
        line.append(piece)
        used += size
    yield line
