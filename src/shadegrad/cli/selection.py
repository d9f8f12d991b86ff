"""The options by which commands choose ops and devices."""

import argparse
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from shadegrad.core.errors import ArgumentError
from shadegrad.core.planner import ALL_SCHEDULES
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime import discovery
from shadegrad.runtime.device import Device
from shadegrad.runtime.op import Op
from shadegrad.runtime.registry import OPS
from shadegrad.testing.dispatches.backends import is_built_in, runs_on, shader_backends


def add_kernel_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limits", metavar="NAME", help=f"hold to a device's limits: {', '.join(PROFILES)}")
    parser.add_argument(
        "--load",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="a Python file that registers ops",
    )


def add_schedule_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--schedule", choices=ALL_SCHEDULES, help="only this schedule")


def add_case_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--case",
        metavar="TEXT",
        action="append",
        help='your own shapes, types and options, such as "x=f32[8,4096],scale=0.5"; may be repeated',
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--ops", metavar="OP,...", action="append", help="our names or ggml's, in any case"
    )
    parser.add_argument(
        "-b",
        "--backend",
        "--device",
        metavar="SPEC",
        help="such as vulkan or webgpu:1 (default: SHADEGRAD_DEVICE, else the best device of each backend)",
    )
    add_kernel_options(parser)


def ops(names: Sequence[str] | None, files: Sequence[Path]) -> list[Op]:
    """The named ops; with no names, those that the files register, or else all."""
    before = list(OPS.values())
    for file in files:
        _load(file)
    if names is None:
        return [op for op in OPS.values() if not files or op not in before]
    chosen: dict[str, Op] = {}
    for name in ",".join(names).replace(",", " ").split() or [""]:
        found = {op.name: op for op in OPS.values() if name.lower() in map(str.lower, (op.name, *op.aliases))}
        if not found:
            raise ArgumentError(f"there is no op named {name!r}; choose from {', '.join(OPS)}")
        # A user's own name hides our aliases, so that a printed command runs only the op that failed.
        own = {key: op for key, op in found.items() if key.lower() == name.lower() and not is_built_in(op)}
        chosen |= own or found
    return list(chosen.values())


def _load(file: Path) -> None:
    if not file.is_file():
        raise ArgumentError(f"--load: there is no file {file}")
    before = dict(OPS)
    # As when Python runs a script, so that it can import its neighbours.
    sys.path.insert(0, str(file.resolve().parent))
    try:
        runpy.run_path(str(file.resolve()), run_name=f"shadegrad_loaded_{file.stem}")
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file.resolve())]
        raise ArgumentError(
            f"--load: {file}{f':{frames[-1].lineno}' if frames else ''}: {type(error).__name__}: {error}"
        ) from None
    if before == OPS:
        raise ArgumentError(
            f"--load: {file} registers no op; end it with shadegrad.custom.register(YourOp())"
        )


def devices(backend: str | None, limits: str | None) -> list[Device]:
    """The named devices; with no name, SHADEGRAD_DEVICE, or else the best of each backend that has one."""
    named = backend or discovery.spec_from_environment()
    if named:
        return [discovery.device(spec, limits=limits) for spec in named.split(",")]
    discovery.device()
    found, missing = discovery.survey()
    for name, reason in missing.items():
        if name not in discovery.OPTIONAL_BACKENDS:
            print(f"shadegrad: leaving out {name}: {reason}", file=sys.stderr)
    best = {each.backend: each for each in reversed(found)}
    return [discovery.device(best[name], limits=limits) for name in discovery.BACKENDS if name in best]


def devices_for(ops: Sequence[Op], backend: str | None, limits: str | None) -> dict[Device, list[Op]]:
    """Each device with the ops that it can run. One that can run none is left out."""
    found = devices(backend, limits)
    shares = {each: [op for op in ops if runs_on(op, each.backend)] for each in found}
    if not backend:
        # SHADEGRAD_DEVICE says where kernels run, but a whole shader has no choice.
        for name in sorted(set().union(*map(shader_backends, ops)) - {each.backend for each in found}):
            shares[discovery.device(name, limits=limits)] = [op for op in ops if name in shader_backends(op)]
    for op in ops:
        if not any(op in each for each in shares.values()):
            needed = " and ".join(sorted(shader_backends(op)))
            problem = f"{op.name} has a shader that runs only on {needed}"
            if not any(shares.values()):
                raise ArgumentError(f"{problem}; give -b {needed}")
            print(f"shadegrad: {problem}, so it is left out", file=sys.stderr)
    return {device: each for device, each in shares.items() if each}


@contextmanager
def side_by_side(count: int) -> Iterator[list[ThreadPoolExecutor]]:
    """A thread per device: most of a check's time goes to compiling, which uses one core."""
    workers = [ThreadPoolExecutor(1) for _ in range(count)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.shutdown(wait=False, cancel_futures=True)
