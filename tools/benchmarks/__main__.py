"""Times shadegrad beside its peers on one device, after checking every result against a float64 formula.

It fails if a result of ours is wrong or missing. A missed target is marked, and fails nothing.
"""

import argparse
import os
import platform
import re
import sys
from contextlib import ExitStack

from . import device, report
from .results import Results
from .sections import Bench, steps
from .worker import CONTENDERS, Worker


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from error


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    add = parser.add_argument
    add("-p", "--filter", type=regex, default="", metavar="REGEX", help="only the steps whose names match")
    add("--list", action="store_true", help="print the names of the steps and stop")
    add("--large", action="store_true", help="shapes that fill a real GPU")
    add("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help=f"of {', '.join(CONTENDERS)}")
    add("--device", type=regex, default="", metavar="REGEX", help="the device's name; by default the best")
    add("--output", choices=("console", "json"), default="console")
    args = parser.parse_args()

    chosen = {name: step for name, step in steps(args.large) if args.filter.search(name)}
    if not chosen:
        parser.error(f"no step matches {args.filter.pattern!r}; --list prints their names")
    if args.list:
        print("\n".join(chosen))
        return 0
    gpu = device.choose(args.device)
    if gpu is None:
        parser.error("found no such Vulkan device; `shadegrad devices` lists those there are")

    names = [name for name in CONTENDERS if name != "pytorch" or "NVIDIA" in gpu.name]
    results = Results(
        {
            "device": f"{gpu.name} ({gpu.kind}), driver {gpu.driver}",
            "host": f"{platform.platform()}, {os.cpu_count()} CPUs, Python {platform.python_version()}",
        }
    )
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(name, gpu)) for name in dict.fromkeys(args.only or names)}
        bench = Bench(gpu, workers, results)
        for number, (name, step) in enumerate(chosen.items(), 1):
            print(f"[{number}/{len(chosen)}] {name}", file=sys.stderr, flush=True)
            step(bench)
    print(report.as_json(results) if args.output == "json" else report.as_text(results))
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
