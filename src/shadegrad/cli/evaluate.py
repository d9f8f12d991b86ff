"""Measure a model's loss and perplexity on data, with or without an adapter."""

import argparse
import importlib

from shadegrad.cli import flag_tables

_GROUPS = {
    "the data": (
        ("--assistant-loss-only", None, "score only what the assistant says"),
        *flag_tables.READING,
        ("-c --context", "N", "tokens in a window (default: enough for each record, and 512 for plain text)"),
    ),
    "the model": (
        ("--lora", "FILE", "an adapter: a GGUF file, a PEFT folder or a checkpoint"),
        *flag_tables.COMPUTING,
        ("--loss", "NAME", "sft (the default), or dpo for pairs of chosen and rejected"),
        ("--dpo-beta", "X", "as in training (default: 0.1)"),
    ),
}


def configure(parser: argparse.ArgumentParser) -> None:
    flag_tables.add_model_and_data(parser)
    flag_tables.add_groups(parser, _GROUPS)


def run(arguments: argparse.Namespace) -> bool:
    result = importlib.import_module("shadegrad.train").evaluate(**flag_tables.keywords(arguments))
    for name, value in {"loss": result.loss, "perplexity": result.perplexity, **result.extra}.items():
        if value is not None:
            print(f"{name}: {value:.6f}")
    print(f"tokens: {result.tokens}")
    return True
