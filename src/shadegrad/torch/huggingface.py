"""Registers `attn_implementation="shadegrad"` with transformers. It computes what "eager" does."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from shadegrad.core.errors import ArgumentError, GradientError
from shadegrad.torch.flash import attention
from shadegrad.torch.huggingface_masks import LazyMask, make_mask, skippable

NAME = "shadegrad"
_UNSUPPORTED = ("head_mask", "block_indices", "sinks")
"""Keywords that change the result. `sinks` are per token, unlike `s_aux`."""


def _refusal(module: torch.nn.Module, what: str) -> str:
    return f'attn_implementation="{NAME}": {type(module).__name__} {what}, or use attn_implementation="eager"'


def _check(module: torch.nn.Module, bias: Tensor | None, keywords: dict[str, Any]) -> None:
    if keywords.get("output_attentions"):
        what = "is asked for output_attentions, but the kernel never holds the weights; leave that out"
        raise ArgumentError(_refusal(module, what))
    for name in _UNSUPPORTED:
        if keywords.get(name) is not None:
            raise ArgumentError(_refusal(module, f"passes {name}, which the kernel lacks; do without"))
    if bias is not None and bias.requires_grad and torch.is_grad_enabled():
        what = "learns a position_bias, for which the kernel gives no gradient; freeze it"
        raise GradientError(_refusal(module, what))


def _visibility(
    module: torch.nn.Module,
    lengths: tuple[int, int],
    mask: Tensor | None,
    bias: Tensor | None,
    keywords: dict[str, Any],
) -> dict[str, Any]:
    """`mask`, `causal` and `window` for our attention, given the numbers of queries and keys."""
    if mask is None:
        # The model did not ask for a mask, as `make_mask` always gives one.
        causal = keywords.get("is_causal")
        causal = getattr(module, "is_causal", False) if causal is None else causal
        window = keywords.get("sliding_window") if causal else None
        return {"mask": bias, "causal": bool(causal), "window": window}
    if isinstance(mask, LazyMask):
        if mask.values is None and bias is None and mask.lengths == lengths:
            return mask.arguments
        mask = mask.materialise()
    if bias is not None:
        mask = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias
    # Only torch.compile shares that work, and its result, between the layers.
    return {"mask": skippable(mask) if torch.compiler.is_compiling() and mask.is_floating_point() else mask}


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    _check(module, position_bias, keywords)
    if query.shape[0] == 1:
        # Learned queries serve a whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    visible = _visibility(module, (query.shape[2], key.shape[2]), attention_mask, position_bias, keywords)
    # Some models pass their dropout in evaluation too, and eager attention ignores it then.
    dropout_p = dropout if module.training else 0.0
    out = attention(
        query, key, value, scale=scaling, softcap=softcap, sinks=s_aux, dropout_p=dropout_p, **visible
    )
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attention)
# Without a mask function, transformers would pass no mask at all, and padding would be attended to.
AttentionMaskInterface.register(NAME, make_mask)
