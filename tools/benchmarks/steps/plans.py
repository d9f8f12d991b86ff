"""Figures that are read off plans under a GPU's profile, so they are the same on every machine."""

import pkgutil
from collections.abc import Iterator

from ..bench import Bench
from ..results import Row

_TOOLS = __package__.rpartition(".")[0]


def layer_counts(bench: Bench) -> Iterator[Row]:
    # Only these steps need shadegrad in this process.
    counts = pkgutil.resolve_name(f"{_TOOLS}.counts")
    for title, (step, model, most) in counts.CASES.items():
        fused, unfused = (counts.per_layer(step, model, limits) for limits in (counts.NVIDIA, counts.UNFUSED))
        for field, unit, scale in (("dispatches", "", 1), ("barriers", "", 1), ("moved", "GB", 1e-9)):
            if bound := getattr(most, field):
                values = {"vulkan": getattr(fused, field), "without fusion": getattr(unfused, field)}
                scaled = {name: value * scale for name, value in values.items()}
                yield Row(f"{title}: {field}", scaled, unit, most={"vulkan": bound * scale})
