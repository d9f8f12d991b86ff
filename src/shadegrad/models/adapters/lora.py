"""Low-rank adapters: their matrices on the host, and on a device."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError
from shadegrad.core.view import Shape
from shadegrad.models.families.names import part_of, split_name
from shadegrad.models.formats.tensors import Tensors

Values = TypeVar("Values", Array, sg.Tensor)

MODULES = {
    "attn_q": ("attn_q", "attn_qkv"),
    "attn_k": ("attn_k", "attn_qkv"),
    "attn_v": ("attn_v", "attn_qkv"),
    "attn_o": ("attn_output", "ssm_out"),
    "ffn_gate": ("ffn_gate", "ffn_gate_exps", "ffn_gate_shexp"),
    "ffn_up": ("ffn_up", "ffn_up_exps", "ffn_up_shexp"),
    "ffn_down": ("ffn_down", "ffn_down_exps", "ffn_down_shexp"),
}
"""What users call a module, and the projections of a layer that it stands for."""


def is_projection(name: str, shape: Shape) -> bool:
    """Whether a tensor can have an adapter."""
    index, part, ending = split_name(name)
    return index is not None and ending == ".weight" and len(shape) > 1 and part != "ssm_conv1d"


class LoraWeights(NamedTuple):
    """A projection gains alpha / rank * b @ a. Rows are in GGUF's order."""

    alpha: float
    matrices: Mapping[str, tuple[Array, Array]]
    """By a name like `blk.0.attn_q`: a [rank, in] and b [out, rank] in f32, after any axis of experts."""

    def flat(self) -> Array:
        return np.concatenate(
            [each.reshape(-1) for _, pair in sorted(self.matrices.items()) for each in pair]
        )


def initial_weights(
    tensors: Tensors, modules: Sequence[str], rank: int, alpha: float, seed: int
) -> LoraWeights:
    """As PEFT starts them: `a` uniform within 1 / sqrt(in), and `b` zero, so that the model is unchanged."""
    if unknown := [module for module in modules or [""] if module not in (*MODULES, "all")]:
        raise ArgumentError(f"lora_modules has {unknown[0]!r}; use {', '.join(MODULES)} or all")
    chosen = {part for module in modules for part in MODULES.get(module, ())}
    if "all" in modules:
        chosen = set(map(part_of, tensors)) - {"ffn_gate_inp"}
    rng, matrices = np.random.default_rng(seed), {}
    for name in sorted(tensors):
        if is_projection(name, tensors[name].shape) and part_of(name) in chosen:
            *experts, rows, cols = tensors[name].shape
            a = rng.uniform(-(cols**-0.5), cols**-0.5, (*experts, rank, cols)).astype(np.float32)
            matrices[name.removesuffix(".weight")] = a, np.zeros((*experts, rows, rank), np.float32)
    return LoraWeights(alpha, matrices)


class Lora:
    """All matrices are views of one tensor, which an optimiser steps in one dispatch."""

    def __init__(self, weights: LoraWeights, device: sg.Device, trainable: bool = False) -> None:
        self.alpha = weights.alpha
        self._shapes = {name: (a.shape, b.shape) for name, (a, b) in sorted(weights.matrices.items())}
        self.parameters = sg.tensor(weights.flat(), "f32", device, requires_grad=trainable)
        self._matrices = self._split(self.parameters)

    def _split(self, flat: Values) -> dict[str, tuple[Values, Values]]:
        matrices, at = {}, 0
        for name, (a, b) in self._shapes.items():
            middle = at + math.prod(a)
            end = middle + math.prod(b)
            matrices[name], at = (flat[at:middle].reshape(a), flat[middle:end].reshape(b)), end
        return matrices

    def weights(self, flat: Array | None = None) -> LoraWeights:
        """Its own values, or those of an array like `parameters`."""
        return LoraWeights(self.alpha, self._split(self.parameters.numpy() if flat is None else flat))

    def apply(self, name: str, x: sg.Tensor, base: sg.Tensor, ids: sg.Tensor | None = None) -> sg.Tensor:
        """The result of a projection, given the frozen weight's. `ids` picks experts."""
        if name not in self._matrices:
            return base
        a, b = self._matrices[name]

        def project(values: sg.Tensor, matrix: sg.Tensor) -> sg.Tensor:
            return sg.linear(values, matrix) if ids is None else sg.linear_id(values, matrix, ids)

        result: sg.Tensor = base + project(project(x, a) * (self.alpha / b.shape[-1]), b)
        return result
