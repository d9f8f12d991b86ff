"""Fine-tunes models with LoRA. It needs the `models` extra; docs/finetuning.md is the guide."""

from shadegrad.core.extras import needs

with needs("models", "fine-tuning"):
    from shadegrad.train.batch import Batch
    from shadegrad.train.dry_run.preview import Preview
    from shadegrad.train.evaluation import Evaluation, evaluate
    from shadegrad.train.figures import StepFigures
    from shadegrad.train.finetuning import Result, finetune
    from shadegrad.train.objectives import Objective

__all__ = ["Batch", "Evaluation", "Objective", "Preview", "Result", "StepFigures", "evaluate", "finetune"]
