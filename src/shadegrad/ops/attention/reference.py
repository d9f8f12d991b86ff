"""Attention and its gradients in float64, with the whole score matrix."""

from typing import Any, NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.ops.frames.threefry import dropout_parameters, is_dropped, random_bits
from shadegrad.ops.scores import apply_mask, normalise


class _Pass(NamedTuple):
    k: Array
    """With a head per query head, as has `v`."""
    v: Array
    weights: Array
    sink_weights: Array
    lse: Array
    slopes: Array | float
    """The derivative of a logit by its dot product."""
    factors: Array | float
    """What dropout multiplies each weight by."""


def lengths_of(kv_length: Any, k: Array) -> Array:
    """Each batch's number of keys, as [B, 1, 1, 1]."""
    return np.broadcast_to(k.shape[2] if kv_length is None else kv_length, k.shape[:1]).reshape(-1, 1, 1, 1)


def _dropout_factors(shape: tuple[int, ...], dropout: float, key: Array) -> Array:
    batch, head, query, keys = np.indices(shape, np.uint32, sparse=True)
    seeds = (random_bits(key, query, head, batch, 0) >> 2) + np.uint32(0x20000000)
    bits = keys + seeds[..., 0]
    bits = (bits ^ bits >> 16) * np.uint32(0x21F0AAAD)
    bits = (bits ^ bits >> 15 ^ seeds[..., 1]) * np.uint32(0x735A2D97)
    threshold, kept_factor = dropout_parameters("dropout", dropout)
    return np.where(is_dropped(bits, threshold), 0.0, kept_factor)


def _weigh(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    sinks: Array | None = None,
    kv_length: Any = None,
    bounds: Array | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    alibi_max_bias: float = 0.0,
    dropout: float = 0.0,
    dropout_key: Any = None,
) -> _Pass:
    lengths, keys, queries = lengths_of(kv_length, k), np.arange(k.shape[2]), q.shape[2]
    group = q.shape[1] // max(1, k.shape[1])
    k, v = (np.where(keys[:, None] < lengths, each, 0).repeat(group, 1) for each in (k, v))
    slopes: Array | float = max(1, q.shape[3]) ** -0.5 if scale is None else scale
    scores = slopes * (q @ k.swapaxes(2, 3))
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
        slopes = slopes * (1 - (scores / softcap) ** 2)
    visible = keys < lengths
    positions = np.arange(queries)[:, None] + lengths - queries
    if causal or window:
        visible = visible & (keys <= positions) & (keys > positions - (window or np.inf))
    if bounds is not None:
        first, end = (bounds[..., None, :, side, None] for side in (0, 1))
        visible = visible & (keys >= first) & (keys < end)
    logits = np.where(visible, apply_mask(scores, mask, alibi_max_bias), -np.inf)
    factors = _dropout_factors(logits.shape, dropout, dropout_key) if dropout else 1.0
    return _Pass(k, v, *normalise(logits, sinks), slopes, factors)


def forward(q: Array, k: Array, v: Array, **options: Any) -> tuple[Array, Array]:
    weighed = _weigh(q, k, v, **options)
    return (weighed.weights * weighed.factors) @ weighed.v, weighed.lse[..., 0]


def backward(
    grad: Array, q: Array, k: Array, v: Array, out: Array, grad_lse: Array | None = None, **options: Any
) -> tuple[Array | None, ...]:
    weighed = _weigh(q, k, v, **options)
    pull = (grad * out).sum(3, keepdims=True) - (0 if grad_lse is None else grad_lse[..., None])
    d_dots = weighed.weights * (grad @ weighed.v.swapaxes(2, 3) * weighed.factors - pull) * weighed.slopes

    def per_kv_head(per_head: Array) -> Array:
        grouped = per_head.reshape(*k.shape[:2], q.shape[1] // max(1, k.shape[1]), *per_head.shape[2:])
        return np.asarray(grouped.sum(2))

    d_sinks = None if options.get("sinks") is None else -(weighed.sink_weights * pull).sum((0, 2, 3))
    survivors = weighed.weights * weighed.factors
    dk, dv = per_kv_head(d_dots.swapaxes(2, 3) @ q), per_kv_head(survivors.swapaxes(2, 3) @ grad)
    return d_dots @ weighed.k, dk, dv, d_sinks
