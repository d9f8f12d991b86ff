"""Frequencies for `rope`, worked out on the host in float64 and rounded once."""

import math
from typing import Any

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError
from shadegrad.ops import checks

_TINY = 1e-30


def rope_frequencies(dims: int, base: float = 10000.0) -> Array:
    """`base ** (-2 * i / dims)` for each pair `i` of the `dims` elements that rotate."""
    return _plain("rope_frequencies", dims, base).astype(np.float32)


def llama3_frequencies(
    dims: int,
    base: float,
    *,
    factor: float,
    low_frequency_factor: float,
    high_frequency_factor: float,
    original_context: int,
) -> Array:
    """Llama 3.1's long context.

    A pair that rotates fewer than `low_frequency_factor` times in the original context is slowed by `factor`,
    one that rotates more than `high_frequency_factor` times is kept, and those between are blended.
    """
    op = "llama3_frequencies"
    plain = _plain(op, dims, base)
    low = checks.number(f"{op}: low_frequency_factor", low_frequency_factor, 0)
    high = checks.number(f"{op}: high_frequency_factor", high_frequency_factor, low)
    rotations = plain * checks.whole(f"{op}: original_context", original_context, 1) / math.tau
    kept = (rotations - low) / max(high - low, _TINY)
    return _blend(plain, checks.number(f"{op}: factor", factor, 1), kept)


def yarn_frequencies(
    dims: int,
    base: float,
    *,
    factor: float,
    original_context: int,
    beta_fast: float = 32,
    beta_slow: float = 1,
    round_ends: bool = True,
) -> tuple[Array, float]:
    """YaRN's frequencies, and the `gain` that goes with them.

    A ramp runs from the pair that rotates `beta_fast` times in the original context, which is kept, to the
    one that rotates `beta_slow` times, which is slowed by `factor`. ggml rounds its ends outwards to whole
    pairs; gpt-oss's reference does not.
    """
    op = "yarn_frequencies"
    plain, factor = _plain(op, dims, base), checks.number(f"{op}: factor", factor, 1)
    context = checks.whole(f"{op}: original_context", original_context, 1)
    slow = checks.number(f"{op}: beta_slow", beta_slow, _TINY)
    fast = checks.number(f"{op}: beta_fast", beta_fast, slow)
    first, last = (dims / 2 * math.log(context / (math.tau * beta), base) for beta in (fast, slow))
    if checks.flag(f"{op}: round_ends", round_ends):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    kept = 1 - (np.arange(len(plain)) - first) / max(last - first, 0.001)
    return _blend(plain, factor, kept), yarn_gain(factor)


def yarn_gain(factor: float, weight: float = 1) -> float:
    """Configs call `weight` mscale."""
    return 1 + 0.1 * weight * math.log(factor)


def _plain(op: str, dims: Any, base: Any) -> Array:
    if checks.whole(f"{op}: dims", dims, 0) % 2:
        raise ArgumentError(f"{op}: dims is {dims}; it must be even, as elements rotate in pairs")
    if checks.number(f"{op}: base", base) <= 1:
        raise ArgumentError(f"{op}: base is {base}; it must be above 1")
    plain: Array = float(base) ** (-np.arange(0, dims, 2) / dims)
    return plain


def _blend(plain: Array, factor: float, kept: Array) -> Array:
    share = np.clip(kept, 0, 1)
    return np.asarray(plain * (share + (1 - share) / factor), np.float32)
