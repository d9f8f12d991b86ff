"""Both ops in float64, by their plain definitions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.ops.linear_attention.problem import L2_EPS
from shadegrad.ops.linear_attention.sequences import real_tokens


def _windows(x: Array, taps: int, state: Array | None, bounds: Array | None) -> tuple[Array, Array]:
    """The inputs with those before token 0, and whether each token [..., tokens, 1, taps] sees each tap's."""
    before = np.zeros((*x.shape[:-2], taps - 1, x.shape[-1])) if state is None else state
    sources = np.arange(x.shape[-2])[:, None] + np.arange(1 - taps, 1)
    seen = sources >= (-taps if bounds is None else bounds[..., :1])
    return np.concatenate([before, x], -2), seen[..., None, :]


def _sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


def convolution(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    state: Array | None = None,
    bounds: Array | None = None,
    lengths: Array | None = None,
    activation: str | None = None,
) -> tuple[Array, ...]:
    tokens, taps, real = x.shape[-2], weight.shape[1], real_tokens(x.shape[:-1], lengths)
    inputs, seen = _windows(x, taps, state, bounds)
    y = np.zeros(x.shape) + (0 if bias is None else bias)
    for tap in range(taps):
        y += np.where(seen[..., tap], weight[:, tap] * inputs[..., tap : tap + tokens, :], 0)
    y = np.where(real[..., None], y * _sigmoid(y) if activation else y, 0)
    if state is None:
        return (y,)
    return y, np.take_along_axis(inputs, (real.sum(-1)[..., None] + np.arange(taps - 1))[..., None], -2)


def convolution_backward(
    grad: Array,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    bounds: Array | None = None,
    lengths: Array | None = None,
    activation: str | None = None,
) -> tuple[Array, ...]:
    tokens, taps, real = x.shape[-2], weight.shape[1], real_tokens(x.shape[:-1], lengths)[..., None]
    if activation:
        (y,) = convolution(x, weight, bias, bounds=bounds)
        grad = grad * _sigmoid(y) * (1 + y * _sigmoid(-y))
    grad, leading = np.where(real, grad, 0), tuple(range(x.ndim - 1))
    inputs, seen = _windows(np.where(real, x, 0), taps, None, bounds)
    dinputs, dweight = np.zeros(inputs.shape), np.zeros(weight.shape)
    for tap in range(taps):
        dinputs[..., tap : tap + tokens, :] += np.where(seen[..., tap], grad * weight[:, tap], 0)
        dweight[:, tap] = np.where(seen[..., tap], grad * inputs[..., tap : tap + tokens, :], 0).sum(leading)
    return dinputs[..., taps - 1 :, :], dweight, grad.sum(leading)


class _Head(NamedTuple):
    """One value head of one sequence, without its padding."""

    at_keys: tuple[Any, ...]
    at_values: tuple[Any, ...]
    starts: Array
    """Whether each token starts a packed example."""


def _heads(
    k: Array, v: Array, bounds: Array | None, lengths: Array | None, head_order: str
) -> Iterator[_Head]:
    (batch, tokens, heads), key_heads = v.shape[:3], k.shape[2]
    starts = np.broadcast_to(
        False if bounds is None else bounds[..., 0] == np.arange(tokens), (batch, tokens)
    )
    for row, count in enumerate(real_tokens((batch, tokens), lengths).sum(-1)):
        for head in range(heads):
            key_head = head % key_heads if head_order == "tiled" else head // (heads // key_heads)
            yield _Head((row, slice(count), key_head), (row, slice(count), head), starts[row, :count])


def _steps(
    state: Array, k: Array, v: Array, g: Array, beta: Array, starts: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """For each token: the decayed state, what that fails to predict of the value, and the new state."""
    for t, start in enumerate(starts):
        decayed = np.zeros(state.shape) if start else state * np.exp(g[t])
        error = v[t] - k[t] @ decayed
        state = decayed + np.outer(k[t], beta[t] * error)
        yield decayed, error, state


def _norm_factor(x: Array, l2_norm: bool) -> Any:
    return (np.square(x).sum(-1, keepdims=True) + L2_EPS) ** -0.5 if l2_norm else 1.0


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None = None,
    bounds: Array | None = None,
    lengths: Array | None = None,
    scale: float | None = None,
    l2_norm: bool = False,
    head_order: str = "grouped",
) -> tuple[Array, ...]:
    q = q * _norm_factor(q, l2_norm) * (q.shape[3] ** -0.5 if scale is None else scale)
    k, result = k * _norm_factor(k, l2_norm), np.zeros(v.shape)
    states = np.zeros((len(v), v.shape[2], k.shape[3], v.shape[3])) if state is None else state.copy()
    for keys, values, starts in _heads(k, v, bounds, lengths, head_order):
        own = states[values[0], values[2]]
        for t, (_, _, new) in enumerate(_steps(own, k[keys], v[values], g[values], beta[values], starts)):
            result[values][t], own[...] = q[keys][t] @ new, new
    return (result,) if state is None else (result, states)


def delta_rule_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    bounds: Array | None = None,
    lengths: Array | None = None,
    scale: float | None = None,
    l2_norm: bool = False,
    head_order: str = "grouped",
) -> tuple[Array, ...]:
    real = real_tokens(q.shape[:2], lengths)[..., None, None]
    q, k = np.where(real, q, 0), np.where(real, k, 0)
    q_factor, k_factor = _norm_factor(q, l2_norm), _norm_factor(k, l2_norm)
    q, k, grad = q * q_factor, k * k_factor, grad * (q.shape[3] ** -0.5 if scale is None else scale)
    dq, dk, dv, dg, dbeta = (np.zeros(each.shape) for each in (q, k, v, g, beta))
    for keys, values, starts in _heads(k, v, bounds, lengths, head_order):
        dstate = np.zeros((k.shape[3], v.shape[3]))
        steps = list(_steps(dstate, k[keys], v[values], g[values], beta[values], starts))
        for t, (decayed, error, new) in reversed(list(enumerate(steps))):
            dq[keys][t] += new @ grad[values][t]
            dstate = dstate + np.outer(q[keys][t], grad[values][t])
            dchange = k[keys][t] @ dstate
            dbeta[values][t], dv[values][t] = dchange @ error, beta[values][t] * dchange
            dk[keys][t] += dstate @ (beta[values][t] * error) - decayed @ dv[values][t]
            dstate = dstate - np.outer(k[keys][t], dv[values][t])
            dg[values][t] = 0 if starts[t] else (dstate * decayed).sum()
            dstate = np.zeros(dstate.shape) if starts[t] else dstate * np.exp(g[values][t])
    if l2_norm:
        dq, dk = (d - x * (x * d).sum(-1, keepdims=True) for d, x in ((dq, q), (dk, k)))
    return dq * q_factor, dk * k_factor, dv, dg, dbeta
