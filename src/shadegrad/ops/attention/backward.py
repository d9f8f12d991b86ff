"""Flash attention, backward. Weights are recomputed from lse, and every sum has one owner: no atomics."""

from collections.abc import Iterator
from typing import Any

from shadegrad.core.cases import Case, Draw, Input
from shadegrad.core.dtypes import F32, Array
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Operand, read, update, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.attention import cases, reference
from shadegrad.ops.attention.choice import ATTENTION_SCHEDULES, choose_scheme
from shadegrad.ops.attention.dropout import add_seeds
from shadegrad.ops.attention.problem import Problem, describe, new_like
from shadegrad.ops.attention.scheme import ROWS, merge_kernel
from shadegrad.ops.copy import reshaped
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.lookup import check_range
from shadegrad.ops.frames.rows import Rows
from shadegrad.ops.frames.sums import add_row_sums
from shadegrad.ops.scores import as_mask
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor


def attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool = False,
    window: int | None = None,
    sinks: Any = None,
    softcap: float | None = None,
    alibi_max_bias: float = 0.0,
    kv_length: Any = None,
    bounds: Any = None,
    grad_lse: Any = None,
    dropout: float = 0.0,
    dropout_key: Any = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """dq, dk and dv in the type of `q`, and dsinks in f32 or None. `out` and `lse` are the forward's.

    `grad` is the gradient of `out`, and `grad_lse`, if the loss also depends on `lse`, is that of `lse`.
    With `dropout`, both passes must be given the same `dropout_key`.
    """
    tensors = {"grad": grad, "q": q, "k": k, "v": v, "out": out, "lse": lse, "grad_lse": grad_lse}
    tensors["dropout_key"] = dropout_key
    gradients: tuple[Tensor, Tensor, Tensor, Tensor | None] = BACKWARD.run(
        tensors | {"mask": as_mask(mask), "sinks": sinks, "kv_length": kv_length, "bounds": bounds},
        scale=scale,
        causal=causal,
        window=window,
        softcap=softcap,
        alibi_max_bias=alibi_max_bias,
        dropout=dropout,
    )
    return gradients


def _padded(dims: int) -> int:
    return ceil_div(dims, 4) * 4


def _new_facts(planner: Planner, problem: Problem) -> View:
    """Four numbers per query, and then dropout's seeds. They keep the large kernels within eight bindings."""
    facts = planner.new((*problem.q.shape[:-1], 8 if problem.dropout_key else 4))
    if problem.dropout_key:
        add_seeds(planner, problem, facts)
    return facts


def _unseeded(facts: View) -> View:
    return facts.index((..., slice(4)))


def _row_facts(
    planner: Planner, problem: Problem, grad: View, out: View, lse: View, grad_lse: View | None
) -> View:
    facts = _new_facts(planner, problem)
    row_inputs = {"lse": lse.insert(-1)}
    if grad_lse:
        row_inputs["grad_lse"] = problem.by_group(grad_lse).insert(-1)
    if problem.sinks:
        row_inputs["sinks"] = problem.sinks.insert(-1).insert(-1)
    if problem.lengths:
        row_inputs["lengths"] = problem.lengths.pad(5).transpose(0, -1)
    inputs = {"grad": grad, "result": out}
    row_outputs = {"facts": _unseeded(facts)}
    Rows("attention/backward_rows.wgsl.j2", out.shape, inputs, {}, row_inputs, row_outputs).add_to(planner)
    return facts


def _inputs(grad: View, facts: View) -> dict[str, Operand]:
    return {"grad": read(grad, f"{ROWS} dv", vector=True), "facts": read(facts, f"{ROWS} fact", vector=True)}


def _add_queries(
    planner: Planner, problem: Problem, grad: View, facts: View, dq: View, d_sinks: View | None
) -> View:
    """Computes dq and each row's part of dsinks; gives the facts again, with each row's true sum."""
    scheme, slots = choose_scheme(planner, problem, "backward_queries", grad), _padded(dq.shape[-1]) + 4
    parts = scheme.parts(planner, 4 * slots)
    sums, settled = planner.new((*dq.shape[:-1], parts, slots)), _new_facts(planner, problem)
    partial = _inputs(grad, facts) | {"sums": update(sums, f"{ROWS} parts slots", vector=True)}
    merge = {
        "sums": read(sums, "... rows parts slots", vector=True),
        "facts": read(_unseeded(facts), "... rows fact", vector=True),
        "settled": write(_unseeded(settled), "... rows fact", vector=True),
        "dq": write(dq, "... rows dk", vector=True),
    }
    if d_sinks:
        merge["d_sinks"] = write(d_sinks, "... rows")
    planner.add(
        scheme.kernel(partial, parts, has_lengths=bool(problem.lengths)),
        merge_kernel("backward_merge", merge),
    )
    return settled


