"""Writes safetensors files whose bytes follow from their content."""

import json
from collections.abc import Mapping

import safetensors.numpy

from shadegrad.core.dtypes import Array


def safetensors_bytes(tensors: dict[str, Array], metadata: Mapping[str, str]) -> bytes:
    """The library would write the keys of `metadata` in a random order."""
    plain = safetensors.numpy.save(tensors)
    start = 8 + int.from_bytes(plain[:8], "little")
    entries = {"__metadata__": dict(metadata)} | json.loads(plain[8:start])
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + memoryview(plain)[start:]
