"""What the decoder needs to know of a model, whichever file it came from."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from shadegrad.core.view import Shape
from shadegrad.models.layers.block import Block, BlockInputs


@dataclass(frozen=True, kw_only=True)
class Description:
    architecture: str
    """As GGUF names it."""
    vocabulary: int
    width: int
    context: int
    """The length that it was trained for."""
    norm_eps: float
    blocks: tuple[Block, ...]
    block_inputs: BlockInputs | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    short_context: int | None = None
    """With LongRoPE, a longer text is computed differently from its first token on."""

    def shapes(self, tied: bool) -> dict[str, Shape]:
        """All of its tensors. A `tied` model has no head apart from the embedding."""
        shapes: dict[str, Shape] = {"token_embd.weight": (self.vocabulary, self.width)}
        if self.block_inputs:
            shapes |= self.block_inputs.shapes(self.vocabulary, self.width)
        for index, block in enumerate(self.blocks):
            shapes |= {f"blk.{index}.{name}": shape for name, shape in block.shapes(self.width).items()}
        shapes["output_norm.weight"] = (self.width,)
        return shapes if tied else shapes | {"output.weight": (self.vocabulary, self.width)}

    def is_long(self, tokens: int) -> bool:
        return self.short_context is not None and tokens > self.short_context


def settings(described: Any, path: str = "") -> dict[str, Any]:
    """What differs from its default in a description or a part of one, by paths such as `mixer.window`.

    Numbers are rounded to f32: GGUF holds them so, and the last bits of a float64 power differ by machine.
    """
    if is_dataclass(described):
        parts = {
            x.name: value for x in fields(described) if (value := getattr(described, x.name)) != x.default
        }
    elif isinstance(described, tuple) and any(map(is_dataclass, described)):
        parts = {str(index): each for index, each in enumerate(described)}
    else:
        return {path: _rounded(described)}
    found: dict[str, Any] = {}
    for name, part in parts.items():
        found |= settings(part, f"{path}.{name}" if path else name) or {f"{path}.{name}": {}}
    return found


def _rounded(value: Any) -> Any:
    if isinstance(value, tuple | frozenset):
        return [_rounded(each) for each in (value if isinstance(value, tuple) else sorted(value))]
    return float(np.float32(value)) if isinstance(value, float) else value
