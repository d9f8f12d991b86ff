"""Compiled shaders on disk. Entries appear whole, by a rename, and carry a checksum."""

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from shadegrad.core.files import replacing

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    return Path(os.environ.get("SHADEGRAD_CACHE_DIR") or platformdirs.user_cache_dir("shadegrad"))


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def load(key: str) -> bytes | None:
    """The entry, or None if it is missing or damaged: a driver may crash on broken SPIR-V."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    data = stored[_DIGEST_BYTES:]
    return data if stored[:_DIGEST_BYTES] == _checksum(key, data) else None


def store(key: str, data: bytes) -> None:
    """A folder that cannot be written only costs compile time, so failures are ignored."""
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(_checksum(key, data) + data)
