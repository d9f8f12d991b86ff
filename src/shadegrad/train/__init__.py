"""Fine-tunes models with LoRA. It needs the `models` extra; docs/finetuning.md is the guide."""

from shadegrad.train.finetuning import Result, finetune
from shadegrad.train.settings import Settings

__all__ = ["Result", "Settings", "finetune"]
