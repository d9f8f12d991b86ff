"""Train a LoRA adapter for a model, whose own weights stay as they are stored."""

import argparse

from shadegrad.cli import extras

_OPTIONS = (
    ("--lora-rank", int, "(default: 8)"),
    ("--lora-alpha", float, "the adapter is scaled by alpha / rank (default: 16)"),
    (
        "--lora-modules",
        str,
        "of attn_q,attn_k,attn_v,attn_o (the default), ffn_gate, ffn_up, ffn_down and all",
    ),
    ("--lora", str, "go on from this adapter, a GGUF file or a PEFT folder"),
    ("--lora-seed", int, "for the adapter's start and the order of the data (default: 0)"),
    ("--num-epochs", int, "(default: 1)"),
    ("--learning-rate", float, "(default: 2e-4)"),
    ("--weight-decay", float, "(default: 0.01)"),
    ("--lr-scheduler", str, "constant (the default), cosine or linear"),
    ("--lr-min", float, "where cosine and linear end (default: 0)"),
    ("--warmup-ratio", float, "the share of the steps in which the rate rises (default: 0)"),
    ("--warmup-steps", int, "the same as a count (default: 0)"),
    ("--max-grad-norm", float, "gradients are clipped to this (default: 1)"),
    ("--chat-template", str, "a Jinja file to use in place of the model's template"),
    ("-c --context", int, "tokens in a row (default: 512)"),
    ("-b --batch", int, "rows in a step (default: 1)"),
    ("--micro-batch", int, "rows that go through the model together (default: 1)"),
    ("--val-split", float, "the share of the examples that is held out (default: 0.05)"),
    ("--recompute", str, "auto (the default), on or off: compute layers again to save memory"),
    ("--checkpoint-save-steps", int, "0 saves only on Ctrl-C (default: 100)"),
    ("--checkpoint-save-dir", str, "(default: NAME-checkpoints beside the adapter)"),
    ("--resume-from", str, "a checkpoint, or a folder of them"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    extras.add_model_options(parser)
    parser.add_argument("-f", "--data", metavar="FILE", required=True, help="plain text, JSON Lines or JSON")
    parser.add_argument(
        "--output-adapter", metavar="FILE.gguf", required=True, help="a PEFT folder goes beside it"
    )
    for flags, kind, meaning in _OPTIONS:
        parser.add_argument(*flags.split(), type=kind, metavar={int: "N", float: "X"}.get(kind), help=meaning)
    parser.add_argument(
        "--assistant-loss-only", action="store_true", help="learn only what the assistant says"
    )
    parser.add_argument("--auto-resume", action="store_true", help="go on from the latest checkpoint, if any")


def run(arguments: argparse.Namespace) -> bool:
    given = {name: value for name, value in vars(arguments).items() if value is not None and name != "run"}
    extras.module("train").finetune(**given)
    return True
