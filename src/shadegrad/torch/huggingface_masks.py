"""Masks for transformers. The model sees eager attention's mask, and our kernels get flags where they can."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils


class LazyMask(Tensor):
    """Eager attention's additive mask, whose values are made only if something reads them.

    Some models cut or extend their mask, or add it to scores of their own, so it cannot be None or boolean.
    """

    arguments: dict[str, Any]
    """The equivalent arguments for our attention. They are valid until something reads `values`."""
    values: Tensor | None
    request: dict[str, Any]
    lengths: tuple[int, int]
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, request: dict[str, Any], arguments: dict[str, Any]) -> "LazyMask":
        shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=request["dtype"], device=request["device"])
        self.request, self.arguments, self.values, self.lengths = request, arguments, None, shape[2:]
        return self

    def materialise(self) -> Tensor:
        if self.values is None:
            self.values = masking_utils.eager_mask(**self.request).contiguous()
        return self.values

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.materialise, (args, kwargs or {}))
        return func(*args, **kwargs)


def make_mask(**request: Any) -> Any:
    """The mask function that transformers calls once for each kind of layer."""
    request["allow_is_bidirectional_skip"] = False
    if torch.compiler.is_compiling() or not _ends_together(request):
        return masking_utils.eager_mask(**request)
    return LazyMask(request, _as_flags(request) or {"mask": skippable(masking_utils.eager_mask(**request))})


def skippable(mask: Tensor) -> Tensor:
    """Eager's mask with -inf for its lowest finite value, so that kernels skip those tiles.

    A fully masked row, as left padding has, stays as it is: eager then averages over every key.
    """
    lowest = torch.finfo(mask.dtype).min
    return mask.masked_fill((mask == lowest) & (mask > lowest / 2).any(-1, keepdim=True), -torch.inf)


def _ends_together(request: dict[str, Any]) -> bool:
    """Whether the last query lines up with the last key, or need not. A static KV cache breaks this."""
    if request.get("mask_function") is masking_utils.bidirectional_mask_function:
        return "q_length" in request
    start = request.get("q_offset")
    return (
        isinstance(start, int) and start + request["q_length"] == request["kv_offset"] + request["kv_length"]
    )


def _as_flags(request: dict[str, Any]) -> dict[str, Any] | None:
    """`causal`, `window` and a mask of keys alone, where they are equal to the whole mask."""
    function, window = request["mask_function"], request.get("local_size")
    queries, keys, first = request["q_length"], request["kv_length"], request["kv_offset"]
    if function is masking_utils.bidirectional_mask_function:
        flags: dict[str, Any] = {"causal": False}
    elif function is masking_utils.causal_mask_function:
        flags = {"causal": True}
    elif window and _same(function, masking_utils.sliding_window_causal_mask_function(window)):
        flags = {"causal": True, "window": window}
    else:
        return None
    padding = masking_utils.prepare_padding_mask(request["attention_mask"], keys, first)
    if padding is None or (shown := padding[:, first : first + keys].bool()).all():
        return flags
    before = torch.nn.functional.pad(shown.cumsum(-1), (1, 0))
    ends = torch.arange(keys - queries if flags["causal"] else keys - 1, keys, device=shown.device) + 1
    seen = before[:, ends] - before[:, (ends - flags.get("window", keys)).clamp(min=0)]
    return flags | {"mask": shown[:, None, None].clone()} if seen.all() else None


def _same(a: Any, b: Any) -> bool:
    """Whether two functions have the same code, and close over the same functions and integers."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        return a.__code__ is b.__code__ and _same(_closed_over(a), _closed_over(b))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, int) and isinstance(b, int) and a == b


def _closed_over(function: Callable[..., Any]) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())
