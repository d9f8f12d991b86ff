"""Chooses how one of attention's kernels multiplies, and tells the tuner what else would do."""

from shadegrad.core.dtypes import F16
from shadegrad.core.integers import ceil_pow2
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops.attention.matrices import matrix_schemes
from shadegrad.ops.attention.problem import Problem
from shadegrad.ops.attention.scheme import FEW_QUERIES, Role, Scheme
from shadegrad.ops.attention.teams import team_schemes
from shadegrad.ops.frames.matmul_schedules import storage_kind

ATTENTION_SCHEDULES = (*SCHEDULES, "matrix")


def choose_scheme(planner: Planner, problem: Problem, role: Role, grad: View | None = None) -> Scheme:
    limits, few = planner.limits, problem.q.shape[3] <= FEW_QUERIES
    types = {view.dtype for view in (problem.q, problem.k, problem.v, grad) if view}
    # Products of f16 are exact, and rounding the weights costs no more than storing an f16 result does.
    may_round = planner.precision == "fast" or types == {F16}
    schedules = planner.schedules("matrix", "subgroup", "portable")
    # A CPU only imitates matrix units, too slowly to be worth timing.
    on_matrices = (
        limits.matrix_attention and may_round and not few and (schedules == ["matrix"] or not limits.software)
    )

    def offered(names: list[str]) -> dict[str, Scheme]:
        options: dict[str, Scheme] = {}
        for schedule in names:
            if schedule != "matrix":
                options.update(team_schemes(limits, problem, role, schedule))
            elif on_matrices:
                options.update(matrix_schemes(limits, problem, role, grad))
        return options

    options = offered(schedules) or offered(planner.schedules("subgroup", "portable"))
    size = max(64, ceil_pow2(max(problem.q.shape[4], problem.v.shape[3])))
    kind = "f16" if types == {F16} else storage_kind(problem.k.dtype)
    key = f"attention {role} {size} {'few' if few else 'many'} {kind} {planner.precision}"
    return planner.choose(key, options)
