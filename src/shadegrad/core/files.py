"""Users' paths, and files that are whole or absent even if the process or the machine crashes."""

import errno
import os
import re
import secrets
import sys
import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from shadegrad.core import systems
from shadegrad.core.errors import ArgumentTypeError

if sys.platform == "darwin":
    import fcntl

_NOT_ON_WINDOWS = re.compile(
    r'[<>:"|?*\x00-\x1f]|[. ]$|^(con|prn|aux|nul|com[1-9]|lpt[1-9]) *(?=\.|$)', re.IGNORECASE
)
_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0)


def as_path(name: str, value: Any) -> Path:
    """The argument `name`, with `~` expanded."""
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ArgumentTypeError(f"{name} is {value!r}; give a path")
    return Path(os.path.expanduser(value))


def those_among(paths: Iterable[Path], others: Iterable[Path]) -> list[Path]:
    """The paths that are the same file or folder as one of the others, by any name."""
    known = {_identity(each) for each in others if os.path.exists(each)}
    return [each for each in paths if each.exists() and _identity(each) in known]


def is_among(path: Path, others: Iterable[Path]) -> bool:
    return bool(those_among([path], others))


def _identity(path: Path) -> Hashable:
    """Some of Windows's network drives give every file the number 0, so `samefile` finds them all alike."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.normcase(os.path.realpath(path))


def check_name(path: Path) -> None:
    """Windows takes `a:b` as a hidden stream of the file `a`, and `nul.gguf` as a device, with no error."""
    if systems.CURRENT == "windows":
        for name in path.parts[bool(path.anchor) :]:
            if name != ".." and (found := _NOT_ON_WINDOWS.search(name)):
                raise OSError(errno.EINVAL, f"Windows does not allow {found[0]!r} in that name", str(path))


def check_writable(folder: Path) -> None:
    """Writes a byte there. On Windows, `tempfile` tries names for hours in a folder that refuses them all."""
    draft = _draft_in(folder)
    with draft.open("xb", buffering=0) as file:
        try:
            file.write(b"\0")
        finally:
            file.close()
            draft.unlink()


def relative_name(path: Path, folder: Path) -> str:
    """With forward slashes. A path on another of Windows's drives stays absolute."""
    return Path(os.path.relpath(path, folder) if path.drive == folder.drive else path).as_posix()


def _draft_in(folder: Path) -> Path:
    return folder / f".{secrets.token_hex(8)}.partial"


def _rename(draft: Path, path: Path) -> None:
    """Windows refuses while either file is open, and virus scanners open every new file for a moment."""
    if systems.CURRENT != "windows":
        draft.replace(path)
        return
    for pause in _PAUSES:
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(pause)
    raise PermissionError(errno.EACCES, "It is open in a program, or read-only", str(path))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error."""
    check_name(path)
    # A symbolic link stays, and its target is replaced.
    path = path.resolve()
    if path.exists() and not (path.is_file() or path.is_dir()):
        # The rename would remove a pipe or a device for everyone.
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    draft = _draft_in(path.parent)
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":
        # The new name must be on the disk before a caller deletes what this file supersedes.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
            if sys.platform == "darwin":
                # There fsync stops at the drive's cache, which not every file system can flush.
                with suppress(OSError):
                    fcntl.fcntl(folder, fcntl.F_FULLFSYNC)
        finally:
            os.close(folder)
