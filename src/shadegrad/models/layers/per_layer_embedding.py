"""Per-layer embeddings: each block gets a few more numbers for each token, from a second table."""

import math
from dataclasses import dataclass

import shadegrad as sg
from shadegrad.core.view import Shape
from shadegrad.models.layers.block import BlockInputs
from shadegrad.models.layers.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(BlockInputs):
    """A row of the table holds every block's part. A projection of the token's usual embedding is added."""

    blocks: int
    size: int

    def shapes(self, vocabulary: int, width: int) -> dict[str, Shape]:
        return {
            "per_layer_token_embd.weight": (vocabulary, self.blocks * self.size),
            "per_layer_model_proj.weight": (self.blocks * self.size, width),
            "per_layer_proj_norm.weight": (self.size,),
        }

    def __call__(
        self, parameters: Parameters, tokens: sg.Tensor, embedded: sg.Tensor, blocks: slice
    ) -> sg.Tensor:
        first, end, _ = blocks.indices(self.blocks)
        own, shape = slice(first * self.size, end * self.size), (*tokens.shape, end - first, self.size)
        looked_up = sg.embedding(tokens, parameters["per_layer_token_embd.weight"][:, own])
        projected = parameters.project_rows("per_layer_model_proj", embedded, own)
        # Dividing a norm's input by the root of the width is the same as multiplying its eps by the width.
        eps = parameters.norm_eps * embedded.shape[-1]
        projected = sg.rms_norm(projected.reshape(shape), parameters["per_layer_proj_norm.weight"], eps=eps)
        inputs: sg.Tensor = (projected + looked_up.reshape(shape) * math.sqrt(self.size)) * math.sqrt(0.5)
        return inputs
