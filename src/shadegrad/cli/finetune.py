"""Train a LoRA adapter for a model, whose own weights stay as they are stored."""

import argparse
import importlib
from collections.abc import Callable

from shadegrad.cli import model_options
from shadegrad.core.errors import OutOfMemoryError

_GROUPS = {
    "the adapter": (
        ("--lora-rank", "N", "the inner size of its matrices (default: 8)"),
        ("--lora-alpha", "X", "it is scaled by alpha / rank (default: 16)"),
        (
            "--lora-modules",
            "LIST",
            "attn_q,attn_k,attn_v,attn_o (the default), ffn_gate, ffn_up, ffn_down, all",
        ),
        ("--lora", "FILE", "go on from this adapter: a GGUF file, a PEFT folder or a checkpoint"),
        ("--lora-seed", "N", "for its start and the order of the data (default: 0)"),
    ),
    "the data": (
        ("--assistant-loss-only", None, "learn only what the assistant says"),
        ("--chat-template", "FILE", "a Jinja file to use in place of the model's template"),
        ("--template-options", "JSON", 'variables for the template, such as {"enable_thinking": false}'),
        ("--columns", "LIST", "the column that holds each field, as in prompt=Title,completion=Body"),
        ("--num-epochs", "N", "passes over it (default: 1)"),
        ("--max-steps", "N", "the run's length in steps, in place of --num-epochs"),
        ("-c --context", "N", "tokens in a row (default: enough for the data)"),
        ("-b --batch", "N", "rows in a step, on each rank under torchrun (default: 1)"),
        ("--micro-batch", "N", "rows that go through the model together (default: 1)"),
        ("--precision", "MODE", "fast (the default) lets kernels round activations, and exact does not"),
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
_TYPES: dict[str, Callable[[str], object]] = {"N": int, "X": float, "JSON": model_options.json_object}


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_all(parser)
    parser.add_argument(
        "-f",
        "--data",
        metavar="DATA",
        action="append",
        required=True,
        help="text, JSON, JSON Lines, CSV, TSV, Parquet or a folder; repeat it for more",
    )
    parser.add_argument(
        "--output-adapter",
        metavar="FILE.gguf",
        help="a PEFT folder goes beside it; only --dry-run needs none",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="show the examples, steps and memory of the run, and stop"
    )
    for title, options in _GROUPS.items():
        group = parser.add_argument_group(title)
        for flags, value, meaning in options:
            if value is None:
                group.add_argument(flags, action="store_true", help=meaning)
            elif value == "DATA":
                group.add_argument(flags, action="append", metavar=value, help=meaning)
            else:
                group.add_argument(*flags.split(), type=_TYPES.get(value, str), metavar=value, help=meaning)


def run(arguments: argparse.Namespace) -> bool:
    given = {name: value for name, value in vars(arguments).items() if value is not None and name != "run"}
    result = importlib.import_module("shadegrad.train").finetune(**given)
    if arguments.dry_run:
        if not result.rank:
            print(result, flush=True)
        if not result.fits:
            raise OutOfMemoryError(result.problem if result.rank else "the run does not fit; see the report")
    return True
