"""Our kernels as PyTorch ops. Importing this also gives transformers `attn_implementation="shadegrad"`."""

import importlib
import importlib.util
import warnings

from shadegrad.core.extras import needs

with needs("torch", "shadegrad.torch"):
    from shadegrad.torch.flash import attention
    from shadegrad.torch.linear import Linear
    from shadegrad.torch.losses import cross_entropy, linear_cross_entropy
    from shadegrad.torch.rowwise import geglu, softmax
    from shadegrad.torch.transfer import from_torch, set_device, to_torch

__all__ = [
    "Linear",
    "attention",
    "cross_entropy",
    "from_torch",
    "geglu",
    "linear_cross_entropy",
    "set_device",
    "softmax",
    "to_torch",
]

if importlib.util.find_spec("transformers"):
    try:
        importlib.import_module("shadegrad.torch.huggingface")
    except ImportError as error:
        # The ops work without transformers.
        warnings.warn(f'transformers gets no attn_implementation="shadegrad": {error}', stacklevel=2)
