"""Train a LoRA adapter for a model, whose own weights stay as they are stored."""

import argparse
import importlib

from shadegrad.cli import flag_tables
from shadegrad.core.errors import OutOfMemoryError

_GROUPS = {
    "the adapter": (
        ("--lora-rank", "N", "the inner size of its matrices (default: 8)"),
        ("--lora-alpha", "X", "it is scaled by alpha / rank (default: 16)"),
        (
            "--lora-modules",
            "LIST",
            "attn_q,attn_k,attn_v,attn_o (the default), ffn_gate, ffn_up, ffn_down, all (those of the "
            "layers), output (the head, which lets a base model learn to stop) and token_embd",
        ),
        ("--lora", "FILE", "go on from this adapter: a GGUF file, a PEFT folder or a checkpoint"),
        ("--lora-seed", "N", "for its start and the order of the data (default: 0)"),
    ),
    "the data": (
        ("--assistant-loss-only", None, "learn only what the assistant says"),
        *flag_tables.READING,
        ("--num-epochs", "N", "passes over it (default: 1)"),
        ("--max-steps", "N", "the run's length in steps, in place of --num-epochs"),
        ("-c --context", "N", "tokens in a row (default: enough for the data)"),
        ("-b --batch", "N", "rows in a step, on each rank under torchrun (default: 1)"),
        *flag_tables.COMPUTING,
        ("--recompute", "WHEN", "auto (the default) saves as much memory as a step needs to fit; on or off"),
    ),
    "the held-out loss": (
        ("--val-file", "DATA", "data to measure it on, in place of --val-split; repeat it for more"),
        ("--val-split", "X", "the share of the examples that is held out (default: 0.05)"),
        ("--eval-steps", "N", "steps between measurements (default: an epoch)"),
    ),
    "the optimiser": (
        ("--loss", "NAME", "sft (the default) learns the text, and dpo the preference of chosen to rejected"),
        ("--dpo-beta", "X", "higher keeps dpo closer to the base model (default: 0.1)"),
        ("--learning-rate", "X", "at its peak (default: 2e-4)"),
        ("--weight-decay", "X", "as AdamW has it (default: 0.01)"),
        ("--lr-scheduler", "NAME", "constant (the default), cosine or linear"),
        ("--lr-min", "X", "where cosine and linear end (default: 0)"),
        ("--warmup-ratio", "X", "the share of the steps in which the rate rises (default: 0)"),
        ("--warmup-steps", "N", "the same as a count (default: 0)"),
        ("--max-grad-norm", "X", "gradients are clipped to this (default: 1)"),
    ),
    "checkpoints": (
        (
            "--checkpoint-save-steps",
            "N",
            "steps between them; also every ten minutes and on Ctrl-C (default: 100)",
        ),
        ("--checkpoint-save-dir", "DIR", "(default: NAME-checkpoints beside the adapter)"),
        ("--resume-from", "PATH", "a checkpoint, or a folder of them"),
        ("--auto-resume", None, "go on from the latest checkpoint, if any"),
    ),
}


def configure(parser: argparse.ArgumentParser) -> None:
    flag_tables.add_model_and_data(parser)
    parser.add_argument(
        "--output-adapter",
        metavar="FILE.gguf",
        help="a PEFT folder goes beside it; only --dry-run needs none",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="show the examples, steps and memory of the run, and stop"
    )
    flag_tables.add_groups(parser, _GROUPS)


def run(arguments: argparse.Namespace) -> bool:
    given = flag_tables.keywords(arguments)
    result = importlib.import_module("shadegrad.train").finetune(**given)
    if arguments.dry_run:
        if not result.rank:
            print(result, flush=True)
        if not result.fits:
            raise OutOfMemoryError(result.problem if result.rank else "the run does not fit; see the report")
    return True
