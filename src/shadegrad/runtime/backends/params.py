"""Lays the parameter blocks of many dispatches out in one uniform buffer."""

from collections.abc import Sequence

from shadegrad.core.integers import round_up
from shadegrad.core.module import BLOCK_ALIGNMENT, MAX_PARAMS_BYTES
from shadegrad.core.tables import MAX_TABLES_BYTES
from shadegrad.runtime.backends.base import MAX_BATCH, Dispatch

UNIFORM_BYTES = MAX_PARAMS_BYTES + MAX_TABLES_BYTES
"""What one dispatch takes at most."""
PARAMS_BYTES = MAX_BATCH * UNIFORM_BYTES
"""What one batch takes at most."""


def pack_params(dispatches: Sequence[Dispatch], base: int = 0) -> tuple[bytes, list[int]]:
    """The blocks as one run of bytes, and each one's offset when that run starts at `base`.

    A binding spans `UNIFORM_BYTES`, so the buffer needs that much from the last offset on.
    """
    blocks, offsets = [], []
    for dispatch in dispatches:
        block = dispatch.params
        nbytes = round_up(len(block), BLOCK_ALIGNMENT)
        blocks.append(block.ljust(nbytes, b"\0"))
        offsets.append(base)
        base += nbytes
    return b"".join(blocks), offsets
