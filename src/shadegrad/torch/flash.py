"""Attention as a PyTorch op."""

from typing import Any

import torch
from torch import Tensor

from shadegrad.core.errors import ArgumentError
from shadegrad.ops import checks
from shadegrad.ops.attention.backward import attention_backward
from shadegrad.ops.attention.forward import attention as device_attention
from shadegrad.torch import rules
from shadegrad.torch.transfer import fetch_gradient, send, to_torch

_EXTRAS = (
    "Tensor? mask=None, Tensor? sinks=None, Tensor? lengths=None, Tensor? dropout_key=None, *, "
    "float? scale=None, bool causal=False, SymInt? window=None, float? softcap=None, "
    "float alibi_max_bias=0.0, SymInt? kv_length=None, float dropout=0.0"
)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    alibi_max_bias: float = 0.0,
    kv_length: int | Tensor | None = None,
    return_lse: bool = False,
    dropout_p: float = 0.0,
) -> Any:
    """`shadegrad.attention`, with gradients for q, k, v and sinks through both the result and `lse`.

    `dropout_p` is its `dropout`, under PyTorch's name. The mask follows from PyTorch's CPU generator.
    """
    options = {"window": window, "softcap": softcap, "alibi_max_bias": alibi_max_bias}
    if scale is not None:
        options["scale"] = scale
    tensors = {"q": q, "k": k, "v": v, "mask": mask, "sinks": sinks}
    rules.check("attention", **tensors, **options, kv_length=kv_length, dropout_p=dropout_p)
    options["causal"] = checks.flag("attention: causal", causal)
    lengths, length = (kv_length, None) if isinstance(kv_length, Tensor) else (None, kv_length)
    if not 0 <= dropout_p <= 1:
        raise ArgumentError(f"attention: dropout_p is {dropout_p}; it must be from 0 to 1")
    # Drawn outside the op, which thus stays a pure function that PyTorch may run again.
    key = torch.randint(-(2**31), 2**31, (4,), dtype=torch.int32, device="cpu") if dropout_p else None
    out, lse, _ = torch.ops.shadegrad.attention(
        q, k, v, mask, sinks, lengths, key, kv_length=length, dropout=dropout_p, **options
    )
    return (out, lse) if checks.flag("attention: return_lse", return_lse) else out


def _send(
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    lengths: Tensor | None = None,
    dropout_key: Tensor | None = None,
    **tensors: Tensor,
) -> dict[str, Any]:
    return send(mask=mask, sinks=sinks, kv_length=lengths, dropout_key=dropout_key, **tensors)


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    rows = q.shape[:-1]
    return q.new_empty((*rows, v.shape[-1])), q.new_empty(rows, dtype=torch.float32), rules.blank_stamp()


@rules.declare(
    f"attention(Tensor q, Tensor k, Tensor v, {_EXTRAS}) -> (Tensor, Tensor, Tensor)", _forward_shapes
)
def _forward(q: Tensor, k: Tensor, v: Tensor, *extras: Any, **options: Any) -> tuple[Tensor, ...]:
    out, lse = device_attention(**options | _send(*extras, q=q, k=k, v=v), return_lse=True)
    return to_torch(out, q.device), to_torch(lse, q.device), rules.stamp()


def _backward_shapes(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    stamp: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    *_: Any,
    **__: Any,
) -> tuple[Tensor, ...]:
    return *map(rules.blank, (q, k, v)), rules.absent(q) if sinks is None else rules.blank(sinks)


@rules.declare(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor stamp, "
    f"{_EXTRAS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward_shapes,
)
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    stamp: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    lengths: Tensor | None = None,
    dropout_key: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    inputs = _send(mask, sinks, lengths, dropout_key, grad=grad, q=q, k=k, v=v, out=out, lse=lse)
    with rules.precision_of(stamp):
        found = attention_backward(**options | inputs)
    return tuple(
        rules.absent(q) if of is None or each is None else fetch_gradient(each, of)
        for each, of in zip(found, (q, k, v, sinks), strict=True)
    )


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Any) -> None:
    rules.refuse_gradient("attention", "mask", inputs[3])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *output)
    ctx.options = keyword_only_inputs


def _gradient(ctx: Any, grad: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    q, k, v, mask, sinks, lengths, key, out, lse, stamp = ctx.saved_tensors
    rest = lse, stamp, mask, sinks, lengths
    grad = torch.zeros_like(out) if grad is None else grad
    dq, dk, dv, d_sinks = _backward(grad, q, k, v, out, *rest, key, **ctx.options)
    if d_lse is not None:
        # A score's gradient is weight * (grad . v - grad . out). With v = 1 and out = 0, that is lse's,
        # which dropout has no part in.
        column, ones = d_lse[..., None], v.new_ones((*v.shape[:-1], 1))
        more_q, more_k, *_unused = _backward(
            column, q, k, ones, torch.zeros_like(column), *rest, **ctx.options | {"dropout": 0.0}
        )
        dq, dk = dq + more_q, dk + more_k
        if sinks is not None:
            weights = (sinks.to(lse)[:, None] - lse.masked_fill(lse == -torch.inf, 0)).exp()
            d_sinks = d_sinks + (weights * d_lse).sum((0, 2)).to(sinks)
    return dq, dk, dv, None, None if sinks is None else d_sinks, None, None


_forward.register_autograd(_gradient, setup_context=_save)
