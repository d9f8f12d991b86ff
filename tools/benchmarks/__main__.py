"""Times shadegrad beside its peers on one device, after checking every result against a float64 formula.

It says of each target whether it is met. Only a result of ours that is wrong or missing fails the run.
"""

import argparse
import math
import os
import pkgutil
import platform
import re
import shlex
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from . import device, report
from .bench import Bench
from .cases import ModelSizes
from .deadline import Deadline, OutOfTimeError
from .results import Results
from .sections import Section, sections
from .worker import CONTENDERS, Worker

GPU_SECONDS = 540
"""Leaves one minute of ten for starting, stopping and drawing."""
FORMATS = {"console": report.as_text, "markdown": report.as_markdown, "json": Results.to_json}


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from error


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def new_file(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} does not name a file in a folder that exists")
    return Path(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    keys = list(dict.fromkeys(name for section in sections(ModelSizes()) for name in section.names))
    about = f"of {', '.join(keys)}; software, gpu and ggml are groups, and the default is the device's"
    add("-s", "--sections", nargs="+", choices=keys, metavar="NAME", help=about)
    add("-p", "--filter", type=regex, default="", metavar="REGEX", help="only the steps whose names match")
    add("--list", action="store_true", help="print the names of the steps and stop")
    add("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help=f"of {', '.join(CONTENDERS)}")
    add("--device", type=regex, default="", metavar="REGEX", help="the device's name; by default the best")
    add("--scale", type=positive, default=1, metavar="N", help="divide the GPU sizes; 256 suits lavapipe")
    add("--deadline", type=positive, metavar="SECONDS", help=f"by default {GPU_SECONDS} on a GPU, else none")
    add("--offline", action="store_true", help="fetch and install nothing; GGML_LIBDIR implies it")
    add("--output", choices=FORMATS, default="console")
    add("--chart", type=new_file, metavar="FILE.svg", help="draw the speed-ups; .png works too")
    add("--save", type=new_file, metavar="FILE.json", help="keep the results, rewritten after each step")
    add("--load", nargs="+", type=Path, metavar="FILE.json", help="show saved runs as one; measure nothing")
    return parser


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def matching(section: Section, pattern: re.Pattern[str]) -> list[str]:
    return [name for name in section.steps if pattern.search(f"{section.table.key}: {name}")]


def choose(parser: argparse.ArgumentParser, args: argparse.Namespace, default: set[str]) -> list[Section]:
    wanted = set(args.sections or default)
    chosen = [
        section
        for section in sections(ModelSizes(args.scale))
        if wanted & set(section.names) and matching(section, args.filter)
    ]
    if not chosen:
        parser.error(f"no step of {', '.join(wanted)} matches {args.filter.pattern!r}; see --list")
    return chosen


def run(bench: Bench, chosen: list[Section], pattern: re.Pattern[str], save: Path | None) -> None:
    results = bench.results
    for _, table, steps in chosen:
        table.not_run = list(steps)
        results.tables.append(table)
    todo = [(section, name) for section in chosen for name in matching(section, pattern)]
    total, spent = len(todo), defaultdict(float)
    for number in range(1, total + 1):
        bench.deadline.check()
        # Sections share the time evenly, so that a deadline leaves no target wholly unmeasured.
        (_, table, steps), name = todo.pop(min(range(len(todo)), key=lambda at: spent[todo[at][0].table.key]))
        known_failures, start = len(results.failures), bench.deadline.elapsed()
        for row in steps[name](bench):
            table.rows.append(row)
            say(f"[{number}/{total}, {bench.deadline.elapsed():.0f} s] {table.key}: {report.as_line(row)}")
        table.not_run.remove(name)
        spent[table.key] += bench.deadline.elapsed() - start
        for failure in results.failures[known_failures:]:
            say(f"FAILED {failure}")
        results.setting |= {each.name: each.version for each in bench.workers.values() if each.version}
        if save:
            save.write_text(results.to_json())


def measure(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Results:
    gpu = device.choose(args.device)
    if gpu is None:
        parser.error("found no such Vulkan device; `shadegrad devices` lists those there are")
    software = gpu.kind == "software"
    chosen = choose(parser, args, {"software" if software else "gpu"})
    deadline = Deadline(args.deadline or (math.inf if software else GPU_SECONDS))
    setting = {
        "command": shlex.join([parser.prog, *sys.argv[1:]]),
        "host": f"{platform.platform()}, {os.cpu_count()} CPUs, Python {platform.python_version()}",
    }
    results = Results(gpu.description, args.scale, setting)
    say(results.device)
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(name, gpu, deadline)) for name in args.only or CONTENDERS}
        try:
            run(
                Bench(gpu, ModelSizes(args.scale), deadline, workers, results), chosen, args.filter, args.save
            )
        except OutOfTimeError:
            say("the deadline has passed; the rest is not run")
        except KeyboardInterrupt:
            results.failures.append("interrupted")
    results.setting["took"] = f"{deadline.elapsed():.0f} s"
    return results


def load(parser: argparse.ArgumentParser, paths: list[Path]) -> Results:
    runs = []
    for path in paths:
        try:
            runs.append(Results.from_json(path.read_text()))
        except (OSError, ValueError, LookupError, TypeError) as error:
            parser.error(f"--load: {path} holds no saved run: {error}")
        if (runs[-1].device, runs[-1].scale) != (runs[0].device, runs[0].scale):
            parser.error(f"--load: {path} is from another device, driver or --scale than {paths[0]}")
    for later in runs[1:]:
        runs[0].add(later)
    return runs[0]


def main() -> int:
    parser = command_line()
    args = parser.parse_args()
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        parser.error(f"--chart: got {args.chart}; name an .svg or a .png file")
    if args.list:
        for section in choose(parser, args, {section.table.key for section in sections(ModelSizes())}):
            print("\n".join(f"{section.table.key}: {name}" for name in matching(section, args.filter)))
        return 0
    results = load(parser, args.load) if args.load else measure(parser, args)
    if args.save:
        args.save.write_text(results.to_json())
    print(FORMATS[args.output](results), flush=True)
    if args.chart:
        try:
            if not pkgutil.resolve_name(f"{__package__}.chart:draw")(results, args.chart):
                say("no chart: no case was compared with a peer")
        except ImportError as error:
            say(f"no chart: {error}; --load draws one from a saved run where there is matplotlib")
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
