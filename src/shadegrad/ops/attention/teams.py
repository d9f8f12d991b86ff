"""Sizes the teams of lanes that attention's kernels work in, and declares the kernels."""

import math
from typing import Literal

from shadegrad.core.kernel import (
    Constant,
    Kernel,
    Operand,
    Reduction,
    Tiling,
    ceil_div,
    ceil_pow2,
    floor_pow2,
    read,
)
from shadegrad.core.limits import UNLIMITED
from shadegrad.core.planner import Planner
from shadegrad.ops.attention.mask_tiles import MASK_TILE
from shadegrad.ops.attention.problem import Problem

ROWS = "batch kv_heads heads queries"
Role = Literal["forward", "backward_queries", "backward_keys"]

_FEW_QUERIES = 4
_FEW_KEYS = 32
"""Splitting so few saves less than the dispatch that merges them costs."""
_LONGEST_SUM = 8192
"""Weights that one lane adds up in a launch, beyond which f32 drifts."""
_PRODUCTS = {"forward": (1, 1), "backward_queries": (2, 1), "backward_keys": (2, 2)}
"""Matrix products over Dk and over Dv."""


class Teams:
    """The schedule of one kernel. attention/teams.wgsl.j2 explains the scheme."""

    def __init__(self, planner: Planner, problem: Problem, role: Role) -> None:
        self.problem, self.role, limits = problem, role, planner.limits
        self.skips = "mask_skipping" in limits.features
        self.subgroups = planner.use_subgroups()
        _, _, group, queries, dk = problem.q.shape
        dv = problem.v.shape[3]

        # A lane takes about eight dimensions of a row.
        self.team = min(max(ceil_pow2(max(dk, dv)) // 8, 8), limits.subgroup_size if self.subgroups else 32)
        self.vectors = ceil_div(dk, 4 * self.team), ceil_div(dv, 4 * self.team)
        # Vectors of one operand that a lane can keep. A CPU spills to its cache cheaply.
        registers = 16 if limits.software and self.subgroups else 8
        self.rows = min(self.team, floor_pow2(registers // max(2, *self.vectors)))
        if role == "backward_keys":
            # It keeps four operands, and eight rows of them take LLVM four seconds to compile.
            self.rows = min(self.rows, 4)
        if limits.software:
            self.workgroup = 32
        else:
            self.workgroup = 128 if self.subgroups or limits.shared_bytes >= 32768 else 64
        capacity = self.workgroup // self.team * self.rows

        if role == "backward_keys":
            self.tile = {"heads": 1, "keys": capacity}
        elif role == "forward" and queries <= _FEW_QUERIES and problem.length > _FEW_KEYS:
            self.tile = {"heads": min(ceil_pow2(group), capacity), "queries": 1}
        else:
            heads = min(max(1, group & -group), max(1, capacity // 8))
            self.tile = {"heads": heads, "queries": capacity // heads}
        self.kept, self.streamed = ("keys", "queries") if role == "backward_keys" else ("queries", "keys")
        self._lengths = {"queries": queries, "keys": problem.length}
        tile_rows = self.tile["heads"] * self.tile[self.kept]
        self.rows = min(self.rows, tile_rows)
        self.key_teams = self.workgroup // self.team * self.rows // tile_rows
        self.block = max(MASK_TILE, 4 * self.key_teams)
        self.shortest = max(256, 32 * self.key_teams)
        # Only a window shortens what a tile visits; without one it may have to visit everything.
        windowed = self.skips and problem.window < problem.length
        self.reach = problem.window + self.tile[self.kept] + self.block if windowed else UNLIMITED

    def parts(self, planner: Planner, state_bytes: int) -> int:
        """Into how many shares to divide the streamed axis."""
        batch, kv_heads, group, _, _ = self.problem.q.shape
        kept, streamed = self._lengths[self.kept], self._lengths[self.streamed]
        groups = batch * kv_heads * ceil_div(group, self.tile["heads"]) * ceil_div(kept, self.tile[self.kept])
        return planner.parts(groups, min(streamed, self.reach), self.shortest, state_bytes)

    def kernel(self, more: dict[str, Operand], parts: int = 0, **constants: Constant) -> Kernel:
        problem = self.problem
        used = (..., slice(problem.length), slice(None))
        operands = {
            "q": read(problem.q, f"{ROWS} dk", vector=True),
            "k": read(problem.k.index(used), "batch kv_heads keys dk", vector=True),
            "v": read(problem.v.index(used), "batch kv_heads keys dv", vector=True),
        }
        if problem.mask:
            # Not as vectors: whether they are aligned changes with every length.
            operands["mask"] = read(problem.mask.index(used[:2]), f"{ROWS} keys")
        if problem.kinds:
            operands["kinds"] = read(problem.kinds, "batch kv_heads heads kind_rows kind_cols")
        mask_heads = self.tile["heads"] if problem.kinds and problem.kinds.shape[2] > 1 else 1

        dk, dv = problem.q.shape[4], problem.v.shape[3]
        over_dk, over_dv = _PRODUCTS[self.role]
        visible = problem.visible if self.skips else 1
        scores = math.prod(problem.q.shape[:4]) * problem.length * visible
        streamed = self._lengths[self.streamed]
        tile = {"batch": 1, "kv_heads": 1, **({"parts": 1} if parts else {}), **self.tile}
        return Kernel(
            f"attention/{self.role}.wgsl.j2",
            Tiling(self.workgroup, tile, self._shared()),
            operands | more,
            Reduction(
                self.streamed,
                lambda n: self._steps(ceil_div(n, max(1, parts)), mask_heads),
                self.reach,
                _LONGEST_SUM * self.key_teams * max(1, parts),
            ),
            constants={
                "TEAM": self.team,
                "ROWS": self.rows,
                "KEY_TEAMS": self.key_teams,
                "K_VECTORS": self.vectors[0],
                "V_VECTORS": self.vectors[1],
                "BLOCK": self.block,
                "PITCH": self.workgroup + 1,
                "MASK_TILE": MASK_TILE,
                "MASK_HEADS": mask_heads,
                "ragged_k": dk % (4 * self.team) != 0,
                "ragged_v": dv % (4 * self.team) != 0,
                "skips": self.skips,
                **constants,
            },
            params={**problem.params, "all_parts": parts},
            positions=("kv_heads", "heads", "queries", "keys", *(["parts"] if parts else [])),
            flops=2 * scores * (over_dk * dk + over_dv * dv),
            unevenness=min(streamed, self.reach) / max(streamed * visible, 1e-9),
            subgroups=self.subgroups,
        )

    def _shared(self) -> dict[str, tuple[str, int]]:
        if self.subgroups:
            return {}
        products = 1 if self.role == "forward" else 2
        # One vector of padding per row puts the rows that a team reads on different banks.
        return {
            "slices": ("vec4<f32>", products * self.rows * (self.workgroup + 1)),
            "handouts": ("vec4<f32>", 2 * self.workgroup),
        }

    def _steps(self, streamed: int, mask_heads: int) -> int:
        per_step = 1 if self.subgroups else 1 + 2 * (self.team + 1)
        per_block = 2 + self.block // (4 * self.key_teams) * per_step
        if self.problem.kinds:
            spans = [ceil_div(length, MASK_TILE) + 3 for length in (self.tile[self.kept], self.block)]
            per_block += 1 + mask_heads * spans[0] * spans[1]
        return (ceil_div(streamed, self.block) + 1) * per_block


def merge_kernel(template: str, operands: dict[str, Operand]) -> Kernel:
    """A kernel that joins each row's parts, 16 lanes to a row."""
    # It goes through the parts once for the row, and once for each 64 of up to 256 dimensions.
    reduction = Reduction("parts", lambda parts: 5 * (parts + 2))
    return Kernel(
        f"attention/{template}.wgsl.j2", Tiling(64, {"rows": 4}), operands, reduction, {"ACROSS": 16}
    )
