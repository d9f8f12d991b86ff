"""Sizes the teams of lanes that attention's kernels work in without matrix units."""

from collections.abc import Iterator

from shadegrad.core.integers import ceil_div, ceil_pow2, floor_pow2, round_up
from shadegrad.core.kernel import Constant
from shadegrad.core.limits import Limits
from shadegrad.ops.attention.mask_tiles import MASK_TILE
from shadegrad.ops.attention.problem import Problem
from shadegrad.ops.attention.scheme import FEW_QUERIES, USUAL_HEAD_SIZE, Role, Scheme

_FEW_KEYS = 32
"""Splitting so few saves less than the dispatch that merges them costs."""


def _spares_registers(limits: Limits, problem: Problem, role: Role) -> bool:
    """Decoding waits for memory, so on any GPU it gains from having more subgroups in flight."""
    return limits.is_tight or (
        role == "forward" and problem.q.shape[3] <= FEW_QUERIES and not limits.software
    )


def _team(limits: Limits, size: int, subgroups: bool, tight: bool) -> int:
    """The lanes that share a row. Each takes about eight dimensions, or four to spare registers."""
    each = 4 if tight else 8
    if size <= USUAL_HEAD_SIZE:
        widest = 32 if not subgroups else limits.subgroup_size if limits.software else 64
        return min(max(ceil_pow2(size) // each, 8), widest)
    if limits.software:
        return 32
    # Whole subgroups of any GPU.
    return min(round_up(ceil_div(size, each), 64), floor_pow2(limits.invocations))


class Teams(Scheme):
    """attention/teams.wgsl.j2 explains the scheme."""

    longest = 8192

    def __init__(
        self, limits: Limits, problem: Problem, role: Role, subgroups: bool, workgroup: int, registers: int
    ) -> None:
        """`registers` is how many vectors of one operand a lane keeps."""
        super().__init__(limits, problem, role)
        _, _, group, queries, dk = problem.q.shape
        dv = problem.v.shape[3]

        tight = _spares_registers(limits, problem, role)
        self.subgroups, self.team = subgroups, _team(limits, self.head_size, subgroups, tight)
        self.workgroup = workgroup = self.team * max(1, workgroup // self.team)
        if subgroups:
            self.shuffled = min(self.team, limits.subgroup_size, 32)
        else:
            self.shuffled = self.team if self.team <= 32 else 16
        self.vectors = ceil_div(dk, 4 * self.team), ceil_div(dv, 4 * self.team)
        self.rows = min(self.shuffled, floor_pow2(registers // max(2 - tight, *self.vectors)))
        if limits.is_tight and (role != "forward" or queries <= FEW_QUERIES):
            self.rows = max(1, self.rows // 2)
        elif role == "backward_keys":
            # It keeps four operands, and eight rows of them take LLVM four seconds to compile.
            self.rows = min(self.rows, 4)
        self.reloads = limits.is_tight and self.head_size > USUAL_HEAD_SIZE
        capacity = workgroup // self.team * self.rows

        if role == "backward_keys":
            self.tile = {"heads": 1, "keys": capacity}
        elif role == "forward" and queries <= FEW_QUERIES and problem.length > _FEW_KEYS:
            self.tile = {"heads": min(ceil_pow2(group), capacity), "queries": 1}
        else:
            heads = min(max(1, group & -group), max(1, capacity // 8))
            self.tile = {"heads": heads, "queries": capacity // heads}
        tile_rows = self.tile["heads"] * self.tile[self.kept]
        self.rows = min(self.rows, tile_rows)
        self.key_teams = workgroup // self.team * self.rows // tile_rows
        self.block = max(MASK_TILE, 4 * self.key_teams)

    def shared(self) -> dict[str, tuple[str, int]]:
        products = 1 if self.role == "forward" else 2
        arrays = {}
        if not self.subgroups:
            # One vector of padding per row puts the rows that a team reads on different banks.
            arrays["slices"] = ("vec4<f32>", products * self.rows * (self.workgroup + 1))
            arrays["handouts"] = ("vec4<f32>", 2 * self.workgroup)
            if self.team > self.shuffled:
                arrays["subtotals"] = ("vec4<f32>", products * self.rows * self.workgroup // self.shuffled)
        elif self.team > self.shuffled:
            arrays["slices"] = ("vec4<f32>", products * self.workgroup)
        if self.key_teams > 1:
            arrays["states"] = ("vec2<f32>", self.workgroup // self.team * self.rows)
            arrays["shares"] = ("vec4<f32>", max(1, self.vectors[1]) * self.workgroup)
        return arrays

    def _constants(self) -> dict[str, Constant]:
        return {
            "TEAM": self.team,
            "SHUFFLED": self.shuffled,
            "ROWS": self.rows,
            "KEY_TEAMS": self.key_teams,
            "K_VECTORS": self.vectors[0],
            "V_VECTORS": self.vectors[1],
            "PITCH": self.workgroup + 1,
            "reloads": self.reloads,
            "ragged_k": self.problem.q.shape[4] % (4 * self.team) != 0,
            "ragged_v": self.problem.v.shape[3] % (4 * self.team) != 0,
        }

    def _steps(self, blocks: int) -> int:
        exchanges = (self.team // self.shuffled, 1 if self.subgroups else self.shuffled)
        per_step = 1 + sum(2 * (length + 1) for length in exchanges if length > 1)
        joining = (self.rows + 1) * (self.key_teams + 1)
        return blocks * (2 + self.block // (4 * self.key_teams) * per_step) + joining


def team_schemes(limits: Limits, problem: Problem, role: Role, schedule: str) -> Iterator[tuple[str, Scheme]]:
    """The default for a schedule, and then its neighbours that fit."""
    subgroups = schedule == "subgroup"
    # A CPU spills to its cache cheaply.
    registers = 16 if limits.software and subgroups else 4 if _spares_registers(limits, problem, role) else 8
    workgroup = 32 if limits.software else 128 if subgroups or limits.shared_bytes >= 32768 else 64
    default = Teams(limits, problem, role, subgroups, workgroup, registers)
    while registers > 1 and not default.fits(limits):
        # The wide team of a large head may need too much shared memory for its rows.
        registers //= 2
        default = Teams(limits, problem, role, subgroups, workgroup, registers)
    yield schedule, default
    others = {
        "more lanes": (2 * workgroup, registers),
        "fewer rows": (workgroup, registers // 2),
        "more rows": (workgroup, min(16, 2 * registers)),
    }
    for name, sizes in others.items() if subgroups or "subgroups" not in limits.features else ():
        other = Teams(limits, problem, role, subgroups, *sizes)
        if other.fits(limits) and (other.workgroup, other.rows) != (default.workgroup, default.rows):
            yield f"{schedule}, {name}", other
