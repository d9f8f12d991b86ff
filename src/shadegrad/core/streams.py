"""Keeps work going when its messages cannot be encoded, or can no longer be shown."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from typing import Any, TextIO, cast

from shadegrad.core import systems

_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)
"""A pipe or socket without a reader, and a terminal that was closed."""


def use_utf8() -> None:
    """Windows gives pipes and files a code page. A terminal keeps its encoding, with escapes for the rest."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            errors = "backslashreplace" if stream.errors == "strict" else stream.errors
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors=errors)


def _is_gone(error: OSError) -> bool:
    """Windows reports a pipe without a reader as an invalid argument."""
    return error.errno in _GONE or (systems.CURRENT == "windows" and error.errno == errno.EINVAL)


def stdout_is_gone() -> bool:
    """Whether what was last written there is stuck for want of a reader."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError as error:
        return _is_gone(error)
    return False


def discard(stream: TextIO) -> None:
    """Sends all further output nowhere. Otherwise Python fails again when it flushes the stream at exit."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _Lossy:
    """A stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if _is_gone(error) and self._stream is sys.__stderr__:
                discard(self._stream)


@contextmanager
def lossy_stderr() -> Iterator[None]:
    """Inside, a failed write to standard error is not an error, whichever library makes it."""
    with redirect_stderr(cast(TextIO, _Lossy(sys.stderr))) if sys.stderr else nullcontext():
        yield
