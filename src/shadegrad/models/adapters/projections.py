"""The projections of a model that can have an adapter, how users choose among them, and how a run starts."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shadegrad.core.errors import ArgumentError
from shadegrad.core.view import Shape
from shadegrad.models.adapters.lora import EMBEDDING, HEAD, LoraWeights
from shadegrad.models.adapters.token_rows import token_matrix
from shadegrad.models.families.names import Layout, part_of, split_name
from shadegrad.models.sources.opening import Source

_MODULES = {
    "attn_q": ("attn_q", "attn_qkv", "attn_gate"),
    "attn_k": ("attn_k", "attn_qkv"),
    "attn_v": ("attn_v", "attn_qkv"),
    "attn_o": ("attn_output", "ssm_out"),
    **{f"ffn_{x}": (f"ffn_{x}", f"ffn_{x}_exps", f"ffn_{x}_shexp") for x in ("gate", "up", "down")},
}
"""The names that every family takes, and the parts that do that job."""
ROUTER, _SHARED_GATE = "ffn_gate_inp", "ffn_gate_inp_shexp"
_PER_LAYER = "per_layer_model_proj"
"""It lies outside the blocks. PEFT may adapt it, but a new adapter never does: llama.cpp would ignore it."""


class Projection(NamedTuple):
    shape: Shape
    """[out, in], after any axis of experts."""
    layout: Layout


def projections(source: Source) -> dict[str, Projection]:
    """The matrices of the blocks, by a name like `blk.0.attn_q`, the embedding, and the head even if tied."""
    found = {}
    for name, stored in source.tensors.items():
        index, part, ending = split_name(name)
        shape = (1, *stored.shape) if part == _SHARED_GATE else stored.shape
        adaptable = part == _PER_LAYER or (index is not None and part != "ssm_conv1d")
        if adaptable and ending == ".weight" and len(shape) > 1:
            found[name.removesuffix(ending)] = Projection(shape, source.hparams.layout(name, stored.shape))
    for name in (EMBEDDING, HEAD):
        shape = token_matrix(source, name).shape
        found[name] = Projection(shape, source.hparams.layout(f"{name}.weight", shape))
    return found


def _names(name: str, layout: Layout) -> set[str]:
    """Everything in `lora_modules` that picks a projection."""
    part = part_of(name)
    names = {part, *(module for module, parts in _MODULES.items() if part in parts)}
    if "gate_up_proj" in layout.name and layout.row_count is None:
        names |= {"ffn_gate", "ffn_up"}
    return names if part in (ROUTER, _SHARED_GATE, EMBEDDING, HEAD) else names | {"all"}


def _unknown(module: str, base: Mapping[str, Projection]) -> ArgumentError:
    """PEFT's name for a module gets ours for it."""
    own_names = {
        name: re.sub(r"^model\.(layers\.\d+\.)?", "", each.layout.name) for name, each in base.items()
    }
    meant = {part_of(name) for name, theirs in own_names.items() if module in theirs.split(".")}
    others = sorted(set(map(part_of, base)) - _MODULES.keys())
    choices = f"{', '.join(_MODULES)} or all, or one of this model's parts: {', '.join(others)}"
    return ArgumentError(f"lora_modules has {module!r}; use {','.join(sorted(meant)) or choices}")


def initial_weights(
    source: Source, modules: Sequence[str], rank: int, alpha: float, seed: int | None
) -> LoraWeights:
    """As PEFT starts them: `a` uniform within 1 / sqrt(in), and `b` zero, so that the model is unchanged.

    The embedding's `a` is standard normal, so the few steps that see a rare token move its row far.
    Without a seed `a` is zero too, which gives the shapes at no cost.
    """
    base = {name: each for name, each in projections(source).items() if name != _PER_LAYER}
    names = {name: _names(name, each.layout) for name, each in base.items()}
    known = {*_MODULES, "all"}.union(*names.values())
    if unknown := [module for module in modules or [""] if module not in known]:
        raise _unknown(unknown[0], base)
    rng, matrices = np.random.default_rng(seed), {}
    # Checkpoints depend on the order of the draws.
    for name in sorted(base):
        if not names[name].isdisjoint(modules):
            *experts, rows, cols = base[name].shape
            shape, bound = (*experts, rank, cols), cols**-0.5
            a = np.zeros(shape, np.float32)
            if seed is not None:
                a[...] = (
                    rng.standard_normal(shape) if name == EMBEDDING else rng.uniform(-bound, bound, shape)
                )
            matrices[name] = a, np.zeros((*experts, rows, rank), np.float32)
    if not matrices:
        raise ArgumentError(f"lora_modules is {','.join(modules)!r}, but {source.name} has none of those")
    return LoraWeights(alpha, matrices)
