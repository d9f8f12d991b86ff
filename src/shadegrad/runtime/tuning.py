"""The options that `shadegrad tune` found fastest, kept in one file for each device, driver and limits."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from shadegrad.core.files import check_writable, replacing
from shadegrad.core.limits import Limits
from shadegrad.runtime.backends.base import Adapter
from shadegrad.shaders.cache import directory

SWITCH = "SHADEGRAD_TUNING"
_PACKAGE = Path(__file__).parents[1]
_KERNEL_SOURCES = ("core", "ops", "shaders")


def load(backend: str, adapter: Adapter, limits: Limits) -> Mapping[str, str]:
    """What plans on this device take in place of their defaults."""
    return (enabled() and TuningFile(backend, adapter, limits).read()) or {}


def enabled() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() not in ("0", "off", "no", "false")


@contextmanager
def ignored() -> Iterator[None]:
    """Devices that make their first plan in here, in any thread or child process, keep their defaults."""
    before, os.environ[SWITCH] = os.environ.get(SWITCH), "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[SWITCH]
        else:
            os.environ[SWITCH] = before


@cache
def fingerprint() -> str:
    """Of all that makes kernels. A version number would miss the changes in a checkout."""
    digest = hashlib.sha256()
    for source in _KERNEL_SOURCES:
        for folder, _, names in sorted(os.walk(_PACKAGE / source)):
            for name in sorted(name for name in names if name.endswith((".py", ".j2"))):
                digest.update(Path(folder, name).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=sorted).encode()).hexdigest()


class TuningFile:
    def __init__(self, backend: str, adapter: Adapter, limits: Limits) -> None:
        self._device = {"backend": backend, "device": adapter.name, "driver": adapter.driver}
        self._identity = _digest(self._device, adapter.vendor_id, vars(limits))
        self.path = directory() / "tuning" / f"{backend}-{self._identity[:16]}.json"

    def _checksum(self, winners: object) -> str:
        # An edit could name an option that was found to be wrong here, so it counts as damage.
        return _digest(self._identity, fingerprint(), winners)

    def read(self) -> dict[str, str] | None:
        """The winners by key, or None if the file is missing, stale or damaged."""
        try:
            stored = json.loads(self.path.read_bytes())
            return (
                dict(stored["winners"]) if stored["checksum"] == self._checksum(stored["winners"]) else None
            )
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            return None

    def check_writable(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            check_writable(self.path.parent)
        except OSError as error:
            raise OSError(
                f"cannot store results in {self.path.parent} ({error.strerror}); "
                "name a writable folder in SHADEGRAD_CACHE_DIR"
            ) from None

    def store(self, key: str, winner: str | None) -> None:
        """Changes one entry, where None stands for the default. The new file appears whole, by a rename."""
        winners = {k: name for k, name in {**(self.read() or {}), key: winner}.items() if name is not None}
        content = {**self._device, "winners": winners, "checksum": self._checksum(winners)}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as file:
            file.write(f"{json.dumps(content, indent=1)}\n".encode())

    def delete(self) -> bool:
        """Whether there was a file."""
        with suppress(FileNotFoundError, NotADirectoryError):
            self.path.unlink()
            return True
        return False
