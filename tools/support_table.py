"""Writes docs/support.md from the registry and the planner: `tools/dev python tools/support_table.py`."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.core.dtypes import FLOATS, NBITS, QUANTIZED
from shadegrad.core.limits import Limits
from shadegrad.core.planner import ALL_SCHEDULES
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.op import Op
from shadegrad.runtime.registry import OPS
from shadegrad.runtime.tape.nodes import rule_of
from shadegrad.testing.arguments import plan_case

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
TYPES = {**{str(each): str(each) for each in (*FLOATS, *QUANTIZED)}, "MatMulNBits": next(iter(NBITS))}
X, IDS, HEADS = Input((4, 256)), Input((4,), "i32"), (1, 1, 4, 256)
STORED: dict[str, tuple[str, Callable[[str], Case]]] = {
    "linear": ("weight", lambda kind: Case(x=X, weight=Input((8, 256), kind))),
    "matmul": ("b", lambda kind: Case(a=Input((4, 8)), b=Input((8, 256), kind))),
    "out_prod": ("a", lambda kind: Case(a=Input((4, 256), kind), b=X)),
    "linear_id": (
        "weight",
        lambda kind: Case(x=Input((4, 1, 256)), weight=Input((2, 8, 256), kind), ids=Input((4, 1), "i32")),
    ),
    "embedding": ("weight", lambda kind: Case(ids=IDS, weight=Input((8, 256), kind))),
    "linear_cross_entropy": ("weight", lambda kind: Case(x=X, weight=Input((8, 256), kind), target=IDS)),
    "attention": ("k, v", lambda kind: Case(q=Input(HEADS), k=Input(HEADS, kind), v=Input(HEADS, kind))),
    "write_cache": (
        "cache",
        lambda kind: Case(cache=Input(HEADS, kind), rows=Input(HEADS), position=Input((1,), "i32")),
    ),
}
"""For each op that takes a quantised tensor: the argument, and a call with it in some type."""


def plans(op: Op, case: Case, limits: Limits, schedule: str | None = None) -> bool:
    try:
        plan_case(op, case, limits, schedule)
    except sg.Error:
        return False
    return True


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        return {True: "yes", False: "-"}[value] if isinstance(value, bool) else str(value)

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [heading, ["---"] * len(heading), *rows])


def types() -> str:
    alike: dict[tuple[bool, ...], list[str]] = {}
    for label, kind in TYPES.items():
        has = tuple(plans(OPS[name], case(kind), PROFILES["nvidia"]) for name, (_, case) in STORED.items())
        alike.setdefault(has, []).append(label)
    heading = [f"`{name}`: `{argument}`" for name, (argument, _) in STORED.items()]
    return table(["Types", *heading], [[", ".join(labels), *has] for has, labels in alike.items()])


def schedules() -> str:
    alike: dict[tuple[bool, ...], list[str]] = {}
    for name, op in sorted(OPS.items()):
        has = (*(each in op.schedules for each in ALL_SCHEDULES), rule_of(op) is not None)
        alike.setdefault(has, []).append(f"`{name}`")
    rows = [[", ".join(names), *has] for has, names in sorted(alike.items(), reverse=True)]
    return table(["Ops", *ALL_SCHEDULES, "gradient"], rows)


def profiles() -> str:
    def fits(limits: Limits, schedule: str) -> bool:
        ops = [op for op in OPS.values() if schedule in op.schedules]
        return all(plans(op, case, limits, schedule) for op in ops for case in op.cases())

    rows = [
        [f"`{name}`", *(fits(limits, each) for each in ALL_SCHEDULES)] for name, limits in PROFILES.items()
    ]
    return table(["Profile", *ALL_SCHEDULES], rows)


def page() -> str:
    return f"""# What is supported

`tools/support_table.py` writes this page by planning calls, with no device. **A profile is a device's
published limits, not a run on it**; [Devices](devices.md) says what has run.
`shadegrad test-ops support` asks your own device.

## Stored types

Activations are f32, f16 or bf16. These arguments are also read, or for the cache written, as blocks:

{types()}

## Schedules and gradients

Every op has the portable [schedule](kernels.md#schedules), and runs on every backend.
Kompute has no other, and only Vulkan has `matrix`. The names are those of `-o`, so
they include the kernels behind operators, gradients and [fusions](plans.md#fusion).

{schedules()}

## Limits profiles

Whether every test case of a schedule fits a [profile](devices.md#limits-profiles).
`packed` also needs a driver with 8-bit dot products, which the profiles take for granted.

{profiles()}
"""


if __name__ == "__main__":
    PAGE.write_text(page())
