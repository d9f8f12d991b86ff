"""Flags written as tables, for the commands that hand them to `shadegrad.train` as keywords."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shadegrad.cli import model_options

Flag = tuple[str, str | None, str]
"""Its names, the kind of its value, and its meaning."""

READING = (
    ("--columns", "LIST", "the column that holds each field, as in prompt=Title,completion=Body"),
    ("--chat-template", "FILE", "a Jinja file to use in place of the model's template"),
    ("--template-options", "JSON", 'variables for the template, such as {"enable_thinking": false}'),
)
COMPUTING = (
    ("--micro-batch", "N", "rows that go through the model together (default: 1)"),
    ("--precision", "MODE", "fast (the default) lets kernels round activations, and exact does not"),
)
_TYPES: dict[str, Callable[[str], object]] = {"N": int, "X": float, "JSON": model_options.json_object}


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f",
        "--data",
        metavar="DATA",
        action="append",
        required=True,
        help="text, JSON, JSON Lines, CSV, TSV, Parquet or a folder; repeat it for more",
    )


def add_groups(parser: argparse.ArgumentParser, groups: Mapping[str, Sequence[Flag]]) -> None:
    for title, options in groups.items():
        group = parser.add_argument_group(title)
        for flags, value, meaning in options:
            if value is None:
                group.add_argument(flags, action="store_true", help=meaning)
            elif value == "DATA":
                group.add_argument(flags, action="append", metavar=value, help=meaning)
            else:
                group.add_argument(*flags.split(), type=_TYPES.get(value, str), metavar=value, help=meaning)


def keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, so that the defaults are Python's."""
    return {name: value for name, value in vars(arguments).items() if value is not None and name != "run"}
