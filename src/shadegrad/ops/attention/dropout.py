"""Gives each query the seeds of its dropout mask. attention/dropout.wgsl.j2 explains how they are used."""

from shadegrad.core.kernel import Kernel, Tiling, read, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops.attention.problem import Problem
from shadegrad.ops.attention.scheme import ROWS
from shadegrad.ops.frames.threefry import key_operand

_WORKGROUP = 64


def add_seeds(planner: Planner, problem: Problem, facts: View) -> None:
    """Fills the last four of each query's `facts`: two seeds, a zero, and `kv_length` if that is a tensor."""
    assert problem.dropout_key
    operands = {
        "key": key_operand(problem.dropout_key),
        "seeds": write(facts.index((..., slice(-4, None))), f"{ROWS} fact", vector=True),
    }
    if problem.lengths:
        operands["lengths"] = read(problem.lengths, "batch")
    tiling = Tiling(_WORKGROUP, {"batch": 1, "kv_heads": 1, "heads": 1, "queries": _WORKGROUP})
    params = {"group": problem.params["group"]}
    planner.add(
        Kernel("attention/seeds.wgsl.j2", tiling, operands, params=params, positions=tuple(ROWS.split()))
    )
