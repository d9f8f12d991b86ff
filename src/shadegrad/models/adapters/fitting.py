"""Checks the tensors of an adapter against its base, whichever file they came from."""

from collections.abc import Callable, Mapping
from statistics import mode

import numpy as np

from shadegrad.core.dtypes import FLOATS, Array
from shadegrad.core.errors import ModelError
from shadegrad.core.view import Shape
from shadegrad.models.adapters.lora import LoraWeights, is_projection
from shadegrad.models.formats.tensors import Stored, Tensors
from shadegrad.models.sources.opening import Source
from shadegrad.runtime import host


def projections(source: Source) -> dict[str, Shape]:
    """The projections that can have an adapter, by a name like `blk.0.attn_q`."""
    return {
        name.removesuffix(".weight"): stored.shape
        for name, stored in source.tensors.items()
        if is_projection(name, stored.shape)
    }


def _floats(name: str, stored: Stored, factor: float) -> Array:
    """A copy, so that the file may be replaced."""
    if not (stored.dtype.quantized or stored.dtype in FLOATS):
        raise ModelError(f"{name} does not hold floating-point numbers")
    values = stored.read()
    with np.errstate(all="ignore"):
        values = host.dequantize(values, stored.dtype) if stored.dtype.quantized else values
        values = values.astype(np.float32).reshape(stored.shape) * np.float32(factor)
    if not np.isfinite(values).all():
        raise ModelError(f"{name} holds values that are not finite")
    return values


def _stray(name: str, source: Source) -> ModelError:
    if any(each in name for each in ("token_embd", "embed_tokens", "lm_head")) or name.startswith("output."):
        return ModelError(f"{name} changes the embedding or the head, which shadegrad does not adapt")
    return ModelError(
        f"{name[:200]} is not a low-rank matrix for a projection of the base, "
        f"a {source.hparams.architecture} model of {len(source.description.blocks)} layers"
    )


def gather(
    found: Tensors,
    names: Mapping[str, tuple[str, str]],
    source: Source,
    alpha_of: Callable[[str, int], float],
) -> LoraWeights:
    """`names` has the file's names for each projection's a and b. `alpha_of` takes a projection and a rank.

    The most common alpha is kept, and any other is folded into its b.
    """
    if not found:
        raise ModelError("it holds no tensors for a text model")
    if strays := found.keys() - {name for pair in names.values() for name in pair}:
        raise _stray(min(strays), source)
    shapes, alphas = projections(source), {}
    for projection, (a, b) in names.items():
        if (a in found) != (b in found):
            raise ModelError("it has {} but lacks {}".format(*((a, b) if a in found else (b, a))))
        if a in found:
            *experts, rows, cols = shapes[projection]
            rank = max((*found[a].shape[-2:-1], 1))
            for name, shape in ((a, (*experts, rank, cols)), (b, (*experts, rows, rank))):
                if found[name].shape != shape:
                    raise ModelError(f"{name} has shape {found[name].shape}, but the base needs {shape}")
            alphas[projection] = alpha_of(projection, rank)
    alpha, matrices = mode(alphas.values()), {}
    for projection, own in alphas.items():
        a, b = names[projection]
        matrices[projection] = _floats(a, found[a], 1), _floats(b, found[b], own / alpha)
    return LoraWeights(alpha, matrices)
