"""Writes a file so that it is either whole or not there, whenever the process or the machine stops."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def put_in_place(draft: Path, path: Path) -> None:
    """Renames a finished file. Both it and its new name reach the disk before what it supersedes can go."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    draft.replace(path)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error."""
    # Through a link, not over it.
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            yield file
        put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)
