"""What a layer computes with: its weights, the adapter on them, and its constants."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import shadegrad as sg
from shadegrad.models.adapters.lora import Lora

Constant = tuple[float, ...]
WEIGHT_SCALE = ".weight_scale"
"""After a part's name: a factor of its quantised weight, or one for each expert, as NVFP4 files have."""


@dataclass(frozen=True, eq=False)
class Parameters:
    """Inside a block, names lack their `blk.N.`."""

    weights: Mapping[str, sg.Tensor]
    constants: Mapping[Constant, sg.Tensor]
    """What the mixers listed, on the device."""
    norm_eps: float
    adapter: Lora | None
    prefix: str = ""

    def of_block(self, index: int) -> "Parameters":
        return replace(self, prefix=f"blk.{index}.")

    def __getitem__(self, name: str) -> sg.Tensor:
        """By a whole name, such as `attn_sinks.weight`."""
        return self.weights[self.prefix + name]

    def project(self, part: str, x: sg.Tensor) -> sg.Tensor:
        """With the part's bias and its adapter, where it has them."""
        name = self.prefix + part
        weight, bias = self.weights[name + ".weight"], self.weights.get(name + ".bias")
        if (scale := self.weights.get(name + WEIGHT_SCALE)) is None:
            base = sg.linear(x, weight, bias)
        else:
            base = sg.linear(x, weight) * scale
            base = base if bias is None else base + bias
        return self.adapter.apply(name, x, base) if self.adapter else base

    def project_rows(self, part: str, x: sg.Tensor, rows: slice) -> sg.Tensor:
        """Only some outputs of a part that has no bias."""
        name = self.prefix + part
        base = sg.linear(x, self.weights[name + ".weight"][rows])
        return self.adapter.apply(name, x, base, rows=rows) if self.adapter else base

    def project_experts(self, part: str, x: sg.Tensor, ids: sg.Tensor) -> sg.Tensor:
        """The same through the experts that `ids` picks, with `x` as `sg.linear_id` takes it."""
        name = self.prefix + part
        result, bias = sg.linear_id(x, self.weights[name + ".weight"], ids), self.weights.get(name + ".bias")
        if (scales := self.weights.get(name + WEIGHT_SCALE)) is not None:
            result = result * sg.embedding(ids, scales[:, None])
        result = self.adapter.apply(name, x, result, ids) if self.adapter else result
        return result if bias is None else sg.add_id(result, bias, ids)

    def norm(self, part: str | None, x: sg.Tensor) -> sg.Tensor:
        """An RMS norm over the last axis. With None it has no weight."""
        return sg.rms_norm(x, None if part is None else self[part + ".weight"], eps=self.norm_eps)
