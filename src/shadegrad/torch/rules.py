"""What all the bridge's ops share: how they are declared, what they refuse, what backward remembers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import NoneType
from typing import Any, NoReturn

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual

from shadegrad.core.errors import ArgumentTypeError, GradientError
from shadegrad.runtime.settings import PRECISIONS, current_precision, precision

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_TYPES = (*FLOATS, torch.bool, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_INTEGER = (int, np.integer, torch.SymInt)
_NUMBER = (*_INTEGER, float, np.floating, torch.SymFloat)
_OPTIONS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("scale", "alibi_max_bias", "dropout_p", "label_smoothing"), (_NUMBER, "a number")),
    **dict.fromkeys(("axis", "ignore_index"), (_INTEGER, "an integer")),
    **dict.fromkeys(("approximate", "reduction"), ((str,), "a string")),
    **dict.fromkeys(("mask", "sinks", "bias"), ((torch.Tensor, NoneType), "a torch.Tensor or None")),
    "softcap": ((*_NUMBER, NoneType), "a number or None"),
    "window": ((*_INTEGER, NoneType), "an integer or None"),
    "kv_length": ((*_INTEGER, torch.Tensor, NoneType), "an integer, a torch.Tensor or None"),
}


def check(op: str, **arguments: Any) -> None:
    """Refuses what PyTorch's dispatcher would convert or drop unnoticed. The op checks shapes and values."""
    for name, value in arguments.items():
        kinds, wanted = _OPTIONS.get(name, ((torch.Tensor,), "a torch.Tensor"))
        if not isinstance(value, kinds) or isinstance(value, bool):
            raise ArgumentTypeError(f"{op}: {name} is {type(value).__name__}; give {wanted}")
        if not isinstance(value, torch.Tensor):
            continue
        if value.dtype not in _TYPES:
            raise ArgumentTypeError(
                f"{op}: {name} is {value.dtype}; kernels have no floats but float32, float16 and bfloat16"
            )
        if unpack_dual(value).tangent is not None:
            raise GradientError(f"{op}: {name} has a tangent, but there is no forward mode; use backward")


def refuse_gradient(op: str, name: str, tensor: torch.Tensor | None) -> None:
    if tensor is not None and tensor.requires_grad:
        raise GradientError(f"{op}: {name} requires a gradient, but the op gives none for it; detach it")


def declare(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function `torch.ops.shadegrad.NAME`, with `fake` for its results' shapes and types.

    Differentiating it is an error until it is given a rule. Options left at their defaults may not arrive.
    """
    name, bracket, signature = schema.partition("(")

    def no_rule(*_: Any) -> NoReturn:
        raise GradientError(f"{name}: gradients are first-order, so this one has no gradient of its own")

    def define(function: Callable[..., Any]) -> Any:
        op = torch.library.custom_op(
            f"shadegrad::{name}", function, mutates_args=(), schema=bracket + signature
        )
        op.register_fake(fake)
        op.register_autograd(no_rule)
        return op

    return define


def blank(like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(like.shape)


def absent(beside: torch.Tensor) -> torch.Tensor:
    """Stands for a result that is not wanted, as an op cannot return None."""
    return beside.new_empty(0, dtype=torch.float32)


def stamp(version: int = 0) -> torch.Tensor:
    """The precision in force, and a frozen weight's version.

    A forward op returns it for its backward op, so it reaches other threads and torch.compile cannot
    freeze it.
    """
    return torch.tensor([PRECISIONS.index(current_precision.get()), version], device="cpu")


def blank_stamp() -> torch.Tensor:
    return torch.empty(2, dtype=torch.int64, device="cpu")


def precision_of(stamped: torch.Tensor) -> AbstractContextManager[None]:
    return precision(PRECISIONS[int(stamped[0])])


def save_inputs(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Any) -> None:
    ctx.save_for_backward(*inputs)
    ctx.options = keyword_only_inputs
