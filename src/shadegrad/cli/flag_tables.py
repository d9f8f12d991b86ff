"""Flags written as tables, for the commands that hand them to `shadegrad.train` as keywords."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from shadegrad.cli import model_options

Flag = tuple[str, str | None, str]
"""Its names, the kind of its value, and its meaning."""

READING = (
    ("--columns", "LIST", "the column that holds each field, as in question=Title,answer=Body"),
    ("--chat-template", "FILE", "a Jinja file to use in place of the model's template"),
    ("--template-options", "JSON", 'variables for the template, such as {"enable_thinking": false}'),
)
COMPUTING = (
    ("--micro-batch", "N", "rows that go through the model together (default: 1)"),
    ("--precision", "MODE", "fast (the default) lets kernels round activations, and exact does not"),
)
_TYPES: dict[str, Callable[[str], object]] = {"N": int, "X": float, "JSON": model_options.json_object}


def add_model_and_data(parser: argparse.ArgumentParser) -> None:
    model_options.add_all(parser, required=False)
    parser.add_argument(
        "-f",
        "--data",
        metavar="DATA",
        action="append",
        nargs="+",
        required=True,
        help="text, JSON, JSON Lines, CSV, TSV, Parquet or a folder; give one or more",
    )


def add_groups(parser: argparse.ArgumentParser, groups: Mapping[str, Sequence[Flag]]) -> None:
    for title, options in groups.items():
        group = parser.add_argument_group(title)
        for flags, value, meaning in options:
            if value is None:
                group.add_argument(flags, action="store_true", help=meaning)
            elif value == "DATA":
                group.add_argument(flags, action="append", nargs="+", metavar=value, help=meaning)
            else:
                group.add_argument(*flags.split(), type=_TYPES.get(value, str), metavar=value, help=meaning)


def keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, so that the defaults are Python's."""
    given = {
        name: x for name, x in vars(arguments).items() if x is not None and name not in ("run", "refuse")
    }
    paths = {name: given[name] for name in ("data", "val_file") if name in given}
    if "model" not in given:
        # argparse gives a MODEL that follows a flag's paths to that flag.
        ends = [each for lists in paths.values() for each in lists if _may_end_in_model(each)]
        if len(ends) != 1:
            arguments.refuse("MODEL is required; give it first, as in: MODEL -f DATA ...")
        given["model"] = ends[0].pop()
    return given | {name: list(chain.from_iterable(lists)) for name, lists in paths.items()}


def _may_end_in_model(paths: list[str]) -> bool:
    """Those of a pattern such as `*.csv` end alike."""
    suffixes = [Path(each).suffix for each in paths[-2:]]
    return len(paths) > 1 and (suffixes[0] != suffixes[1] or not suffixes[0])
