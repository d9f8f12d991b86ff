"""RoPE of q and k together with the writes of k and v to a KV cache, for decoding and prefill."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shadegrad.core.cases import LAYOUTS, Case, Draw, Input, integers
from shadegrad.core.dtypes import F32, FLOATS, I32, Array
from shadegrad.core.kernel import LOOKED_UP, read, scatter
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.attention.cache import WRITE_CACHE, bad_position, check_write
from shadegrad.ops.fused.rope_qk import check_qk, draw_qk, neighbours, qk_inputs, rope_kernel
from shadegrad.ops.rope import rotated
from shadegrad.runtime.graph import Call, Graph
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.passes import rewriting
from shadegrad.runtime.passes.fusion import fusion


class RopeWriteCache(Op):
    """q and k are [B, T, H, D] as `rope` takes them, and v is [B, H, T, D] as `write_cache` does.

    The results are the rotated q, `keys` and `values`.
    """

    name = "rope_write_cache"
    numbers = ("position",)

    def plan(
        self,
        planner: Planner,
        q: View,
        k: View,
        v: View,
        positions: View,
        frequencies: View,
        keys: View,
        values: View,
        position: Any,
        wrap: bool = False,
        **options: Any,
    ) -> tuple[View, View, View]:
        check_qk(q, k, positions, frequencies)
        most = check_write(keys, k.transpose(1, 2), position, wrap)
        check_write(values, v, position, wrap)
        checks.typed("keys", keys)
        checks.typed("values", values)
        checks.shaped(
            "values", values, (*keys.shape[:3], v.shape[3]), "with the batch, heads and keys of keys"
        )
        checks.shaped("v", v, (*v.shape[:2], k.shape[1], v.shape[3]), "with the tokens of k")

        result = planner.new(q.shape, q.dtype)
        kernel = rope_kernel(
            planner.limits, q, k, positions, frequencies, result, k, v_size=v.shape[3], **options
        )
        operands, vector = dict(kernel.operands), kernel.operands["k"].vector
        # Of the launches that share out the cache, only the first stores q.
        operands["q_out"] = operands["q_out"]._replace(access="scatter")
        operands["k_out"] = scatter(keys.transpose(1, 2), "... places heads dims", vector=vector)
        on_device = isinstance(position, View)
        if on_device:
            operands["starts"] = read(position.pad(1), "...")
            operands["error_flag"] = scatter(planner.error_flag(bad_position(most)), "words")
        if len(operands) + 2 <= planner.limits.storage_buffers:
            operands["v"] = read(v.transpose(1, 2), "... tokens heads v_dims", vector=True)
            operands["v_out"] = scatter(values.transpose(1, 2), "... places heads v_dims", vector=True)
        else:
            # With only eight bindings the values get a dispatch of their own.
            WRITE_CACHE.plan(planner, values, v, position, wrap)
        places = {"most": most, "keys": keys.shape[2], "start": 0 if on_device else int(position)}
        planner.add(
            replace(
                kernel,
                tiling=replace(kernel.tiling, tile={"places": LOOKED_UP, **kernel.tiling.tile}),
                operands=operands,
                params={**kernel.params, **places},
                positions=("tokens", "places"),
                may_idle=True,
            )
        )
        return result, keys, values

    def reference(
        self,
        q: Array,
        k: Array,
        v: Array,
        keys: Array,
        values: Array,
        position: Any,
        wrap: bool = False,
        **rest: Any,
    ) -> tuple[Array, Array, Array]:
        return (
            rotated(q, **rest),
            WRITE_CACHE.reference(keys, rotated(k, **rest).swapaxes(1, 2), position, wrap),
            WRITE_CACHE.reference(values, v, position, wrap),
        )

    def _case(self, qk: dict[str, Input], keys: int, dtype: str, **options: Any) -> Case:
        batch, tokens, heads, size = qk["k"].shape
        cache = Input((batch, heads, keys, size), dtype)
        v = Input((batch, heads, tokens, size), layout="swapped")
        return Case(**qk, v=v, keys=cache, values=cache, **options)

    def cases(self) -> Iterator[Case]:
        qk = qk_inputs((2, 5), (6, 2), 72, 32)
        yield self._case(qk, 40, "f16", position=Input((2,), I32, integers(0, 35)))
        yield self._case(qk, 6, "f16", position=Input((2,), I32, integers(2, 99)), wrap=True, gain=1.3)
        yield self._case(qk_inputs((1, 1), (9, 9), 22, 11), 9, "f32", position=8, interleaved=True)

    def perf_cases(self) -> Iterator[Case]:
        for tokens in (1, 512):
            position = Input((1,), I32, integers(0, 3000))
            yield self._case(qk_inputs((1, tokens), (32, 8), 128, 64), 4096, "f16", position=position)

    def draw(self, draw: Draw) -> Case:
        batch, tokens = draw.length("batch", 3, least=1), draw.length("tokens", 20, least=1)
        qk, spare = draw_qk(draw, (batch, tokens)), draw.length("spare", 200, huge=1 << 22)
        _, _, heads, size = qk["k"].shape
        sizes = {"keys": size, "values": draw.choice("v_size", (size, 64, 7))}
        caches = {
            name: Input(
                (batch, heads, tokens + spare, each),
                str(draw.choice(f"{name}_type", FLOATS)),
                layout=draw.choice(f"{name}_layout", LAYOUTS),
            )
            for name, each in sizes.items()
        }
        on_device, wrap = draw.flag("on_device"), draw.flag("wrap")
        most = spare + 1000 * wrap
        return Case(
            **qk,
            v=draw.tensor("v", (batch, heads, tokens, sizes["values"])),
            **caches,
            position=draw.tensor("position", (batch,), [I32], integers(0, most)) if on_device else most // 2,
            wrap=wrap,
        )


ROPE_WRITE_CACHE = register(RopeWriteCache())


def _write_of(graph: Graph, rope: Call, result: int) -> Call | None:
    """The call that writes all of one rotated result to a KV cache, if nothing else uses that result."""
    k = rope.outputs[result]
    readers = graph.readers(k)
    if len(readers) != 1 or readers[0].op is not WRITE_CACHE or k.view.ndim != 4:
        return None
    rows, cache = (readers[0].inputs[name] for name in ("rows", "cache"))
    whole = k.view.transpose(1, 2)
    # Broadcasting makes the strides of axes of length 1 alike.
    same = rows.storage is k.storage and rows.shape == whole.shape
    same = same and rows.view.broadcast(whole.shape) == whole.broadcast(whole.shape)
    # The fused kernel does not round k to its own type on the way.
    return readers[0] if same and cache.dtype in FLOATS and rows.dtype in (F32, cache.dtype) else None


def _same_places(first: Call, second: Call) -> bool:
    """Whether two writes go to the same rows of two caches."""
    mine, theirs = first.inputs, second.inputs
    return (
        (first.options, mine.get("position")) == (second.options, theirs.get("position"))
        and all(mine[name].shape[:3] == theirs[name].shape[:3] for name in ("cache", "rows"))
        and mine["cache"].storage is not theirs["cache"].storage
    )


@fusion("rope_qk", phase=1)
def with_cache_writes(graph: Graph, rope: Call) -> bool:
    inputs, options = dict(rope.inputs), dict(rope.options)
    if options.pop("direction") != 1:
        return False
    q_out, k_write = rope.outputs[0], _write_of(graph, rope, 1)
    if not k_write and inputs["q"].shape == inputs["k"].shape:
        # With as many heads, either may be k.
        q_out, k_write = rope.outputs[1], _write_of(graph, rope, 0)
        inputs["q"], inputs["k"] = inputs["k"], inputs["q"]
    if not k_write:
        return False
    for v_write in neighbours(graph, k_write):
        v, values = v_write.inputs["rows"], v_write.inputs["cache"]
        if not (_same_places(k_write, v_write) and values.dtype in FLOATS and v.view.size):
            continue
        writes = {
            "v": v,
            "keys": k_write.inputs["cache"],
            "values": values,
            "position": k_write.inputs.get("position"),
        }
        if any(each and each.storage is q_out.storage for each in writes.values()):
            continue
        fused = graph.call(rope.target, ROPE_WRITE_CACHE, inputs | writes, **options, **k_write.options)
        if rewriting.replace(graph, [rope, k_write, v_write], [fused], {q_out: fused.outputs[0]}):
            return True
    return False
