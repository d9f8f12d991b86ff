"""Experts in a transformers folder, which stores them one by one, or stacked with gate and up as one."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from shadegrad.core.dtypes import F32, FLOATS, Array, DType
from shadegrad.core.errors import ModelError
from shadegrad.core.view import Shape
from shadegrad.models.families.names import Layout, Recipe, part_of
from shadegrad.models.formats.tensors import Stored, Tensors
from shadegrad.models.layers.experts import Experts

_OWN_LINEAR = re.compile(r"(.*\.experts)\.\d+\.(?:gate|up|down)_proj\.weight")


def layout(whole: Layout, name: str, shape: Shape) -> Layout:
    """transformers' `gate_up_proj` has each expert's gate rows first."""
    half = {"ffn_gate_exps": 0, "ffn_up_exps": 1}.get(part_of(name))
    if half is None:
        return whole
    return whole._replace(rows=slice(half * shape[1], (half + 1) * shape[1]), row_count=2 * shape[1])


def recipe(theirs: str, name: str, shape: Shape, found: Tensors) -> Recipe | None:
    """For what `layout` does not cover. `theirs` is the name that it gives."""
    if part_of(name) == "ffn_gate_inp_shexp":
        return Recipe({theirs: (1, *shape)}, np.ravel)
    alone = {"ffn_gate_exps": "gate_proj", "ffn_up_exps": "up_proj"}.get(part_of(name))
    stack = f"{theirs.rpartition('.')[0]}.{alone}"
    return Recipe({stack: shape}, np.asarray) if alone and stack in found else None


def stacked(found: Tensors, experts: Experts, width: int) -> Tensors:
    """Experts that are stored one by one become a tensor for each projection, which is built when it is read.

    Gate and up stay apart unless the layer is `fused`, so that reading one does not hold the other.
    """
    tensors = dict(found)
    stacks = {"gate_up": ("gate", "up")} if experts.fused else {"gate": ("gate",), "up": ("up",)}
    for module in sorted({match[1] for name in found if (match := _OWN_LINEAR.fullmatch(name))}):
        for stack, linears in (stacks | {"down": ("down",)}).items():
            rows, columns = (width, experts.hidden) if stack == "down" else (experts.hidden, width)
            names = (f"{module}.{i}.{each}_proj.weight" for i in range(experts.count) for each in linears)
            pieces = [_take(tensors, name, (rows, columns)) for name in names]
            types, shape = {each.dtype for each in pieces}, (experts.count, len(linears) * rows, columns)
            dtype = F32 if len(types) > 1 else types.pop()
            whole = Stored(dtype, shape, partial(_read_stack, pieces, shape, dtype))
            if tensors.setdefault(f"{module}.{stack}_proj", whole) is not whole:
                raise ModelError(f"{module} is stored both stacked and one expert at a time")
    return tensors


def _take(tensors: dict[str, Stored], name: str, shape: Shape) -> Stored:
    if name not in tensors:
        raise ModelError(f"the model lacks the tensor {name}")
    if (stored := tensors.pop(name)).shape != shape:
        raise ModelError(f"{name} has shape {stored.shape}, but the model's settings call for {shape}")
    if stored.dtype not in FLOATS:
        raise ModelError(f"{name} has the tensor type {stored.dtype}, not {', '.join(FLOATS)}")
    return stored


def _read_stack(pieces: Sequence[Stored], shape: Shape, dtype: DType) -> Array:
    """One piece is mapped at a time, as each mapping takes a file descriptor."""
    values = np.empty((len(pieces), *pieces[0].shape), dtype.numpy)
    for place, piece in zip(values, pieces, strict=True):
        place[...] = piece.read()
    return values.reshape(shape)
