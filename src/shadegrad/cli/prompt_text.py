"""Reads prompts from files and pipes, whatever the locale."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from shadegrad.core.errors import ArgumentError
from shadegrad.core.text import decoded, is_binary, is_utf16

MOST_BYTES = 8 << 20
"""About two million tokens."""
_STDIN = "standard input"


def read_prompt(path: Path | None) -> str:
    """All of a file or of standard input, but for the last line break, which editors and `echo` add."""
    name = str(path or _STDIN)
    try:
        with path.open("rb") if path else nullcontext(_stdin()) as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"{name} cannot be read: {error.strerror or error}") from None
    text = _decoded(data, name)
    if not text.strip():
        raise ArgumentError(f"{name} is empty; give it the text of a prompt")
    return text.removesuffix("\n")


def piped_lines() -> Iterator[str]:
    """Each line of standard input as soon as it has come."""
    stream = _stdin()
    for number, data in enumerate(iter(lambda: stream.readline(MOST_BYTES + 1), b""), 1):
        if number == 1 and is_utf16(data):
            # Its bytes cannot be split into lines, so it is read to its end.
            text = _decoded(data + stream.read(MOST_BYTES), _STDIN)
        else:
            text = _decoded(data, f"line {number} of {_STDIN}")
        yield from text.removesuffix("\n").split("\n")


def _stdin() -> BinaryIO:
    if sys.stdin is None:
        raise ArgumentError(f"{_STDIN} is closed; pipe text into the command")
    return sys.stdin.buffer


def _decoded(data: bytes, name: str) -> str:
    if len(data) > MOST_BYTES:
        raise ArgumentError(
            f"{name} is larger than the limit of {MOST_BYTES >> 20} MiB for a prompt; shorten it"
        )
    if is_binary(data):
        raise ArgumentError(f"{name} is binary, not text; give text in UTF-8")
    try:
        return decoded(data)
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise ArgumentError(f"{name} is not UTF-8: it has the byte {byte:#x}; save it as UTF-8") from None
