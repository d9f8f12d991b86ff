"""Encodes a long text in overlapping windows, since a tokenizer needs hundreds of bytes for each character.

A window may start anywhere, even inside a word, so its first tokens may be wrong, and so may its last.
In between, its tokens agree with the whole text's. Two neighbouring windows are joined where they agree.
"""

import re
from collections.abc import Callable

import numpy as np

from shadegrad.core.dtypes import Array

WINDOW = 1 << 16
OVERLAP = 1 << 10
_SHIFTS = 256
"""How many starts to try. In a run of one character, windows agree only if they start on a token boundary."""


def shared_start(one: Array, other: Array) -> int:
    """The length of the two sequences' common prefix."""
    count = min(len(one), len(other))
    return int(np.append(one[:count] == other[:count], False).argmin())


def encode_in_windows(text: str, encode: Callable[[str], list[int]]) -> Array:
    """The ids that `encode` gives for the whole text, as int32."""

    def ids(start: int, stop: int) -> Array:
        return np.array(encode(text[start:stop]), np.int32)

    pieces: list[Array] = []
    start, stop, taken = 0, WINDOW, 0
    window = ids(start, stop)
    while stop < len(text):
        first = stop - OVERLAP
        # Many vocabularies take digits in threes, counted from the start of the number.
        first -= len(re.split(r"\D", text[start:first][::-1], maxsplit=1)[0]) % 3
        for at in range(first, first + min(_SHIFTS, OVERLAP // 4)):
            overlap = ids(at, stop)
            agreed = shared_start(window[::-1], overlap[::-1])
            if 2 * agreed <= len(overlap):
                continue
            following, joint = ids(at, stop + WINDOW), len(overlap) - agreed
            if shared_start(following, overlap) > joint + agreed // 2:
                pieces.append(window[taken : len(window) - agreed])
                window, start, stop, taken = following, at, stop + WINDOW, joint
                break
        else:
            stop += stop - start
            window = ids(start, stop)
    return np.concatenate([*pieces, window[taken:]])
