"""The Python side of include/random.wgsl.j2: its parameters, and its twin for references."""

from typing import Any

import numpy as np

from shadegrad.core.cases import Input, integers
from shadegrad.core.dtypes import I32, Array
from shadegrad.core.kernel import Operand, read
from shadegrad.core.view import View
from shadegrad.ops import checks

KEY_INPUT = Input((4,), I32, integers(-checks.I32_MAX - 1, checks.I32_MAX))
"""A key for an op's cases."""

_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_PARITY = 0x1BD11BDA


def key_operand(key: View) -> Operand:
    """The body gets its words from `bitcast<vec4<u32>>(load4_key(0u))`."""
    checks.typed("key", key, [I32])
    checks.shaped("key", key, (4,), "the generator's four words")
    return read(key, "key_words", vector=True)


def dropout_parameters(name: str, p: Any) -> tuple[int, float]:
    """Checks a probability. Gives the threshold for `is_dropped`, and the factor for what is kept."""
    probability = checks.number(name, p, 0, 1)
    return round(probability * 2**30), 1 / (1 - probability) if probability < 1 else 0.0


def is_dropped(bits: Array, threshold: int) -> Array:
    dropped: Array = bits >> 2 < threshold
    return dropped


def random_bits(key: Array, *counter: Any) -> Array:
    """uint32 [..., 4] for the four words of a counter, which broadcast together."""
    keys = list(_words(key).reshape(4, 1))
    keys.append(np.bitwise_xor.reduce(keys) ^ np.uint32(_PARITY))
    given = np.broadcast_arrays(*map(_words, counter))
    words = [word.reshape(-1) + each for word, each in zip(given, keys[:4], strict=True)]
    for step in range(20):
        for total, mixed, by in zip(
            (0, 2), (3, 1) if step % 2 else (1, 3), _ROTATIONS[step % 8], strict=True
        ):
            words[total] += words[mixed]
            words[mixed] = (words[mixed] << by | words[mixed] >> 32 - by) ^ words[total]
        if step % 4 == 3:
            injection = step // 4 + 1
            words = [word + keys[(injection + index) % 5] for index, word in enumerate(words)]
            words[3] += injection
    return np.stack(words, -1).reshape(*given[0].shape, 4)


def _words(values: Any) -> Array:
    return np.asarray(values).astype(np.int64).astype(np.uint32)
