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


def memory_per_token(bench: Bench) -> Iterator[Row]:
    """That of a LoRA step with every saving."""
    on_device, on_host = pkgutil.resolve_name(f"{_TOOLS}.long_contexts").per_token()
    title = "Llama 8B Q4_0, LoRA on 16,384 to 65,536 tokens"
    yield Row(f"{title}: device memory a token", {"vulkan": on_device}, "MiB", most={"vulkan": 0.2})
    yield Row(f"{title}: host memory a token", {"vulkan": on_host}, "MiB")
