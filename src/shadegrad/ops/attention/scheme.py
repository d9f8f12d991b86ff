"""What attention's three large kernels declare alike, however they multiply."""

import math
from abc import ABC, abstractmethod
from typing import Literal

from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Constant, Kernel, Operand, Reduction, Tiling, read
from shadegrad.core.limits import UNLIMITED, Limits, MatrixUnit
from shadegrad.core.planner import Planner
from shadegrad.ops.attention.mask_tiles import MASK_TILE
from shadegrad.ops.attention.problem import Problem

ROWS = "batch kv_heads heads queries"
Role = Literal["forward", "backward_queries", "backward_keys"]

FEW_QUERIES = 4
USUAL_HEAD_SIZE = 256
"""Larger heads are spread over more lanes, and leave a workgroup few rows."""
_MATMULS = {"forward": (1, 1), "backward_queries": (2, 1), "backward_keys": (2, 2)}
"""Matmuls over Dk and over Dv."""


class Scheme(ABC):
    """One kernel's sizes. A workgroup keeps a tile of queries, or keys, and streams the others past it."""

    folder = "attention"
    subgroups = False
    matrices: MatrixUnit | None = None
    key_teams = 1
    """How many sets of lanes share the streamed rows, each with a partial state."""
    longest: int
    """Weights that one state adds up in a launch, beyond which f32 drifts."""
    workgroup: int
    tile: dict[str, int]
    block: int
    """Streamed rows that are shown or hidden together."""

    def __init__(self, limits: Limits, problem: Problem, role: Role) -> None:
        self.problem, self.role = problem, role
        self.skips = "mask_skipping" in limits.features
        self.kept, self.streamed = ("keys", "queries") if role == "backward_keys" else ("queries", "keys")
        self.head_size = max(problem.q.shape[4], problem.v.shape[3])
        self._lengths = {"queries": problem.q.shape[3], "keys": problem.length}

    @abstractmethod
    def shared(self) -> dict[str, tuple[str, int]]: ...

    @abstractmethod
    def _constants(self) -> dict[str, Constant]: ...

    @abstractmethod
    def _steps(self, blocks: int) -> int:
        """A lane's loop iterations, besides those that classify blocks."""

    def _operands(self, operands: dict[str, Operand]) -> dict[str, Operand]:
        """The operands as the body reads them."""
        return operands

    @property
    def shared_bytes(self) -> int:
        return Tiling(self.workgroup, self.tile, self.shared()).shared_bytes

    def fits(self, limits: Limits) -> bool:
        return self.workgroup <= limits.invocations and self.shared_bytes <= limits.shared_bytes

    @property
    def shortest(self) -> int:
        return max(256, 32 * self.key_teams)

    @property
    def reach(self) -> int:
        # Only a window shortens what a tile visits; without one it may have to visit everything.
        windowed = self.skips and self.problem.window < self.problem.length
        return self.problem.window + self.tile[self.kept] + self.block if windowed else UNLIMITED

    def parts(self, planner: Planner, state_bytes: int) -> int:
        """Into how many shares to divide the streamed axis."""
        batch, kv_heads, group, _, _ = self.problem.q.shape
        kept, streamed = self._lengths[self.kept], self._lengths[self.streamed]
        groups = batch * kv_heads * ceil_div(group, self.tile["heads"]) * ceil_div(kept, self.tile[self.kept])
        return planner.parts(groups, min(streamed, self.reach), self.shortest, state_bytes)

    def kernel(self, more: dict[str, Operand], parts: int = 0, *, has_lengths: bool = False) -> Kernel:
        """`has_lengths` says that the operand "facts" holds each batch's number of keys."""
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
        if problem.bounds:
            # An axis of its own is never cut, so a launch can look at any token.
            operands["bounds"] = read(problem.bounds, "batch tokens ends")
        mask_heads, per_kind = 1, 0
        if problem.kinds:
            operands["kinds"] = read(problem.kinds, "batch kv_heads heads kind_rows kind_cols")
            mask_heads = self.tile["heads"] if problem.kinds.shape[2] > 1 else 1
            spans = [ceil_div(length, MASK_TILE) + 3 for length in (self.tile[self.kept], self.block)]
            per_kind = 1 + mask_heads * spans[0] * spans[1]

        def steps(length: int) -> int:
            blocks = ceil_div(length, max(1, parts) * self.block) + 1
            return self._steps(blocks) + blocks * per_kind

        dk, dv = problem.q.shape[4], problem.v.shape[3]
        over_dk, over_dv = _MATMULS[self.role]
        visible = problem.visible if self.skips else 1
        scores = math.prod(problem.q.shape[:4]) * problem.length * visible
        streamed = self._lengths[self.streamed]
        tile = {"batch": 1, "kv_heads": 1, **({"parts": 1} if parts else {}), **self.tile}
        return Kernel(
            f"{self.folder}/{self.role}.wgsl.j2",
            Tiling(self.workgroup, tile, self.shared()),
            self._operands(operands | more),
            Reduction(self.streamed, steps, self.reach, self.longest * self.key_teams * max(1, parts)),
            constants={
                **self._constants(),
                "BLOCK": self.block,
                "MASK_TILE": MASK_TILE,
                "MASK_HEADS": mask_heads,
                "role": self.role,
                "skips": self.skips,
                "has_lengths": has_lengths,
                "drops": bool(problem.dropout_key),
                "has_softcap": problem.params["softcap"] > 0,
            },
            params={**problem.params, "all_parts": parts, "k_size": dk, "v_size": dv},
            positions=("kv_heads", "heads", "queries", "keys", *(["parts"] if parts else [])),
            flops=2 * scores * (over_dk * dk + over_dv * dv),
            unevenness=min(streamed, self.reach) / max(streamed * visible, 1e-9),
            subgroups=self.subgroups,
            matrices=self.matrices,
        )


def merge_kernel(template: str, operands: dict[str, Operand], team: int = 1) -> Kernel:
    """A kernel that joins each row's parts. A row has 16 teams of lanes, which share out its parts."""
    # It goes through the parts once for the row, and once for each 64 dimensions of up to two results.
    passes = 2 + ceil_div(operands["sums"].view.shape[-1], 64)
    reduction = Reduction("parts", lambda parts: passes * (ceil_div(parts, team) + 2))
    tiling = Tiling(64, {"rows": 4})
    if team > 1:
        tiling = Tiling(16 * team, {"rows": 1}, {"exchange": ("vec4<f32>", 16 * team)})
    return Kernel(f"attention/{template}.wgsl.j2", tiling, operands, reduction, {"ACROSS": 16, "TEAM": team})
