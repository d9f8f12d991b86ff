"""Under `recompute`, each storage gets a hash of how its bytes were computed.

Two runs of a function thus give equal fingerprints to equal values, and only to those.
"""

from weakref import WeakKeyDictionary

from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.executors.current import current

_known: WeakKeyDictionary[Storage, tuple[int, int]] = WeakKeyDictionary()
"""A version, and the fingerprint that the storage has while it keeps that version."""


def version_of(storage: Storage) -> int:
    return current.executor.version(storage)


def set_fingerprint(storage: Storage, fingerprint: int) -> None:
    _known[storage] = version_of(storage), fingerprint


def fingerprint_of(storage: Storage, block_start: int | None = None) -> int:
    """For bytes that were written outside `recompute`, the version serves as the fingerprint."""
    version = version_of(storage)
    if (known := _known.get(storage)) and known[0] == version:
        return known[1]
    # Storage that a run has made, and nothing has written yet, is the same in every run.
    return 0 if block_start is not None and version == storage.born > block_start else version
