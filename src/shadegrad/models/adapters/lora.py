"""Low-rank adapters: their matrices on the host, and on a device."""

import math
from collections.abc import Mapping
from copy import copy
from typing import NamedTuple, TypeVar

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import Array

Values = TypeVar("Values", Array, sg.Tensor)
EMBEDDING, HEAD = "token_embd", "output"
"""Both have a row of b for each token. Each changes only its own use of a matrix that the two share."""


class LoraWeights(NamedTuple):
    """A projection gains alpha / rank * b @ a. Rows are in GGUF's order."""

    alpha: float
    matrices: Mapping[str, tuple[Array, Array]]
    """By a name like `blk.0.attn_q`: a [rank, in] and b [out, rank] in f32, after any axis of experts."""

    def flat(self) -> Array:
        return np.concatenate(
            [each.reshape(-1) for _, pair in sorted(self.matrices.items()) for each in pair]
        )


class Lora:
    """All matrices are views of one tensor, which an optimiser steps in one dispatch."""

    def __init__(self, weights: LoraWeights, device: sg.Device, trainable: bool = False) -> None:
        self.alpha = weights.alpha
        self._shapes = {name: (a.shape, b.shape) for name, (a, b) in sorted(weights.matrices.items())}
        self.parameters = sg.tensor(weights.flat(), "f32", device, requires_grad=trainable)
        self._matrices = self._split(self.parameters)

    def tracked(self) -> "Lora":
        """The same values, in the same memory, as a leaf that has a gradient."""
        twin = copy(self)
        twin.parameters = self.parameters.detach().requires_grad_()
        twin._matrices = twin._split(twin.parameters)
        return twin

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

    def apply(
        self,
        name: str,
        x: sg.Tensor,
        base: sg.Tensor,
        ids: sg.Tensor | None = None,
        rows: slice | None = None,
    ) -> sg.Tensor:
        """The result of a projection, given the frozen weight's. `ids` picks experts, and `rows` outputs."""
        if name not in self._matrices:
            return base
        a, b = self._matrices[name]
        b = b if rows is None else b[rows]

        def project(values: sg.Tensor, matrix: sg.Tensor) -> sg.Tensor:
            return sg.linear(values, matrix) if ids is None else sg.linear_id(values, matrix, ids)

        result: sg.Tensor = base + project(project(x, a) * (self.alpha / b.shape[-1]), b)
        return result

    def embed(self, tokens: sg.Tensor, base: sg.Tensor) -> sg.Tensor:
        """The tokens' embeddings, given the frozen table's."""
        if EMBEDDING not in self._matrices:
            return base
        a, b = self._matrices[EMBEDDING]
        rows = sg.embedding(tokens, b) * (self.alpha / b.shape[-1])
        result: sg.Tensor = base + sg.linear(rows, a.transpose(0, 1))
        return result

    def head_term(self, hidden: sg.Tensor) -> tuple[sg.Tensor, sg.Tensor] | None:
        """The `low_rank` of the fused loss, if the head is adapted."""
        if HEAD not in self._matrices:
            return None
        a, b = self._matrices[HEAD]
        return sg.linear(hidden, a) * (self.alpha / b.shape[-1]), b
