"""What the table keeps of a kernel, and of a case's kernels together."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from shadegrad.runtime.backends.statistics import Statistics

from ..children import Json
from ..main_loop import main_loop


def describe(name: str, statistics: Statistics, machine_code: str, workgroups: int) -> Json:
    loop = main_loop(machine_code, statistics.lanes)
    return {"kernel": name, "workgroups": workgroups, **asdict(statistics), "loop": loop and asdict(loop)}


def on_matrix_units(kernel: Json) -> bool:
    return bool(kernel["loop"] and kernel["loop"]["matrix"])


def summarise(kernels: Sequence[Json], main: Json) -> Json:
    """The main kernel's figures, but the worst spills and scratch of all."""
    worst = {
        name: max((kernel[name] for kernel in kernels if kernel[name] is not None), default=None)
        for name in ("spills", "scratch")
    }
    return main | worst | {"kernels": kernels}


def keep(folder: str | None, case: str, name: str, machine_code: str) -> None:
    if folder:
        # A name has at most 255 bytes.
        path = Path(folder, re.sub(r"[^\w=,.-]+", "_", case)[:200], f"{name.replace('/', '.')}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(machine_code)
