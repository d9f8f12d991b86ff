"""Fine-tunes models with LoRA. It needs the `models` extra; docs/finetuning.md is the guide."""

from shadegrad.core.extras import needs

with needs("models", "fine-tuning"):
    from shadegrad.train.finetuning import Result, finetune

__all__ = ["Result", "finetune"]
