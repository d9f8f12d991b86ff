"""What makes a run the same run: its settings, the seed among them, and digests of its inputs.

Checkpoints store these, so a change to a digest needs a new version of their format.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.decoder_description import Description
from shadegrad.models.formats.checkpoint_file import VERSION, digest
from shadegrad.models.sources.opening import Source
from shadegrad.train.settings import Settings


@dataclass(frozen=True, eq=False)
class Identity:
    settings: Settings
    source: Source
    quantize: str | None
    rows: Array
    held_out: Array
    start: LoraWeights
    start_was_given: bool
    """Otherwise the starting weights follow from the settings."""

    @cached_property
    def facts(self) -> dict[str, Any]:
        """As a checkpoint records them."""
        return self.settings.defining() | {
            "quantize": self.quantize,
            "model_digest": _weights_digest(self.source),
            "model_configuration_digest": configuration_digest(self.source.description),
            "data_digest": data_digest(self.rows, self.held_out),
            "starting_adapter_digest": adapter_digest(self.start) if self.start_was_given else None,
        }

    @cached_property
    def _version_1_facts(self) -> dict[str, Any]:
        start = digest({"weights": self.start.flat()}) if self.start_was_given else None
        return self.facts | {
            "model_digest": _sampled_digest(self.source, self.quantize),
            "starting_adapter_digest": start,
        }

    def facts_in(self, version: int) -> dict[str, Any]:
        """What to compare a checkpoint of that format version with."""
        return self.facts if version == VERSION else self._version_1_facts


def differences(expected: Mapping[str, Any], facts: Mapping[str, Any], word: str) -> str:
    # A later release may add settings, of which an earlier run's record says nothing.
    return ", ".join(
        f"another {name.removesuffix('_digest').replace('_', ' ')}"
        if name.endswith("_digest")
        else f"{name} {value} ({word} {facts.get(name)})"
        for name, value in expected.items()
        if facts.get(name) != value
    )


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def data_digest(rows: Array, held_out: Array) -> str:
    return digest({"rows": rows, "held_out": held_out})


def adapter_digest(weights: LoraWeights) -> str:
    """Alpha counts in f32, as a GGUF file holds it."""
    matrices = {
        f"{name}.{side}": values
        for name, pair in weights.matrices.items()
        for side, values in zip("ab", pair, strict=True)
    }
    return digest(matrices | {"alpha": np.array(weights.alpha, np.float32)})


def _weights_digest(source: Source) -> str:
    """Of every value. One tensor at a time is mapped into memory."""
    return json_digest(
        {name: digest({str(each.dtype): each.read()}) for name, each in source.tensors.items()}
    )


def configuration_digest(model: Description) -> str:
    """Of a fixed list of values, so that a change to `Description` does not change it.

    A setting that is added later goes at the end, and only for models that could not be run without it.
    Numbers count in f32, as the last bits of a float64 power differ between machines.
    """

    def f32(*numbers: float) -> list[float]:
        return [float(np.float32(each)) for each in numbers]

    return json_digest(
        [
            [model.architecture, model.activation, model.interleaved],
            [model.vocabulary, model.width, model.heads, model.kv_heads, model.head_size],
            [model.context, model.experts_used],
            f32(model.norm_eps, model.attention_scale, model.embedding_scale),
            f32(model.activation_limit, model.logit_softcap or 0),
            [
                ["window" if x.window else "causal", x.window or 0, f32(x.rope.gain, *x.rope.frequencies)]
                for x in model.layers
            ],
        ]
    )


def _sampled_digest(source: Source, quantize: str | None) -> str:
    """Of each tensor's type and shape, and of its first eight rows unless it holds experts."""
    samples = {}
    for name, each in source.tensors.items():
        values = each.read()[:8].copy() if len(each.shape) < 3 else np.empty(0)
        samples[f"{name} {each.dtype} {each.shape} {quantize or ''}"] = values
    return digest(samples)
