"""What an op declares: a template, a tiling, and operands whose axes have names.

Axis lengths come from the operands and the grid comes from the tiling, so neither is written by hand.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Literal, NamedTuple

from shadegrad.core.integers import ceil_div, round_up
from shadegrad.core.limits import UNLIMITED, MatrixUnit
from shadegrad.core.view import View

Access = Literal["read", "write", "update", "scatter"]
Constant = bool | int | float | str

LOOKED_UP = 1 << 30
"""The tile length of an axis that data indexes, such as a vocabulary. Each launch has one tile on it.

The planner cuts it only to fit bindings, so a body must skip the indices outside its launch's range.
"""

MAX_REACH = 1 << 29
"""Keeps an index before the start of an axis, which wraps round in 32 bits, apart from every real one."""

INLINE = "inline"
"""What errors and profiles call a template that is given as text."""
_CODE = re.compile(r"[\n{;]|\bfn\s")

SHARED_TYPE_BYTES = {
    shape.format(kind): size
    for kind in ("f32", "u32", "i32")
    for shape, size in (("{}", 4), ("vec2<{}>", 8), ("vec4<{}>", 16))
}


@dataclass(frozen=True)
class Tiling:
    """The one source of a shader's sizes and of its launches' grids."""

    workgroup: int
    tile: Mapping[str, int]
    """The parallel axes, outermost first, with the length of one workgroup's tile on each."""
    shared: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """Workgroup arrays: element type and length."""

    @property
    def shared_bytes(self) -> int:
        return sum(round_up(SHARED_TYPE_BYTES[kind] * n, 16) for kind, n in self.shared.values())

    def count(self, axis: str, length: int) -> int:
        """How many tiles cover this length of an axis. Batch axes have a tile per index."""
        return ceil_div(length, self.tile.get(axis, 1))


class Operand(NamedTuple):
    view: View
    axes: str
    """A name per axis. A leading `...` stands for batch axes, which the body never sees."""
    access: Access
    vector: bool
    """The body uses `load4_` or `store4_`, which become single accesses where the layout allows."""
    runs: int = 0
    """The elements that `raw_` loads at once: 8 of a 16-bit type, or up to a run of a quantised one.

    Rows of the view must start on a multiple of that, and on a block.
    """
    reach: Mapping[str, tuple[int, int]] = MappingProxyType({})
    """By axis, how far loads go before and after the workgroup's own indices."""


def read(
    view: View, axes: str, *, vector: bool = False, reach: Mapping[str, tuple[int, int]] | None = None
) -> Operand:
    """An input. Its axes of length 1 broadcast.

    `reach={"time": (3, 0)}` lets a workgroup load 3 elements before its own on that axis, and none after.
    Those that lie outside the tensor are 0.
    """
    return Operand(view, axes, "read", vector, 0, {} if reach is None else reach)


def write(view: View, axes: str, *, vector: bool = False) -> Operand:
    """An output: the kernel stores each element exactly once."""
    return Operand(view, axes, "write", vector)


def update(view: View, axes: str, *, vector: bool = False) -> Operand:
    """State that a launch may load, and stores exactly once. It lets the reduced axis be cut."""
    return Operand(view, axes, "update", vector)


def scatter(view: View, axes: str, *, vector: bool = False) -> Operand:
    """An output whose stored elements depend on the data. The fuzzer audits only its bounds.

    A lane may load an element that no other lane of the launch stores.
    """
    return Operand(view, axes, "scatter", vector)


class Seams(NamedTuple):
    """What a shader must know where its kernel is cut into launches. core/seams.py explains."""

    axes: tuple[str, ...] = ()
    """The named axes on which a launch may have neighbours."""
    global_axes: tuple[str, ...] = ()
    """Those on which the body's indices and lengths are the tensor's, and not the launch's."""
    entire: bool = False
    """Each launch binds all of each `read` operand."""
    restarting: tuple[str, ...] = ()
    """The other axes that are cut and have a reach. A guard at their ends would hold at each seam too."""


class Reduction(NamedTuple):
    """The axis that each workgroup loops over."""

    axis: str
    steps: Callable[[int], int]
    """At most how many loop iterations a lane runs over that many elements, in all its loops."""
    reach: int = UNLIMITED
    """At most how many of its elements one workgroup visits."""
    longest: int = UNLIMITED
    """At most how many one launch may sum before f32 drifts; later launches resume from there."""


@dataclass(frozen=True)
class Kernel:
    """One shader over some operands. An axis that is neither tiled nor reduced is never cut."""

    template: str | Path
    """The text of a template, or the `Path` of its file. A plain name is that of a built-in template."""
    tiling: Tiling
    operands: Mapping[str, Operand]
    reduction: Reduction | None = None
    constants: Mapping[str, Constant] = field(default_factory=dict)
    """Template variables; each set of values is its own shader. Upper-case ones are declared as `const`."""
    params: Mapping[str, int | float] = field(default_factory=dict)
    """Fields of `p`, set at each launch: an int is an i32 and a float an f32."""
    positions: tuple[str, ...] = ()
    """Axes on which the body needs to know where its launch starts, as `p.AXIS_base`."""
    flops: float = 0
    unevenness: float = 1
    """The work of the busiest tile, as a multiple of the average."""
    subgroups: bool = False
    may_idle: bool = False
    """Data on the device decides whether a workgroup stores anything."""
    matrices: MatrixUnit | None = None
    """The body uses cooperative matrices (tensor cores), through assembly/matrices.glsl.j2."""

    @property
    def text(self) -> str:
        """The template, if it is given inline."""
        return self.template if isinstance(self.template, str) and _CODE.search(self.template) else ""

    @property
    def is_users(self) -> bool:
        """Whether the template comes from outside the package."""
        return isinstance(self.template, Path) or bool(self.text) or Path(self.template).is_absolute()

    @property
    def name(self) -> str:
        if self.text:
            return INLINE
        return (Path(self.template).name if self.is_users else str(self.template)).partition(".")[0]
