"""Keeps work going when its messages can no longer be shown."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from typing import Any, TextIO, cast

_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)
"""A pipe or socket without a reader, and a terminal that was closed."""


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
            if error.errno in _GONE and self._stream is sys.__stderr__:
                discard(self._stream)


@contextmanager
def lossy_stderr() -> Iterator[None]:
    """Inside, a failed write to standard error is not an error, whichever library makes it."""
    with redirect_stderr(cast(TextIO, _Lossy(sys.stderr))) if sys.stderr else nullcontext():
        yield
