"""Put kernels through real GPU drivers' compilers, on mock devices. Nothing runs, so no GPU is needed."""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Collection
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from shadegrad.cli import selection
from shadegrad.core.errors import ArgumentError, Error
from shadegrad.testing.runner import MODES

from ..bootstrap import mesa
from ..bootstrap.managers import conda_install
from ..bootstrap.process import SetupError, say
from . import check, table
from .children import Json, Outcome, Worker
from .targets import LAYER, TARGETS, Drivers


def _some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        chosen = list(dict.fromkeys(text.replace(",", " ").split() or [""]))
        if unknown := [name for name in chosen if name not in known]:
            raise argparse.ArgumentTypeError(f"there is no {unknown[0]!r}; choose from {', '.join(known)}")
        return chosen

    return names


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    add = common.add_argument
    add("-t", "--targets", type=_some_of(TARGETS), help=f"of {','.join(TARGETS)} (default: all that open)")
    add("-o", "--ops", metavar="OP,...", action="append", help="our names or ggml's, in any case")
    add("--load", metavar="FILE", type=Path, action="append", default=[], help="a file that registers ops")
    add("--suite", choices=mesa.SUITES, default=mesa.FIXED_SUITE, help="to fetch (default: %(default)s)")
    add("--drivers", metavar="FOLDER", type=Path, help="where drivers are, or go (default: under .tools)")
    add("-j", "--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="targets to work on at once")
    add("--json", metavar="FILE", type=Path, help="write all results there")

    parser = argparse.ArgumentParser("tools/compilers", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("check", parents=[common], help="compile every shader of test-ops").add_argument
    add("--validate", action="store_true", help="under the validation layer, as with SHADEGRAD_VALIDATE=1")
    add("--modes", type=_some_of(MODES), default=list(MODES), help=f"of test-ops: {','.join(MODES)}")
    add("--deal", action="store_true", help="share the shaders out among the targets of each compiler")
    add("--no-spills", action="store_true", help="do not ask for spills, which compiles each shader again")
    add = commands.add_parser("table", parents=[common], help="count model-sized cases").add_argument
    add("-p", "--pattern", metavar="REGEX", default="", help="only cases that match")
    add("--no-ggml", action="store_true", help="only shadegrad's side, as with -o and --load")
    add("--columns", type=_some_of(table.COLUMNS), default=list(table.COLUMNS), help=",".join(table.COLUMNS))
    add("--by", choices=("target", "column"), default="target", help="what gets a table (default: target)")
    add("--markdown", action="store_true", help="print Markdown")
    add("--keep", metavar="FOLDER", type=Path, help="keep the machine code there")
    return parser


def _selection(options: argparse.Namespace) -> Json:
    return {"ops": options.ops, "load": [str(file) for file in options.load]}


def _check(options: argparse.Namespace, drivers: Drivers, pool: Executor) -> tuple[Json, bool]:
    validate = options.validate or os.environ.get("SHADEGRAD_VALIDATE", "") not in ("", "0")
    request = _selection(options) | {"modes": options.modes, "spills": not options.no_spills}
    variables = {"SHADEGRAD_VALIDATE": str(int(validate))}
    workers = [
        Worker(drivers, target, "shaders", request | {"validate": validate}, variables)
        for target in options.targets
    ]
    shares: dict[str, list[str]] = {}
    if options.deal:
        listed = zip(options.targets, pool.map(lambda worker: worker.run([]), workers), strict=True)
        shares = check.deal({target: each.opening["shaders"] for target, each in listed if each.opening})
    outcomes = {}
    for target, outcome in zip(
        options.targets, pool.map(lambda worker: worker.run(shares.get(worker.target)), workers), strict=True
    ):
        print(*check.report(target, outcome), sep="\n", flush=True)
        outcomes[target] = outcome
    passed = not any(map(check.failed, outcomes.values()))
    if passed and not any(outcome.results for outcome in outcomes.values()):
        raise ArgumentError("those ops have no case in those modes")
    return {target: asdict(outcome) for target, outcome in outcomes.items()}, passed


def _table(options: argparse.Namespace, drivers: Drivers, pool: Executor) -> tuple[Json, bool]:
    try:
        re.compile(options.pattern)
    except re.error as error:
        raise ArgumentError(f"-p: {options.pattern!r} is not a regular expression: {error}") from None
    library = None if options.no_ggml or options.ops or options.load else _ggml_library()

    def measure(target: str) -> dict[str, Outcome]:
        keep = options.keep and str(options.keep / target)
        request = _selection(options) | {"pattern": options.pattern, "keep": keep, "library": library}
        sides = {"shadegrad": Worker(drivers, target, "ours", request).run()}
        if library:
            ggml = Worker(drivers, target, "ggml", request, {"VK_INSTANCE_LAYERS": LAYER})
            cases = list(sides["shadegrad"].results)
            sides["ggml"] = ggml.run(cases) if cases else Outcome()
        return sides

    reports = dict(zip(options.targets, pool.map(measure, options.targets), strict=True))
    ours = {target: sides["shadegrad"] for target, sides in reports.items()}
    if not any(outcome.results or outcome.failure for outcome in ours.values()):
        raise ArgumentError(f"no case matches {options.pattern!r}")
    print(*table.tables(reports, options.columns, options.by, options.markdown), sep="\n\n", flush=True)
    for target, sides in reports.items():
        for side, outcome in sides.items():
            for failure in table.failures(target, side, outcome):
                say(failure)
    results = {target: {side: asdict(o) for side, o in sides.items()} for target, sides in reports.items()}
    return results, not any(table.failures(target, "shadegrad", each) for target, each in ours.items())


def _ggml_library() -> str:
    # The "cpu" build is the one without CUDA; it does include the Vulkan backend.
    folder = os.environ.get("GGML_LIBDIR") or conda_install("llama.cpp=*=cpu*") / "lib"
    if not (library := Path(folder, "libggml-vulkan.so")).exists():
        raise ArgumentError(f"there is no {library}; set GGML_LIBDIR to its folder, or pass --no-ggml")
    return str(library.absolute())


def _run(options: argparse.Namespace) -> bool:
    selection.ops(options.ops, options.load)
    if options.jobs < 1:
        raise ArgumentError("-j must be at least 1")
    if options.json and not options.json.parent.is_dir():
        raise ArgumentError(f"--json: there is no folder {options.json.parent}")
    folder = mesa.provide(options.suite, options.drivers)
    with tempfile.TemporaryDirectory() as scratch:
        drivers = Drivers(folder, Path(scratch))
        options.targets = options.targets or drivers.targets
        if closed := [target for target in options.targets if target not in drivers.targets]:
            raise ArgumentError(f"Mesa {drivers.version} cannot open {closed[0]}; that of --suite sid can")
        drivers.build()
        pool = ThreadPoolExecutor(options.jobs)
        try:
            results, passed = {"check": _check, "table": _table}[options.command](options, drivers, pool)
        finally:
            pool.shutdown(cancel_futures=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    return passed


def main() -> int:
    try:
        return 0 if _run(_parser().parse_args()) else 1
    except (Error, SetupError, OSError) as error:
        say(str(error))
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
