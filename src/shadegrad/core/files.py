"""Users' paths, and files that are whole or absent even if the process or the machine crashes."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from shadegrad.core.errors import ArgumentTypeError


def as_path(name: str, value: Any) -> Path:
    """The argument `name`, with `~` expanded."""
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ArgumentTypeError(f"{name} is {value!r}; give a path")
    return Path(os.path.expanduser(value))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error."""
    # A symbolic link stays, and its target is replaced.
    path = path.resolve()
    if path.exists() and not (path.is_file() or path.is_dir()):
        # The rename would remove a pipe or a device for everyone.
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":
        # The new name must be on the disk before a caller deletes what this file supersedes.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
