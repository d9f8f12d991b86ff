"""The answers that a GPU must get right when it is first opened. `runtime/vetting.py` runs them."""

from functools import partial

import numpy as np
from numpy.random import Generator

from shadegrad.core.dtypes import Array
from shadegrad.ops.attention import reference
from shadegrad.ops.attention.backward import attention_backward
from shadegrad.ops.attention.forward import attention
from shadegrad.ops.matmul import linear, out_prod
from shadegrad.ops.softmax import softmax
from shadegrad.runtime.creation import from_blocks, quantize, tensor
from shadegrad.runtime.device import Device
from shadegrad.runtime.vetting import CHECKS, Check

Answers = tuple[Array, Array]
_SUBNORMAL_SCALE = np.float16(2.0**-20)


def _normal(rng: Generator, *shape: int) -> Array:
    return rng.normal(size=shape).astype(np.float32)


def _softmax(logits: Array) -> Array:
    """A row that is all hidden gives zeros."""
    weights = np.exp(logits.astype(np.float64))
    return np.asarray(weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300))


def _masked_softmax(device: Device, rng: Generator) -> Answers:
    x, mask = _normal(rng, 4, 300), np.zeros((4, 300), np.float32)
    mask[1, ::2] = mask[2] = mask[3, 5:] = -np.inf
    answer = softmax(tensor(x, device=device), mask=tensor(mask, device=device)).numpy()
    # Against its own largest weight, every row counts alike.
    right = _softmax(x + mask)
    peaks = np.maximum(right.max(-1, keepdims=True), 1e-3)
    return answer / peaks, right / peaks


def _attention(device: Device, rng: Generator, causal: bool) -> Answers:
    length, size = 72, 64
    q, k, v = _normal(rng, 3, 1, 2, length, size)
    keys, queries = np.arange(length), np.arange(length)[:, None]
    # Whole tiles are hidden, and single keys in others.
    hidden = keys > queries if causal else (keys < 32) | ((keys + queries) % 3 == 0)
    mask = np.where(hidden, -np.inf, 0).astype(np.float32)
    operands = [tensor(each, device=device) for each in (q, k, v)]
    given = None if causal else tensor(mask, device=device)
    answer = attention(*operands, causal=causal, mask=given).numpy()
    return answer, _softmax(q @ k.swapaxes(-1, -2) / size**0.5 + mask) @ v


def _attention_backward(device: Device, rng: Generator) -> Answers:
    tensors = _normal(rng, 4, 1, 2, 72, 64)
    grad, q, k, v = (tensor(each, device=device) for each in tensors)
    out, lse = attention(q, k, v, causal=True, return_lse=True)
    answer = attention_backward(grad, q, k, v, out, lse, causal=True)[:3]
    exact = dict(zip(("grad", "q", "k", "v"), tensors.astype(np.float64), strict=True))
    right = reference.backward(**exact, out=out.numpy(), causal=True)[:3]
    return np.stack([each.numpy() for each in answer]), np.array(right)


def _out_prod(device: Device, rng: Generator) -> Answers:
    weight, grad = quantize(_normal(rng, 72, 96), "q4_0", device), _normal(rng, 40, 72)
    return out_prod(weight, tensor(grad, device=device).mT).numpy(), grad @ weight.numpy()


def _quantised_linear(device: Device, rng: Generator, rows: int) -> Answers:
    """Q8_0 blocks are an f16 scale and 32 codes."""
    codes = np.clip(_normal(rng, 40, 8, 32) * 40, -127, 127).astype(np.int8)
    scales = np.full((40, 8, 1), _SUBNORMAL_SCALE)
    blocks = np.concatenate([scales.view(np.uint8), codes.view(np.uint8)], -1).reshape(40, -1)
    x = _normal(rng, rows, 256)
    answer = linear(tensor(x, device=device), from_blocks(blocks, "q8_0", device=device)).numpy()
    return answer, x @ codes.reshape(40, -1).T * float(_SUBNORMAL_SCALE)


def _subnormal_values(device: Device, rng: Generator) -> Answers:
    x = (_normal(rng, 256) * _SUBNORMAL_SCALE).astype(np.float16)
    return tensor(x, device=device).astype("f32").numpy(), x.astype(np.float32)


def _linear(device: Device, rng: Generator) -> Answers:
    x, weight = _normal(rng, 40, 96), _normal(rng, 72, 96)
    return linear(tensor(x, device=device), tensor(weight, device=device)).numpy(), x @ weight.T


CHECKS += [
    Check("a matmul", _linear),
    Check("a matmul on matrix units", _linear, "matrix"),
    Check("a softmax with masked rows", _masked_softmax),
    Check("a causal mask", partial(_attention, causal=True)),
    Check("a causal mask on matrix units", partial(_attention, causal=True), "matrix"),
    Check("a mask of -inf", partial(_attention, causal=False)),
    Check("a mask of -inf on matrix units", partial(_attention, causal=False), "matrix"),
    Check("attention's gradients on matrix units", _attention_backward, "matrix"),
    Check("a quantised out_prod on matrix units", _out_prod, "matrix"),
    Check("subnormal f16 values", _subnormal_values),
    Check("subnormal f16 scales", partial(_quantised_linear, rows=1)),
    Check("subnormal f16 scales on matrix units", partial(_quantised_linear, rows=40), "matrix"),
    Check("packed dot products", partial(_quantised_linear, rows=1), "packed"),
]