def _add_keys(planner: Planner, problem: Problem, grad: View, facts: View, dk: View, dv: View) -> None:
    (batch, kv_heads, group, queries, _), length = problem.q.shape, problem.length
    scheme = choose_scheme(planner, problem, "backward_keys", grad)
    slots = _padded(dk.shape[-1]) + _padded(dv.shape[-1])
    parts = scheme.parts(planner, 4 * group * slots)
    # Each query head sums for itself, which keeps a GPU busy when KV heads are few.
    sums = planner.new((batch, kv_heads, length, group * parts, slots))
    state = update(sums.unflatten(3, group, parts), "batch kv_heads keys heads parts slots", vector=True)
    if group:
        has_lengths = bool(problem.lengths and queries)
        planner.add(scheme.kernel(_inputs(grad, facts) | {"sums": state}, parts, has_lengths=has_lengths))
    merge = {"sums": read(sums, "... rows parts slots", vector=True)}
    for name, result in (("dk", dk), ("dv", dv)):
        merge[name] = write(result.index((..., slice(length), slice(None))), f"... rows {name}", vector=True)
        if length < result.shape[2]:
            add_fill(planner, result.index((..., slice(length, None), slice(None))), 0)
    planner.add(merge_kernel("backward_keys_merge", merge))


class AttentionBackward(Op):
    name = "attention_backward"
    backward_of = ("attention",)
    aliases = ("FLASH_ATTN_BACK", "FLASH_ATTN_EXT_BACK")
    schedules = ATTENTION_SCHEDULES
    numbers = ("kv_length",)

    def plan(
        self,
        planner: Planner,
        grad: View,
        q: View,
        k: View,
        v: View,
        out: View,
        lse: View,
        grad_lse: View | None = None,
        **options: Any,
    ) -> list[View | None]:
        problem = describe(planner, q, k, v, **options)
        batch, heads, queries, _ = q.shape
        for name, view in (("grad", grad), ("out", out)):
            checks.typed(name, view)
            checks.shaped(
                name, view, (batch, heads, queries, v.shape[3]), "the shape of the forward's result"
            )
        checks.typed("lse", lse, [F32])
        checks.shaped("lse", lse, (batch, heads, queries), "as return_lse gives it")
        if grad_lse:
            checks.typed("grad_lse", grad_lse)
            checks.shaped("grad_lse", grad_lse, lse.shape, "the shape of lse")
        problem.check_lengths_as_facts()
        if problem.lengths:
            check_range(planner, problem.lengths, problem.length, problem.complaint)

        dq, dk, dv = (new_like(planner, view, view.shape, q.dtype) for view in (q, k, v))
        # Heads first, so that each head's sum runs along one row.
        by_head = planner.new((heads, batch, queries)) if problem.sinks else None
        grad, out, lse = (problem.by_group(view) for view in (grad, out, lse))
        facts = _row_facts(planner, problem, grad, out, lse, grad_lse)
        sink_rows = by_head and problem.by_group(by_head.transpose(0, 1))
        settled = _add_queries(planner, problem, grad, facts, problem.by_group(dq), sink_rows)
        _add_keys(planner, problem, grad, settled, dk, dv)
        if not by_head:
            return [dq, dk, dv, None]
        d_sinks = planner.new((heads,))
        add_row_sums(planner, reshaped(planner, by_head, (heads, batch * queries)), d_sinks)
        return [dq, dk, dv, d_sinks]

    def reference(self, lse: Array, **arguments: Any) -> tuple[Array | None, ...]:
        return reference.backward(**arguments)

    def dependent_inputs(
        self, grad: Array, out: Array, lse: Array, grad_lse: Array | None = None, **arguments: Any
    ) -> dict[str, Array]:
        return dict(zip(("out", "lse"), reference.forward(**arguments), strict=True)) | cases.spoil_unused(
            **arguments
        )

    def _case(self, forward: Case, draw: Draw | None = None) -> Case:
        q, v = forward.inputs["q"], forward.inputs["v"]
        shape = (*q.shape[:3], v.shape[3])
        grad, out = (
            draw.tensor(name, shape, [q.dtype]) if draw else Input(shape, q.dtype) for name in ("grad", "out")
        )
        lse = draw.tensor("lse", shape[:3], [F32]) if draw else Input(shape[:3])
        if draw:
            grad_lse = draw.tensor("grad_lse", shape[:3]) if draw.flag("through_lse") else None
        else:
            # Cases with sinks have a shader of their own for the rows anyway.
            grad_lse = (
                Input(shape[:3]) if "softcap" in forward.options and "sinks" in forward.inputs else None
            )
        return Case(grad=grad, **forward.inputs, out=out, lse=lse, grad_lse=grad_lse, **forward.options)

    def cases(self) -> Iterator[Case]:
        return map(self._case, cases.backward())

    def perf_cases(self) -> Iterator[Case]:
        return map(self._case, cases.prefill_timings())

    def tuning_cases(self) -> Iterator[Case]:
        return map(self._case, cases.prefill_tunings())

    def draw(self, draw: Draw) -> Case:
        return self._case(cases.draw(draw), draw)


BACKWARD = register(AttentionBackward())
