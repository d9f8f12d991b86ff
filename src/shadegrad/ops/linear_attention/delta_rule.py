"""The gated delta rule, forward: linear attention whose state is a matrix for each head."""

from collections.abc import Iterator
from typing import Any

from shadegrad.core.cases import Case, Draw
from shadegrad.core.dtypes import F32, Array
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, update
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops.copy import COPY, add_copy
from shadegrad.ops.linear_attention import cases, reference
from shadegrad.ops.linear_attention.chunks import CHUNK, in_chunks
from shadegrad.ops.linear_attention.delta_rule_backward import BACKWARD
from shadegrad.ops.linear_attention.problem import Problem, describe
from shadegrad.ops.linear_attention.sequences import check_state
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_DIFFERENTIABLE = ("q", "k", "v", "g", "beta")
_QUADS = 4
"""In decoding a workgroup takes 16 columns of the state, so 16 heads of 128 make 128 workgroups."""


def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    *,
    state: Tensor | None = None,
    scale: float | None = None,
    l2_norm: bool = False,
    head_order: str = "grouped",
    bounds: Any = None,
    lengths: Any = None,
) -> Tensor:
    """For each token in turn: S *= exp(g); S += outer(k, beta * (v - k @ S)); the result is scale * q @ S.

    q and k are [B, T, Hk, Dk], v and the result [B, T, Hv, Dv], and g and beta [B, T, Hv]. S starts as zeros,
    or as `state`, [B, Hv, Dk, Dv], which is updated in place. `scale` defaults to Dk ** -0.5. `l2_norm` first
    divides each query and key by sqrt(its sum of squares + 1e-6). Value head h has the key head
    h // (Hv / Hk), or h % Hk if `head_order` is "tiled".

    `bounds` keeps packed examples apart, as in `attention`. `lengths`, i32 [B], counts each sequence's real
    tokens. The others give zeros and leave the state alone.
    """
    check_state("gated_delta_rule", state)
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    inputs |= {"state": state, "bounds": bounds, "lengths": lengths}
    results = GATED_DELTA_RULE.run(inputs, scale=scale, l2_norm=l2_norm, head_order=head_order)
    result: Tensor = results if state is None else results[0]
    return result


def _add_recurrent(planner: Planner, problem: Problem, result: View, state: View | None) -> None:
    by_head, slices = problem.by_head, 8 if problem.dk <= 32 else 32
    held = state or planner.new(problem.state_shape)
    operands = {
        "q": read(by_head(problem.q, 2), "... tokens dk", vector=True),
        "k": read(by_head(problem.k, 2), "... tokens dk", vector=True),
        "v": read(by_head(problem.v, 2), "... tokens dv", vector=True),
        "g": read(by_head(problem.g, 2), "... tokens"),
        "beta": read(by_head(problem.beta, 2), "... tokens"),
        "state": update(by_head(held, 1), "... dk dv", vector=True),
        "result": update(by_head(result, 2), "... tokens dv", vector=True),
    } | problem.sequences.operands(2)
    lanes = slices * _QUADS
    shared = {"shares": ("vec4<f32>", 3 * lanes), "totals": ("vec4<f32>", 3 * _QUADS)}
    planner.add(
        Kernel(
            "linear_attention/recurrent.wgsl.j2",
            Tiling(lanes, {"dv": 4 * _QUADS}, shared),
            operands | problem.sequences.check(planner, operands),
            Reduction("tokens", lambda tokens: tokens * (slices + 3) + 1),
            constants=problem.constants(planner.limits)
            | {"QUADS": _QUADS, "BLOCKS": ceil_div(problem.dk, 4 * slices)},
            params=problem.params | {"has_state": int(state is not None)},
            positions=("tokens",),
            flops=7 * problem.dk * result.size,
        )
    )


def _add_chunked(planner: Planner, problem: Problem, result: View, state: View | None) -> None:
    problem.sequences.check(planner)
    # A narrow state is rounded once, and not after each launch.
    narrow = state if state and state.dtype != F32 else None
    held = COPY.plan(planner, narrow, dtype=F32) if narrow else state or planner.new(problem.state_shape)
    for chunks in in_chunks(planner, problem, 0, problem.sequences.tokens):
        tables = chunks.add_tables(backward=False)
        with chunks.output(result) as own:
            chunks.add_scan(tables, chunks.values, held, bool(state or chunks.start), result=own)
    if narrow:
        add_copy(planner, held, narrow)


class GatedDeltaRule(Op):
    """With a state, that is its second result."""

    name = "gated_delta_rule"
    aliases = ("GATED_DELTA_NET",)
    saves = dict.fromkeys(_DIFFERENTIABLE, (*_DIFFERENTIABLE, "bounds", "lengths"))

    def plan(self, planner: Planner, state: View | None = None, **arguments: Any) -> list[View]:
        problem = describe(self.name, state=state, **arguments)
        result = planner.new(problem.v.shape, problem.v.dtype)
        if not result.size:
            problem.sequences.check(planner)
        elif problem.sequences.tokens < CHUNK and not problem.sequences.bounds:
            _add_recurrent(planner, problem, result, state)
        else:
            _add_chunked(planner, problem, result, state)
        return [result, state] if state else [result]

    def reference(self, **arguments: Any) -> tuple[Array, ...]:
        return reference.delta_rule(**arguments)

    def dependent_inputs(self, **arguments: Any) -> dict[str, Array]:
        return cases.delta_rule_inputs(**arguments)

    def gradient(self, grad: Tensor, wanted: frozenset[str], **arguments: Any) -> dict[str, Tensor]:
        # The tape refuses a call that changes its state, so one that gets here had no tokens.
        arguments.pop("state", None)
        return dict(zip(_DIFFERENTIABLE, BACKWARD(grad=grad, **arguments), strict=True))

    def cases(self) -> Iterator[Case]:
        return cases.delta_rules()

    def grad_cases(self) -> Iterator[Case]:
        return cases.delta_rule_gradients()

    def perf_cases(self) -> Iterator[Case]:
        return cases.delta_rule_timings()

    def draw(self, draw: Draw) -> Case:
        return cases.draw_delta_rule(draw, backward=False)


GATED_DELTA_RULE = register(GatedDeltaRule())
