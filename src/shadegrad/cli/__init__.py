"""The `shadegrad` command. Each subcommand is a module with `configure` and `run`.

Those that need the `models` extra import it as they run, so that the others start without it.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from shadegrad import __version__
from shadegrad.cli import (
    chat,
    devices,
    emit,
    evaluate,
    finetune,
    fuzz,
    generate,
    merge,
    paths,
    quantize,
    test_ops,
    tune,
)
from shadegrad.core.errors import Error
from shadegrad.core.streams import discard, lossy_stderr, stdout_is_gone, use_utf8
from shadegrad.runtime import tuning

_COMMANDS = {
    "devices": devices,
    "test-ops": test_ops,
    "fuzz": fuzz,
    "emit": emit,
    "tune": tune,
    "quantize": quantize,
    "generate": generate,
    "chat": chat,
    "finetune": finetune,
    "eval": evaluate,
    "merge": merge,
}
_REPRODUCIBLE = (test_ops.run, fuzz.run)
"""These commands ignore tuning, so that their reports reproduce on other machines."""


def make_parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break with the next flag that starts the same.
    parser = argparse.ArgumentParser(
        prog="shadegrad", description="Compute shaders on Vulkan and WebGPU.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"shadegrad {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.register("action", None, paths.StoreOnce)
        module.configure(command)
        command.set_defaults(run=module.run, refuse=command.error)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    use_utf8()
    with lossy_stderr():
        return _run(argv)


def _run(argv: Sequence[str] | None) -> int:
    parser = make_parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        # argparse would show the usage of `shadegrad`, which lacks the command's flags.
        getattr(arguments, "refuse", parser.error)(f"unrecognized arguments: {' '.join(unknown)}")
    if "run" not in arguments:
        parser.print_help(sys.stderr)
        return 2
    try:
        with tuning.ignored() if arguments.run in _REPRODUCIBLE else nullcontext():
            succeeded = arguments.run(arguments)
        if sys.stdout:
            # At exit it would be too late to handle a closed pipe or a full disk.
            sys.stdout.flush()
        return 0 if succeeded else 1
    except (Error, OSError) as error:
        if isinstance(error, BrokenPipeError) or (isinstance(error, OSError) and stdout_is_gone()):
            discard(sys.stdout)
        else:
            print(f"shadegrad: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("shadegrad: interrupted", file=sys.stderr)
        return 130
