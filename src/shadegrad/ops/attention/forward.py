"""Flash attention, forward: an online softmax over tiles, with no score matrix in memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shadegrad.core.cases import Case, Draw
from shadegrad.core.dtypes import Array
from shadegrad.core.kernel import Kernel, read, scatter, update, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.attention import cases, reference
from shadegrad.ops.attention.backward import attention_backward
from shadegrad.ops.attention.choice import ATTENTION_SCHEDULES, choose_scheme
from shadegrad.ops.attention.dropout import add_seeds
from shadegrad.ops.attention.problem import Problem, describe, new_like
from shadegrad.ops.attention.scheme import FEW_QUERIES, ROWS, merge_kernel
from shadegrad.ops.fill import zeros
from shadegrad.ops.frames.lookup import check_range
from shadegrad.ops.scores import as_mask
from shadegrad.runtime import discovery
from shadegrad.runtime.executors.current import current
from shadegrad.runtime.generator import next_key
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_DIFFERENTIABLE = ("q", "k", "v", "sinks")


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool = False,
    window: int | None = None,
    sinks: Any = None,
    softcap: float | None = None,
    alibi_max_bias: float = 0.0,
    kv_length: Any = None,
    return_lse: bool = False,
    bounds: Any = None,
    dropout: float = 0.0,
    dropout_key: Any = None,
) -> Any:
    """softmax(scale * q @ k.mT) @ v, for q [B, H, Q, Dk], k [B, Hkv, K, Dk] and v [B, Hkv, K, Dv].

    `scale` defaults to Dk ** -0.5, and `softcap` then turns a score z into softcap * tanh(z / softcap).
    `mask`, `sinks` and `alibi_max_bias` are as in `softmax`. With `causal` query i sees the keys up to
    i + K - Q, and with `window` the last so many of those. `kv_length`, an int or a tensor [B], stands for K.

    `bounds`, i32 [B, T, 2], keeps packed examples apart in self-attention. It holds, for each token, the
    first token of its example and one past the last.

    `dropout` is the probability that a weight becomes 0 after the softmax; the others are divided by
    1 - dropout. Each call draws a new mask, unless `dropout_key`, i32 [4], names one.

    With `return_lse` the result is a pair, whose second is the log of each row's sum, [B, H, Q].
    Gradients flow through both.
    """
    inputs = {"q": q, "k": k, "v": v, "mask": as_mask(mask), "sinks": sinks}
    inputs |= {"kv_length": kv_length, "bounds": bounds, "dropout_key": dropout_key}
    if dropout_key is None and checks.number("attention: dropout", dropout, 0, 1):
        devices = [each.device for each in inputs.values() if isinstance(each, Tensor)]
        inputs["dropout_key"] = next_key(
            devices[0] if devices else current.executor.device or discovery.device()
        )
    return ATTENTION.run(
        inputs,
        scale=scale,
        causal=causal,
        window=window,
        softcap=softcap,
        alibi_max_bias=alibi_max_bias,
        return_lse=return_lse,
        dropout=dropout,
    )


def _add_kernels(planner: Planner, problem: Problem, result: View, lse: View | None) -> None:
    scheme, dv = choose_scheme(planner, problem, "forward"), result.shape[-1]
    extras = {}
    if problem.dropout_key:
        facts = planner.new((*result.shape[:-1], 4))
        add_seeds(planner, problem, facts)
        extras["facts"] = read(facts, f"{ROWS} fact", vector=True)
    has_lengths = bool(problem.lengths and problem.dropout_key and problem.mask)
    if has_lengths:
        problem.check_lengths_as_facts()
    elif problem.lengths:
        extras["lengths"] = read(problem.lengths, "batch")
    if (problem.lengths or problem.bounds) and not problem.mask:
        extras["error_flag"] = scatter(planner.error_flag(problem.complaint), "words")

    def in_parts(parts: int) -> list[Kernel]:
        sums, softmaxes = (planner.new((*result.shape[:-1], parts, size)) for size in (dv, 2))
        partial = {
            "sums": update(sums, f"{ROWS} parts dv", vector=True),
            "softmaxes": update(softmaxes, f"{ROWS} parts pair"),
        }
        merge = {
            "sums": read(sums, "... rows parts dv", vector=True),
            "softmaxes": read(softmaxes, "... rows parts pair"),
            "result": write(result, "... rows dv", vector=True),
        }
        if problem.sinks:
            merge["sinks"] = read(problem.sinks.insert(-1), "... rows")
        if lse:
            merge["lse"] = write(lse, "... rows")
        # Decoding has few rows and many parts.
        team = 8 if result.shape[3] <= FEW_QUERIES and not planner.limits.software else 1
        return [
            scheme.kernel(extras | partial, parts, has_lengths=has_lengths),
            merge_kernel("merge", merge, team),
        ]

    direct = extras | {"result": write(result, f"{ROWS} dv", vector=True)}
    if problem.sinks:
        direct["sinks"] = read(problem.sinks, "kv_heads heads")
    if lse:
        direct["lse"] = write(lse, ROWS)
    whole = scheme.kernel(direct, has_lengths=has_lengths)
    planner.add_reduction(whole, in_parts, shortest=scheme.shortest, state_bytes=4 * (dv + 2))


class Attention(Op):
    name = "attention"
    aliases = ("FLASH_ATTN_EXT",)
    schedules = ATTENTION_SCHEDULES
    numbers = ("kv_length",)
    saves = dict.fromkeys(
        _DIFFERENTIABLE, (*_DIFFERENTIABLE, "mask", "kv_length", "bounds", "dropout_key", "result", "lse")
    )

    def plan(
        self, planner: Planner, q: View, k: View, v: View, return_lse: bool = False, **options: Any
    ) -> list[View]:
        problem = describe(planner, q, k, v, **options)
        result = new_like(planner, q, (*q.shape[:3], v.shape[3]), q.dtype)
        lse = planner.new(q.shape[:3]) if checks.flag("return_lse", return_lse) else None
        runs = result.size or (lse and lse.size)
        # The main kernel checks the lengths itself, unless a mask takes its last bindings.
        if problem.lengths and (problem.mask or not runs):
            check_range(planner, problem.lengths, problem.length, problem.complaint)
        if runs:
            _add_kernels(planner, problem, problem.by_group(result), lse and problem.by_group(lse))
        return [result, lse] if lse else [result]

    def reference(self, return_lse: bool = False, **arguments: Any) -> tuple[Array, ...]:
        return reference.forward(**arguments)[: 1 + return_lse]

    def dependent_inputs(self, **arguments: Any) -> dict[str, Array]:
        return cases.spoil_unused(**arguments)

    def forward(
        self, wanted: frozenset[str], inputs: Mapping[str, Any], return_lse: Any = False, **options: Any
    ) -> tuple[Any, dict[str, Tensor]]:
        both = checks.flag("attention: return_lse", return_lse)
        result, lse = self.run(inputs, **options, return_lse=True)
        return (result, lse) if both else result, {"lse": lse}

    def gradients(
        self,
        grads: Sequence[Tensor | None],
        wanted: frozenset[str],
        result: Tensor,
        return_lse: bool = False,
        **arguments: Any,
    ) -> dict[str, Tensor]:
        grad = zeros(result.shape, result.dtype, result.device) if grads[0] is None else grads[0]
        found = attention_backward(grad, out=result, grad_lse=grads[1] if return_lse else None, **arguments)
        return {name: each for name, each in zip(_DIFFERENTIABLE, found, strict=True) if each is not None}

    def cases(self) -> Iterator[Case]:
        return cases.forward()

    def grad_cases(self) -> Iterator[Case]:
        return cases.gradients()

    def perf_cases(self) -> Iterator[Case]:
        yield from cases.prefill_timings()
        yield from cases.decode_timings()

    def tuning_cases(self) -> Iterator[Case]:
        yield from cases.prefill_tunings()
        yield from cases.decode_tunings()

    def draw(self, draw: Draw) -> Case:
        case = cases.draw(draw)
        return Case(**case.inputs, **case.options, return_lse=draw.flag("return_lse"))


ATTENTION = register(Attention())
