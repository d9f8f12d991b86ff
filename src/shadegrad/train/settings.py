"""The options of a fine-tuning run, and its learning rates."""

import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.ops import checks
from shadegrad.runtime.settings import PRECISIONS
from shadegrad.train.figures import check_own_names
from shadegrad.train.objectives import LOSSES, Objective
from shadegrad.train.readers.columns import Columns, checked_columns
from shadegrad.train.rows.batches import Order

SCHEDULERS = ("constant", "cosine", "linear")
RECOMPUTE = ("auto", "on", "off")
MAX_CONTEXT = 1 << 20
MAX_BATCH = 1 << 16


def _as_json_object(options: object) -> dict[str, Any] | None:
    """As a checkpoint will give it back, so that the two compare equal."""
    if options is None:
        return None
    if isinstance(options, Mapping) and all(isinstance(name, str) for name in options):
        with suppress(TypeError, ValueError, RecursionError):
            return json.loads(json.dumps(dict(options), allow_nan=False)) or None
    raise ArgumentTypeError(
        f"template_options is {reprlib.repr(options)}; give a dict of JSON values, "
        "such as {'enable_thinking': False}"
    )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each is a flag of `shadegrad finetune`, which docs/finetuning.md explains."""

    lora_rank: int = 8
    lora_alpha: float = 16.0
    lora_modules: str | Sequence[str] = "attn_q,attn_k,attn_v,attn_o"
    lora_seed: int = 0
    num_epochs: int = 1
    max_steps: int | None = None
    """It overrules `num_epochs`."""
    loss: str | Objective = "sft"
    dpo_beta: float = 0.1
    learning_rate: float = 2e-4
    weight_decay: float = 0.01
    lr_scheduler: str = "constant"
    lr_min: float = 0.0
    warmup_ratio: float = 0.0
    warmup_steps: int = 0
    max_grad_norm: float = 1.0
    assistant_loss_only: bool = False
    template_options: Mapping[str, Any] | None = None
    columns: Columns = None
    context: int | None = None
    """None makes rows long enough for the data."""
    batch: int = 1
    micro_batch: int = 1
    batches: Order | None = None
    """In Python only."""
    val_split: float = 0.05
    eval_steps: int | None = None
    """None evaluates after each epoch."""
    precision: str = "fast"
    recompute: str = "auto"
    checkpoint_save_steps: int = 100

    def __post_init__(self) -> None:
        for name, low, high in (
            ("lora_rank", 1, 1024),
            ("lora_seed", 0, 2**64 - 1),
            ("num_epochs", 1, 10**6),
            ("warmup_steps", 0, 10**9),
            ("batch", 1, MAX_BATCH),
            ("micro_batch", 1, MAX_BATCH),
            ("checkpoint_save_steps", 0, 10**9),
        ):
            object.__setattr__(self, name, checks.whole(name, getattr(self, name), low, high))
        for name, least, most in (
            ("lora_alpha", 1e-6, 1e6),
            ("learning_rate", 0, 1e6),
            ("weight_decay", 0, 1e3),
            ("lr_min", 0, self.learning_rate),
            ("warmup_ratio", 0, 1),
            ("max_grad_norm", 1e-9, 1e30),
            ("val_split", 0, 0.5),
            ("dpo_beta", 1e-6, 1e3),
        ):
            object.__setattr__(self, name, checks.number(name, getattr(self, name), least, most))
        for name, low, high in (
            ("context", 2, MAX_CONTEXT),
            ("max_steps", 1, 10**9),
            ("eval_steps", 1, 10**9),
        ):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checks.whole(name, getattr(self, name), low, high))
        object.__setattr__(self, "template_options", _as_json_object(self.template_options))
        object.__setattr__(self, "columns", checked_columns(self.columns))
        checks.flag("assistant_loss_only", self.assistant_loss_only)
        if callable(self.loss):
            object.__setattr__(self, "loss", Objective(self.loss))
        if isinstance(self.loss, Objective):
            check_own_names(self.loss.figures)
        else:
            checks.one_of("loss", self.loss, LOSSES)
        checks.one_of("lr_scheduler", self.lr_scheduler, SCHEDULERS)
        checks.one_of("precision", self.precision, PRECISIONS)
        checks.one_of("recompute", self.recompute, RECOMPUTE)
        if self.micro_batch > self.batch:
            raise ArgumentError(
                f"micro_batch is {self.micro_batch}, more than the batch of {self.batch}; raise batch too"
            )
        if self.warmup_ratio and self.warmup_steps:
            raise ArgumentError("warmup_ratio and warmup_steps are both set; give one")

    @property
    def modules(self) -> list[str]:
        listed = self.lora_modules if isinstance(self.lora_modules, str) else ",".join(self.lora_modules)
        return sorted(set(listed.lower().replace(",", " ").split()))

    def defining(self) -> dict[str, Any]:
        """What a resumed run must share. Those not in use are left out, as older checkpoints lack them."""
        # The columns show in the rows' digest, and `Identity` names the batches.
        free = ["recompute", "checkpoint_save_steps", "eval_steps", "columns", "batches"]
        free.append("max_steps" if self.max_steps is None else "num_epochs")
        if self.lr_scheduler == "constant" and not self.warmup_ratio:
            # No rate depends on the run's length, so it may be extended.
            free += ["num_epochs", "max_steps"]
        if self.loss == "sft":
            free.append("loss")
        if self.loss != "dpo":
            free.append("dpo_beta")
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in free}
        if isinstance(self.loss, Objective):
            values["loss"] = self.loss.name
        return values | {"lora_modules": ",".join(self.modules)}

    def rate(self, step: int, steps: int) -> float:
        """For a step counted from 0."""
        warmup = self.warmup_steps or math.ceil(self.warmup_ratio * steps)
        if step < warmup:
            return self.learning_rate * (step + 1) / warmup
        done = (step - warmup) / (steps - warmup)
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr_min + (self.learning_rate - self.lr_min) * left[self.lr_scheduler]
