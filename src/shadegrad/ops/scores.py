"""What softmax and attention share on the host: masks, sinks and ALiBi, and the float64 softmax."""

from typing import Any

import numpy as np

from shadegrad.core.cases import Draw, Input
from shadegrad.core.dtypes import BOOL, F32_MAX, FLOATS, Array
from shadegrad.core.errors import ArgumentError
from shadegrad.core.integers import floor_pow2
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks

MASK_PATTERNS = ("random", "blocks", "empty_row", "lowest_row")


def as_mask(mask: Any) -> Any:
    """Keeps a float64 array's finite values finite in f32, since -inf would mask their keys."""
    if not isinstance(mask, np.ndarray) or mask.dtype != np.float64:
        return mask
    return np.where(np.isfinite(mask), mask.clip(-F32_MAX, F32_MAX), mask)


def check_extras(scores: Shape, mask: View | None, sinks: View | None, alibi_max_bias: Any) -> float:
    """Checks what goes with scores of this shape, and gives the ALiBi bias."""
    max_bias = checks.number("alibi_max_bias", alibi_max_bias, 0, 100)
    if mask:
        checks.typed("mask", mask, (BOOL, *FLOATS))
        checks.broadcasts("mask", mask, scores, "the scores")
    if max_bias and (not mask or mask.dtype == BOOL):
        came = "boolean" if mask else "None"
        raise ArgumentError(
            f"alibi_max_bias scales an additive mask, but mask is {came}; give minus the distances"
        )
    if (sinks or max_bias) and len(scores) < 3:
        raise ArgumentError(
            f"sinks and alibi_max_bias need heads on axis -3, but the scores have shape {scores}"
        )
    if sinks:
        checks.typed("sinks", sinks)
        checks.shaped("sinks", sinks, (scores[-3],), "one per head")
    return max_bias


def alibi_slopes(heads: int, max_bias: float) -> Array:
    power, head = floor_pow2(heads), np.arange(heads)
    return 2.0 ** (-max_bias * np.where(head < power, head + 1, head - power + 0.5) / power)


def apply_mask(scores: Array, mask: Array | None, max_bias: float) -> Array:
    if mask is None:
        return scores
    if mask.dtype == np.bool_:
        return np.where(mask, scores, -np.inf)
    slopes = alibi_slopes(scores.shape[-3], max_bias)[:, None, None] if max_bias else 1.0
    return np.where(mask == -np.inf, -np.inf, scores + slopes * mask)


def normalise(logits: Array, sinks: Array | None = None, axis: int = -1) -> tuple[Array, Array, Array]:
    """The weights, the sinks' weights and the log of the sum; the last two keep `axis`, of length 1."""
    sink = -np.inf if sinks is None else sinks[:, None, None]
    peak = np.maximum(logits.max(axis, keepdims=True, initial=-np.inf), sink)
    peak = np.where(peak == -np.inf, 0, peak)
    weights, sink_weight = np.exp(logits - peak), np.exp(sink - peak)
    total = weights.sum(axis, keepdims=True) + sink_weight
    divisor = np.where(total == 0, 1, total)
    return weights / divisor, sink_weight / divisor, np.where(total == 0, -np.inf, peak + np.log(divisor))


def mask_input(shape: Shape, dtype: str, pattern: str = "random", layout: str = "dense") -> Input:
    """A random mask. "blocks" has large uniform areas. "empty_row" and "lowest_row" affect the first row."""

    def fill(rng: np.random.Generator, shape: Shape) -> Array:
        full = (1, 1, *shape)
        shown, bias = rng.random(full) < 0.7, rng.normal(size=full)
        if pattern == "blocks":
            areas = rng.integers(0, 3, (*full[:-2], full[-2] // 70 + 1, full[-1] // 70 + 1))
            areas = areas.repeat(70, -2).repeat(70, -1)[..., : full[-2], : full[-1]]
            shown, bias = np.where(areas == 2, shown, areas == 1), bias * (areas == 2)
        elif pattern == "empty_row":
            shown[..., :1, :] = False
        elif pattern == "lowest_row" and dtype == "f32":
            bias[..., :1, :] = np.finfo(np.float32).min
        return (shown if dtype == BOOL else np.where(shown, bias, -np.inf)).reshape(shape)

    return Input(shape, dtype, fill, layout, "" if pattern == "random" else pattern)


def draw_extras(draw: Draw, scores: Shape) -> dict[str, Input | float]:
    """A mask, sinks and an ALiBi bias, each of which may be absent."""
    extras: dict[str, Input | float] = {}
    if draw.flag("mask"):
        drawn = draw.tensor("mask", draw.broadcast("mask", scores), (BOOL, *FLOATS))
        pattern = draw.choice("mask_pattern", MASK_PATTERNS)
        extras["mask"] = mask_input(drawn.shape, drawn.dtype, pattern, drawn.layout)
        if drawn.dtype != BOOL and len(scores) >= 3 and draw.flag("alibi"):
            extras["alibi_max_bias"] = 8.0
    if len(scores) >= 3 and draw.flag("sinks"):
        extras["sinks"] = draw.tensor("sinks", (scores[-3],))
    return extras
