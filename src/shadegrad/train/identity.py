"""What makes a run the same run: its settings, the seed among them, and digests of its inputs.

Checkpoints store these, so a change to a digest needs a new version of their format.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import TrainingError
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.description import Description, settings
from shadegrad.models.formats.checkpoint_file import VERSION, digest
from shadegrad.models.sources.opening import Source
from shadegrad.train.rows.batches import Batches
from shadegrad.train.settings import Settings

_FIRST_OF_MODEL = {"architecture", "vocabulary", "width", "context", "norm_eps", "blocks"}
_FIRST_OF_MODEL |= {"embedding_scale", "logit_softcap"}
_FIRST_BY_BLOCK = {"mixer.window", "mixer.rope.gain", "mixer.rope.frequencies"}
_FIRST_OF_ALL_BLOCKS = {
    *(f"mixer.{each}" for each in ("heads", "kv_heads", "head_size", "scale", "rope.interleaved")),
    *(f"feed_forward.{each}" for each in ("activation", "activation_limit", "used")),
    # These show in the names and shapes of the weights.
    *("biases", "post_norms", "mixer.qk_norm", "mixer.sinks", "feed_forward.hidden", "feed_forward.count"),
}
"""The settings that there were when checkpoints first recorded a model's configuration."""
_UNRECORDED = {"loss": "sft", "batches": None, "max_steps": None}
"""What a run's facts mean by leaving these out."""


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
    reads_weights: bool = True
    """Otherwise the model's weights are not compared, which spares reading them all."""

    @cached_property
    def batches(self) -> Batches:
        return Batches(self.rows, self.settings.batch, self.settings.lora_seed, self.settings.batches)

    def steps(self, done: int = 0) -> int:
        """The run's length. `done` is the step of a checkpoint that it goes on from."""
        total = self.settings.max_steps or self.batches.per_epoch * self.settings.num_epochs
        if done > total:
            length = "max_steps" if self.settings.max_steps else "num_epochs"
            raise TrainingError(f"the checkpoint is at step {done}, past this run's {total}; raise {length}")
        return total

    @cached_property
    def facts(self) -> dict[str, Any]:
        """As a checkpoint records them."""
        return self.settings.defining() | {
            **({"batches": self.batches.name} if self.batches.name else {}),
            "quantize": self.quantize,
            "model_digest": _weights_digest(self.source) if self.reads_weights else None,
            "model_configuration_digest": configuration_digest(self.source.description),
            "data_digest": data_digest(self.rows, self.held_out),
            "starting_adapter_digest": adapter_digest(self.start) if self.start_was_given else None,
        }

    @cached_property
    def _version_1_facts(self) -> dict[str, Any]:
        start = digest({"weights": self.start.flat()}) if self.start_was_given else None
        return self.facts | {
            "model_digest": _sampled_digest(self.source, self.quantize) if self.reads_weights else None,
            "starting_adapter_digest": start,
        }

    def facts_in(self, version: int) -> dict[str, Any]:
        """What to compare a checkpoint of that format version with."""
        return self.facts if version == VERSION else self._version_1_facts


def differences(expected: Mapping[str, Any], facts: Mapping[str, Any], word: str) -> str:
    expected, facts = {**_UNRECORDED, **expected}, {**_UNRECORDED, **facts}
    # A later release may add settings, of which an earlier run's record says nothing.
    return ", ".join(
        f"another {name.removesuffix('_digest').replace('_', ' ')}"
        if name.endswith("_digest")
        else f"{name} {value} ({word} {facts.get(name)})"
        for name, value in expected.items()
        if facts.get(name) != value and (name != "model_digest" or facts.get(name) is not None)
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
    """Of every setting. A model with only the first settings keeps the digest that its checkpoints hold."""
    own, blocks = settings(replace(model, blocks=())), [settings(each) for each in model.blocks]
    first, *others = ({key: each[key] for key in each.keys() - _FIRST_BY_BLOCK} for each in blocks)
    if own.keys() - _FIRST_OF_MODEL or first.keys() - _FIRST_OF_ALL_BLOCKS or any(x != first for x in others):
        return json_digest([own, blocks])
    heads = [first[f"mixer.{each}"] for each in ("heads", "kv_heads", "head_size")]
    return json_digest(
        [
            [
                model.architecture,
                first.get("feed_forward.activation", "swiglu"),
                first.get("mixer.rope.interleaved", False),
            ],
            [model.vocabulary, model.width, *heads],
            [model.context, first.get("feed_forward.used", 0)],
            [own["norm_eps"], first["mixer.scale"], own.get("embedding_scale", 1.0)],
            [first.get("feed_forward.activation_limit", 7.0), own.get("logit_softcap", 0.0)],
            [
                [
                    "window" if "mixer.window" in each else "causal",
                    each.get("mixer.window", 0),
                    [each.get("mixer.rope.gain", 1.0), *each["mixer.rope.frequencies"]],
                ]
                for each in blocks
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
