"""Kernels that reduce each row and then use the result: the Python side of frames/rows.wgsl.j2."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Constant, Kernel, Operand, Reduction, Tiling, read, scatter, update, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View, merge_axes

LONGEST_RUN = 2048
"""Vectors that one lane adds up in a row, beyond which f32 sums drift."""


@dataclass(frozen=True)
class Rows:
    """A kernel over `shape`, whose last axis is reduced. Inputs broadcast."""

    template: str
    shape: Shape
    inputs: Mapping[str, View]
    outputs: Mapping[str, View] = field(default_factory=dict)
    row_inputs: Mapping[str, View] = field(default_factory=dict)
    """These and `row_outputs` have a last axis of length 1, or, for four values a row, of 4."""
    row_outputs: Mapping[str, View] = field(default_factory=dict)
    error_flag: View | None = None
    constants: Mapping[str, Constant] = field(default_factory=dict)
    params: Mapping[str, int | float] = field(default_factory=dict)
    needs_column: bool = False
    """The body uses `p.cols_base`."""
    flops: int = 1
    """Per element."""
    state: str = "f32"
    """The type of a row's four numbers: f32 or i32."""
    in_place: str = ""
    """An input that `emit` overwrites. It needs a row output, which keeps the row in one launch."""
    present: View | None = None
    """Like a row input. A row whose value is negative has no columns, and costs nothing."""

    @property
    def emits(self) -> bool:
        return bool(self.outputs or self.in_place)

    def add_to(self, planner: Planner) -> None:
        phases = _Phases(self, planner)
        # A shorter share saves less than the two more dispatches cost.
        shortest = max(phases.team * 32, 8192)
        planner.add_reduction(phases.whole(), phases.split, shortest=shortest, state_bytes=16)


class _Phases:
    def __init__(self, rows: Rows, planner: Planner) -> None:
        self.rows, self.planner, self.cols = rows, planner, rows.shape[-1]
        limits = planner.limits
        self.subgroups = planner.use_subgroups()
        lanes = min(limits.subgroup_size, 32) if self.subgroups else 1
        self.workgroup = 256 if limits.invocations >= 256 and not limits.software else 128
        self.team = 4 if self.cols <= 32 else 32 if self.cols <= 1024 else self.workgroup
        if limits.software:
            # Barriers cost a CPU more than long loops do.
            self.workgroup, self.team = 32, lanes if self.subgroups else 8
        self.longest = self.team * 4 * LONGEST_RUN
        self.shuffled = min(self.team, lanes)

        self.row_inputs = {**rows.row_inputs, **({"present": rows.present} if rows.present else {})}
        named = {**rows.inputs, **rows.outputs, **self.row_inputs, **rows.row_outputs}
        views = [view.broadcast((*rows.shape[:-1], view.pad(1).shape[-1])) for view in named.values()]
        self.views = {name: view.pad(2) for name, view in zip(named, merge_axes(views, keep=1), strict=True)}
        self.outer = next(iter(self.views.values())).shape[:-1]

    def whole(self) -> Kernel:
        passes = 1 + self.rows.emits
        operands = self._columns(emitting=True) | self._per_row(reporting=True)
        return self._kernel(
            "whole",
            {},
            operands,
            Reduction("cols", lambda n: passes * self._iterations(n), longest=self.longest),
            1,
        )

    def split(self, parts: int) -> list[Kernel]:
        states = self.planner.new((*self.outer, parts, 4), self.rows.state)
        reduce = self._columns(emitting=False) | self._per_row(reporting=False)
        reduce["states"] = update(states, "... rows parts state", vector=True)
        merge = self._per_row(reporting=True) | {"states": read(states, "... rows parts state", vector=True)}
        reduction = Reduction(
            "cols", lambda n: self._iterations(ceil_div(n, parts)), longest=self.longest * parts
        )
        kernels = [self._kernel("partial", {"parts": 1}, reduce, reduction, 0.5, parts)]
        if self.rows.emits:
            summaries = self.planner.new((*self.outer, 4), self.rows.state)
            merge["summaries"] = write(summaries, "... rows state", vector=True)
            emit = self._columns(emitting=True) | self._per_row(reporting=False)
            emit["summaries"] = read(summaries, "... rows state", vector=True)
            kernels.append(self._kernel("emit", {"cols": self.team * 4 * 16}, emit, None, 0.5))
        kernels.insert(
            1, self._kernel("merge", {}, merge, Reduction("parts", lambda n: self._iterations(4 * n)), 0)
        )
        return kernels

    def _iterations(self, cols: int) -> int:
        # The constant covers the team's reduction and each loop's last test.
        return ceil_div(cols, self.team * 4) + 16

    def _columns(self, emitting: bool) -> dict[str, Operand]:
        operands = {name: read(self.views[name], "... rows cols", vector=True) for name in self.rows.inputs}
        # Data decides which rows are present, and the others are not stored.
        store = scatter if self.rows.present else write
        for name in self.rows.outputs if emitting else ():
            operands[name] = store(self.views[name], "... rows cols", vector=True)
        if emitting and self.rows.in_place:
            operands[self.rows.in_place] = scatter(
                self.views[self.rows.in_place], "... rows cols", vector=True
            )
        return operands

    def _per_row(self, reporting: bool) -> dict[str, Operand]:
        operands = {}
        for name in (*self.row_inputs, *(self.rows.row_outputs if reporting else ())):
            view, access = self.views[name], read if name in self.row_inputs else write
            operands[name] = (
                access(view.index((..., 0)), "... rows")
                if view.shape[-1] == 1
                else access(view, "... rows state", vector=True)
            )
        if reporting and self.rows.error_flag:
            operands["error_flag"] = scatter(self.rows.error_flag, "words")
        return operands

    def _kernel(
        self,
        phase: str,
        tile: dict[str, int],
        operands: dict[str, Operand],
        reduction: Reduction | None,
        share_of_flops: float,
        parts: int = 0,
    ) -> Kernel:
        rows = self.rows
        exchanges = self.team > self.shuffled and phase != "emit"
        shared = {"exchange": (f"vec4<{rows.state}>", self.workgroup // self.shuffled)} if exchanges else {}
        return Kernel(
            rows.template,
            Tiling(self.workgroup, {"rows": self.workgroup // self.team, **tile}, shared),
            operands,
            reduction,
            constants={
                "TEAM": self.team,
                "shuffled": self.shuffled,
                "phase": phase,
                "state_type": str(rows.state),
                "emits": rows.emits,
                "reports": bool(rows.row_outputs or rows.error_flag),
                **rows.constants,
            },
            params={**rows.params, "all_parts": parts},
            positions=("parts",) * bool(parts) + ("cols",) * (rows.needs_column and phase != "merge"),
            flops=share_of_flops * rows.flops * math.prod(rows.shape),
            subgroups=self.subgroups and phase != "emit",
            may_idle=bool(rows.present) and phase == "emit",
        )
