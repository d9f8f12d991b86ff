"""Checks attention's arguments, and puts them in the form that all its kernels read."""

from typing import Any, NamedTuple

from shadegrad.core.dtypes import I32
from shadegrad.core.errors import ArgumentError, LimitError
from shadegrad.core.integers import floor_pow2
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.attention.mask_tiles import classify
from shadegrad.ops.frames.threefry import dropout_parameters
from shadegrad.ops.scores import check_extras

MAX_HEAD_SIZE = 576
MAX_LENGTH = (1 << 29) - 1
"""Kernels add up to four lengths in an i32."""
_EXACT_IN_F32 = 1 << 24


class Problem(NamedTuple):
    """Views have the axes batch, KV head and head within its group, as far as they apply."""

    q: View
    k: View
    v: View
    mask: View | None
    kinds: View | None
    """The mask's tiles, classified."""
    sinks: View | None
    lengths: View | None
    bounds: View | None
    """[batch, tokens, 2]: where each token's example starts and ends."""
    dropout_key: View | None
    """None if nothing is dropped."""
    length: int
    """The keys in use; where `lengths` is given, the most that may be."""
    window: int
    """The most keys that a query sees."""
    visible: float
    """The share of the scores that `causal` and `window` leave."""
    params: dict[str, int | float]

    def by_group(self, view: View) -> View:
        """A view [B, H, ...] with its heads split as those of `q` are."""
        return view.unflatten(1, *self.q.shape[1:3])

    def check_lengths_as_facts(self) -> None:
        """A kernel with no binding left for `lengths` gets them as f32, among the queries' facts."""
        if self.lengths and self.length > _EXACT_IN_F32:
            raise LimitError(
                f"has {self.length} keys; with kv_length as a tensor the limit is {_EXACT_IN_F32}"
            )

    @property
    def complaint(self) -> str:
        """The error flag's message for bad values in `lengths` or `bounds`, which never come together."""
        if self.lengths:
            return f"attention: kv_length holds {{}}; it must be from 0 to {self.length}"
        return (
            "attention: bounds is wrong at token {}; give each token the first of its example and one past "
            f"the last, for examples that follow each other from 0 to {self.length}"
        )


def new_like(planner: Planner, model: View, shape: Shape, dtype: str) -> View:
    """Storage [B, H, T, D] that has its tokens outside its heads if `model` has.

    A model transposes [B, T, H, D] on the way in and back on the way out, and both then cost no copy.
    """
    batch, heads, tokens, size = shape
    if min(heads, tokens) > 1 and abs(model.strides[2]) > abs(model.strides[1]) > 0:
        return planner.new((batch, tokens, heads, size), dtype).transpose(1, 2)
    return planner.new(shape, dtype)


def _check_shapes(q: View, k: View, v: View) -> None:
    checks.typed("q", q)
    checks.with_axes("q", q, 4, "[batch, heads, queries, head size]", 4)
    for name, view in (("k", k), ("v", v)):
        checks.weights(name, view)
        checks.with_axes(name, view, 4, "[batch, KV heads, keys, head size]", 4)
    (batch, heads, queries, dk), (_, kv_heads, keys, _) = q.shape, k.shape
    checks.shaped("k", k, (batch, kv_heads, keys, dk), "with the batch and head size of q")
    checks.shaped("v", v, (batch, kv_heads, keys, v.shape[3]), "with the batch, heads and keys of k")
    if heads % kv_heads if kv_heads else heads:
        raise ArgumentError(
            f"q has {heads} heads and k has {kv_heads}; the first must be a multiple of the second"
        )
    for name, view in (("q", q), ("v", v)):
        if view.shape[3] > MAX_HEAD_SIZE:
            raise ArgumentError(f"{name} has a head size of {view.shape[3]}; the limit is {MAX_HEAD_SIZE}")
    if max(queries, keys) > MAX_LENGTH:
        raise LimitError(f"has {queries} queries and {keys} keys; 32-bit indices allow {MAX_LENGTH} of each")


def _check_bounds(bounds: View, q: View, k: View, **others: Any) -> None:
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    checks.typed("bounds", bounds, [I32])
    for name, other in others.items():
        if other is not None:
            raise ArgumentError(f"got both bounds and {name}; give one of them")
    if queries != keys:
        raise ArgumentError(f"bounds is for self-attention, but there are {queries} queries and {keys} keys")
    if bounds.shape not in ((batch, keys, 2), (1, keys, 2), (keys, 2)):
        raise ArgumentError(
            f"bounds has shape {bounds.shape}; it must be {(batch, keys, 2)}, or lack the batch: "
            "for each token, the first of its example and one past the last"
        )


def _check_key(key: View | None) -> None:
    if key is None:
        raise ArgumentError(
            "dropout needs the forward pass's mask; give both passes the same four integers as dropout_key"
        )
    checks.typed("dropout_key", key, [I32])
    checks.shaped("dropout_key", key, (4,), "four integers that decide the mask")


def describe(
    planner: Planner,
    q: View,
    k: View,
    v: View,
    *,
    mask: View | None = None,
    sinks: View | None = None,
    kv_length: Any = None,
    bounds: View | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    alibi_max_bias: float = 0.0,
    dropout: float = 0.0,
    dropout_key: View | None = None,
) -> Problem:
    _check_shapes(q, k, v)
    (batch, heads, queries, dk), (_, kv_heads, keys, _) = q.shape, k.shape
    group = heads // max(1, kv_heads)
    max_bias = check_extras((batch, heads, queries, keys), mask, sinks, alibi_max_bias)
    causal = checks.flag("causal", causal) or window is not None
    lengths = kv_length if isinstance(kv_length, View) else None
    length = keys if lengths or kv_length is None else checks.whole("kv_length", kv_length, 0, keys)
    reach = length if window is None else min(checks.whole("window", window, 1, 1 << 63), length)
    params: dict[str, int | float] = {
        "scale": max(1, dk) ** -0.5 if scale is None else checks.number("scale", scale),
        "softcap": checks.softcap(softcap),
        "max_bias": max_bias,
        "alibi_power": float(floor_pow2(heads)),
        "group": group,
        "all_queries": queries,
        "length": length,
        "ahead": 0 if causal else queries,
        "behind": max(0, reach - 1),
    }
    threshold, kept_factor = dropout_parameters("dropout", dropout)
    if dropout:
        _check_key(dropout_key)
        params |= {"threshold": threshold, "kept_factor": kept_factor}
    if lengths:
        checks.typed("kv_length", lengths, [I32])
        checks.broadcasts("kv_length", lengths, (batch,), "the batch")
    if bounds:
        _check_bounds(bounds, q, k, mask=mask, kv_length=kv_length)

    kinds = None
    if mask and "mask_skipping" in planner.limits.features:
        kinds = classify(planner, mask.pad(4)).unflatten(1, kv_heads, group)
    return Problem(
        q.unflatten(1, kv_heads, group),
        k,
        v,
        mask and mask.pad(4).unflatten(1, kv_heads, group),
        kinds,
        sinks and sinks.unflatten(0, kv_heads, group),
        lengths and lengths.pad(1),
        bounds and bounds.pad(3),
        dropout_key if dropout else None,
        length,
        reach,
        _visible_share(queries, length, reach) if causal else 1.0,
        params,
    )


def _visible_share(queries: int, keys: int, window: int) -> float:
    def seen_by_first(count: int) -> int:
        growing = min(count, window)
        return growing * (growing + 1) // 2 + (count - growing) * window

    return (seen_by_first(keys) - seen_by_first(max(0, keys - queries))) / max(1, queries * keys)
