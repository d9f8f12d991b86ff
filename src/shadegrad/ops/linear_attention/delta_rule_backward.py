"""The gated delta rule, backward. The forward pass keeps nothing, so the states are worked out again."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shadegrad.core.cases import Case, Draw
from shadegrad.core.dtypes import Array
from shadegrad.core.integers import ceil_div, round_up
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.copy import COPY
from shadegrad.ops.linear_attention import cases, reference
from shadegrad.ops.linear_attention.chunks import (
    CHUNK,
    KEYS,
    LINKS,
    PITCH,
    TABLES,
    VALUES,
    Chunks,
    flat_tokens,
    in_chunks,
)
from shadegrad.ops.linear_attention.problem import Problem, describe
from shadegrad.ops.linear_attention.sequences import along
from shadegrad.runtime.op import Op, register

_SHORTEST_STRETCH, _MOST_STRETCHES = 2048, 16
"""Only one stretch of tokens at a time has a state and its gradient for each chunk."""
_TEAM = 16


class _Gradients(NamedTuple):
    q: View
    k: View
    v: View
    g: View
    beta: View


def _add_join(chunks: Chunks, shares: View, x: View, scale: float, result: View) -> None:
    problem = chunks.problem
    own_x, own_result = (along(each, 1, chunks.tokens).transpose(1, 2) for each in (x, result))
    operands = {
        "shares": read(problem.by_head(shares, 2).transpose(2, 3), "... tokens heads dk", vector=True),
        "x": read(own_x, "... tokens dk", vector=True),
        "result": write(own_result, "... tokens dk", vector=True),
    }
    chunks.planner.add(
        Kernel(
            "linear_attention/join_heads.wgsl.j2",
            Tiling(4 * _TEAM, {"tokens": 4}, {"exchange": ("vec2<f32>", 4 * _TEAM)}),
            operands | problem.sequences._replace(bounds=None).operands(1),
            Reduction("heads", lambda heads: 2 * ceil_div(problem.dk, 4 * _TEAM) * (heads + 2) + 8),
            constants=problem.constants(chunks.planner.limits),
            params=problem.params | {"scale": scale, "start": chunks.start},
            positions=("tokens",),
            flops=2 * shares.size + 8 * own_x.size,
        )
    )


def _add_gradients(chunks: Chunks, grad: View, tables: View, traces: View, results: _Gradients) -> None:
    """All but v's, which the scan gives."""
    planner, problem = chunks.planner, chunks.problem
    batch, heads, dk, dv = problem.state_shape
    shares = planner.new((batch, chunks.count, chunks.rows, heads, 2, dk))
    shared = {
        "slab": ("vec4<f32>", 12 * PITCH),
        "weights": ("f32", CHUNK * PITCH),
        "terms": ("f32", CHUNK * PITCH),
        "facts": ("f32", (LINKS - CHUNK) * CHUNK),
    }
    with chunks.output(results.g) as dg, chunks.output(results.beta) as dbeta:
        operands = {
            "q": read(chunks.queries, KEYS, vector=True),
            "k": read(chunks.keys, KEYS, vector=True),
            "grad": read(grad, VALUES, vector=True),
            "tables": read(tables, TABLES),
            "traces": read(traces, "... chunks sides traced dv", vector=True),
            "shares": write(problem.by_head(shares, 3), "... chunks rows sides dk", vector=True),
            "dg": write(dg, "... chunks rows"),
            "dbeta": write(dbeta, "... chunks rows"),
        }
        planner.add(
            Kernel(
                "linear_attention/chunk_gradients.wgsl.j2",
                Tiling(4 * CHUNK, {"chunks": 1}, shared),
                operands,
                constants=chunks.constants,
                flops=chunks.flops(6 * dk * dv + 4 * CHUNK * (dk + dv)),
            )
        )
    _add_join(chunks, along(flat_tokens(shares), -2, 0), problem.q, problem.scale, results.q)
    _add_join(chunks, along(flat_tokens(shares), -2, 1), problem.k, 1.0, results.k)


def _add_backward(planner: Planner, problem: Problem, grad: View, results: _Gradients) -> None:
    tokens = problem.sequences.tokens
    length = max(_SHORTEST_STRETCH, round_up(ceil_div(tokens, _MOST_STRETCHES), CHUNK))
    stretches = [in_chunks(planner, problem, at, min(at + length, tokens)) for at in range(0, tokens, length)]
    tables = {chunks: chunks.add_tables(backward=True) for stretch in stretches for chunks in stretch}

    # A first pass finds the state at the start of each stretch.
    states = [planner.new(problem.state_shape)]
    for (chunks,) in stretches[:-1]:
        states.append(COPY.plan(planner, states[-1]) if chunks.start else planner.new(problem.state_shape))
        chunks.add_scan(tables[chunks], chunks.values, states[-1], chunks.start > 0)

    state_grad = planner.new(problem.state_shape)
    for stretch, state in zip(stretches[::-1], states[::-1], strict=True):
        traces = {chunks: chunks.scratch(2, CHUNK + problem.dk, problem.dv) for chunks in stretch}
        for chunks in stretch:
            trace = along(traces[chunks], -3, 0)
            chunks.add_scan(tables[chunks], chunks.values, state, chunks.start > 0, trace=trace)
        for chunks in stretch[::-1]:
            own, trace = chunks.input(grad), along(traces[chunks], -3, 1)
            has_later = chunks.tokens.stop < tokens
            with chunks.output(results.v) as dv:
                chunks.add_scan(
                    tables[chunks], own, state_grad, has_later, result=dv, trace=trace, backwards=True
                )
            _add_gradients(chunks, own, tables[chunks], traces[chunks], results)


class GatedDeltaRuleBackward(Op):
    """The gradients of q, k, v, g and beta."""

    name = "gated_delta_rule_backward"
    backward_of = ("gated_delta_rule",)

    def plan(self, planner: Planner, grad: View, **arguments: Any) -> tuple[View, ...]:
        problem = describe(self.name, state=None, **arguments)
        checks.typed("grad", grad)
        checks.shaped("grad", grad, problem.v.shape, "the shape of v")
        inputs = problem.q, problem.k, problem.v, problem.g, problem.beta
        results = _Gradients(*(planner.new(each.shape, each.dtype) for each in inputs))
        if grad.size:
            _add_backward(planner, problem, grad, results)
        return tuple(results)

    def reference(self, **arguments: Any) -> tuple[Array, ...]:
        return reference.delta_rule_backward(**arguments)

    def dependent_inputs(self, **arguments: Any) -> dict[str, Array]:
        return cases.delta_rule_inputs(**arguments)

    def cases(self) -> Iterator[Case]:
        return cases.with_grad("v", cases.delta_rules())

    def perf_cases(self) -> Iterator[Case]:
        return cases.with_grad("v", cases.delta_rule_timings())

    def draw(self, draw: Draw) -> Case:
        return cases.draw_delta_rule(draw, backward=True)


BACKWARD = register(GatedDeltaRuleBackward())
