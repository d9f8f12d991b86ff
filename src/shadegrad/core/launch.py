"""What the planner makes: shaders to build and launches to run."""

import math
import struct
from functools import lru_cache
from typing import NamedTuple

from shadegrad.core.dtypes import DType
from shadegrad.core.kernel import LOOKED_UP, Access, Constant, Kernel, Seams
from shadegrad.core.limits import MatrixUnit
from shadegrad.core.module import Grid, Module
from shadegrad.core.tables import Table, table_bytes
from shadegrad.core.view import View

Box = tuple[tuple[int, int], ...]
"""A start and a length on each axis of a kernel."""


class Binding(NamedTuple):
    """An operand as its shader sees it."""

    name: str
    dtype: DType
    access: Access
    batch: tuple[str, ...]
    axes: tuple[str, ...]
    wide: bool
    """Four neighbours on the last axis are one aligned access."""
    runs: int = 0
    halo: tuple[tuple[str, int, int], ...] = ()
    """Axes on which loads reach beyond the launch, each with how far before it and after it."""
    beyond: str = ""
    """The operand for which this binds the next or previous buffer, where a halo lies in it."""

    @property
    def step(self) -> int:
        """A launch starts on a multiple of this on the last axis."""
        return max(self.runs, self.dtype.block) if self.runs else 4 if self.wide else 1


class Shader(NamedTuple):
    """Everything that decides a shader's text. No tensor size is part of it."""

    template: str
    workgroup: int
    axes: tuple[str, ...]
    """The parallel axes come first."""
    tile: tuple[int, ...]
    """A length per parallel axis."""
    batch: int
    """How many of the parallel axes are batch axes."""
    positions: tuple[str, ...]
    shared: tuple[tuple[str, tuple[str, int]], ...]
    bindings: tuple[Binding, ...]
    constants: tuple[tuple[str, Constant], ...]
    params: tuple[tuple[str, str], ...]
    subgroups: bool
    audit: bool = False
    """The accessors check and count what the body does, in one more binding."""
    matrices: MatrixUnit | None = None
    unpacks_f16: bool = True
    """The driver's conversion of f16 values keeps subnormals, so it may be used."""
    inline: str = ""
    """The text of a template that has no file. `template` is then only a name for messages."""
    guarded: bool = False
    """It is a user's kernel, whose accesses are checked where it is cut into launches."""
    seams: Seams = Seams()
    module: Module | None = None
    """A whole shader of the user's, which has no template, no axes and its own grid."""
    tables: tuple[Table, ...] = ()
    """Those of its quantised types. They follow the parameters in `p`."""
    staged_tables: tuple[Table, ...] = ()
    """Those that a workgroup first copies to shared memory. Their arrays are the last in `shared`."""

    @property
    def writable(self) -> tuple[bool, ...]:
        """For each binding, the audit's included."""
        return (*(binding.access != "read" for binding in self.bindings), *[True] * self.audit)


@lru_cache(maxsize=4096)
def param_fields(shader: Shader) -> tuple[tuple[str, str], ...]:
    """The name and type of each field of the parameter block `p`, in order."""
    names = [f"{axis}_in_launch" if axis in shader.seams.global_axes else axis for axis in shader.axes]
    names += [f"{axis}_tiles" for axis in shader.axes[: len(shader.tile)]]
    names += [*(f"{axis}_base" for axis in shader.positions), "resume"]
    for binding in shader.bindings:
        names.append(f"{binding.name}_offset")
        names += [f"{binding.name}_{axis}_stride" for axis in binding.batch + binding.axes]
    return (*((name, "u32") for name in names), *shader.params)


@lru_cache(maxsize=4096)
def param_format(shader: Shader) -> struct.Struct:
    codes = [{"u32": "I", "i32": "i", "f32": "f"}[kind] for _, kind in param_fields(shader)]
    return struct.Struct(f"<{''.join(codes)}{-len(codes) % 4 * 4}x")


@lru_cache(maxsize=256)
def tables_bytes(tables: tuple[Table, ...]) -> bytes:
    """What follows the parameters in each launch's block."""
    return b"".join(map(table_bytes, tables))


class Window(NamedTuple):
    """The bytes of one buffer that a launch binds."""

    slot: int
    buffer: int
    offset: int
    size: int


class Launch(NamedTuple):
    box: Box
    groups: int
    windows: tuple[Window, ...]
    params: bytes
    work: float
    yz: tuple[int, int] = (1, 1)
    """The grid's other axes, after `groups` on X. Only a user's own shader has them."""

    @property
    def grid(self) -> Grid:
        return self.groups, *self.yz

    def with_grid(self, grid: Grid) -> "Launch":
        return Launch(self.box, grid[0], self.windows, self.params, self.work, grid[1:])


class Stage(NamedTuple):
    """One kernel, cut into launches."""

    kernel: Kernel
    shader: Shader
    lengths: tuple[int, ...]
    views: tuple[View, ...]
    """Per binding, with an axis for each of its batch axes and named axes."""
    launches: tuple[Launch, ...]

    @property
    def work(self) -> float:
        return sum(launch.work for launch in self.launches)

    @property
    def written_slots(self) -> frozenset[int]:
        return frozenset(
            view.slot for view, writes in zip(self.views, self.shader.writable, strict=False) if writes
        )


class Label(NamedTuple):
    """A launch as a profile shows it."""

    op: str
    kernel: str
    flops: float
    moved: float
    """Bytes."""


def labels(op: str, stage: Stage) -> list[Label]:
    """For each launch. They share the kernel's FLOPs and bytes as they share its work."""
    kernel, moved = stage.kernel, 0.0
    for view, binding in zip(stage.views, stage.shader.bindings, strict=True):
        # How much of a looked-up table is read depends on the data.
        if all(kernel.tiling.tile.get(axis) != LOOKED_UP for axis in binding.axes):
            count = math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride)
            moved += count * view.dtype.block_bytes / view.dtype.block
    work = stage.work
    shares = [launch.work / work if work else 0.0 for launch in stage.launches]
    return [Label(op, kernel.name, kernel.flops * share, moved * share) for share in shares]
