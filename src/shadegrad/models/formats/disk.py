"""Reading and writing files, with errors that name the file and the cause."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shadegrad.core.errors import ModelError
from shadegrad.core.text import decoded

_MAX_TEXT_BYTES = 128 << 20
_LFS_POINTER = b"version https://git-lfs"


def _read(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(count)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")
    return data


def _whole(path: Path) -> bytes:
    if len(data := _read(path, _MAX_TEXT_BYTES + 1)) > _MAX_TEXT_BYTES:
        raise ModelError(f"{path} is larger than the limit of {_MAX_TEXT_BYTES >> 20} MiB")
    return data


def first_bytes(path: Path, count: int = 64) -> bytes:
    """Raises for a file that is missing or only a placeholder."""
    if not path.is_file():
        raise ModelError(f"{path} is {'not a file' if path.exists() else 'missing'}")
    if not (start := _read(path, count)):
        raise ModelError(f"{path} is empty; download it again")
    return start


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with every line ending in a line feed."""
    try:
        return decoded(_whole(path))
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8; save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    first_bytes(path)
    data = _whole(path)
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return values


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"{path} could not be written: {error.strerror or error}") from None
