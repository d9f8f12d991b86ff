"""RoPE of q and k in one dispatch, forward or backward."""

from collections.abc import Iterator
from typing import Any

from shadegrad.core.cases import Case, Draw, Input, integers
from shadegrad.core.dtypes import I32, Array
from shadegrad.core.errors import ArgumentError
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, write
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.rope import ROPE, check_rope, plain_frequencies, rotated
from shadegrad.runtime.graph import Call, Graph
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.passes.fusion import fusion
from shadegrad.runtime.passes.rewriting import replace

_NEARBY = 32
"""How many calls a pattern looks past. Joining calls from further apart would keep their tensors alive."""


def grouped(q: Shape, k: Shape) -> bool:
    """Whether two shapes [..., tokens, heads, head size] differ only as those of q and k do in GQA."""
    return 0 not in q + k and (q[:-2], q[-1]) == (k[:-2], k[-1]) and q[-2] % k[-2] == 0


def check_qk(q: View, k: View, positions: View, frequencies: View) -> None:
    check_rope("q", q, positions, frequencies)
    check_rope("k", k, positions, frequencies)
    if not grouped(q.shape, k.shape):
        raise ArgumentError(
            f"q has shape {q.shape} and k {k.shape}; they must not be empty, and may differ only in that "
            "the heads of q are a multiple of those of k"
        )


def rope_kernel(
    limits: Limits,
    q: View,
    k: View,
    positions: View,
    frequencies: View,
    q_out: View,
    k_out: View,
    interleaved: bool = False,
    gain: float = 1.0,
    direction: int = 1,
    v_size: int = 0,
) -> Kernel:
    """`v_size` is the head size of values that the caller has the kernel copy too."""
    (tokens, heads, size), pairs = k.shape[-3:], frequencies.size
    group, gain, in_fours = q.shape[-2] // heads, checks.number("gain", gain), pairs % 4 == 0
    # A CPU saves angles with more heads to a lane. On a GPU one token needs all the lanes that it can use.
    workgroup, tile_heads = (32, 8) if limits.software else (64, 1)
    across, spread = (16, 4) if tokens == 1 and not limits.software else (8, 1)

    def steps(group: int) -> int:
        rows = tile_heads * (ceil_div(group, spread) + 3)
        rotating = ceil_div(pairs, across * 4) * (rows * (1 if in_fours else 6) + 2)
        copying = ceil_div(size - 2 * pairs, across * (4 if in_fours else 1)) * (rows + 2)
        return rotating + copying + tile_heads * (ceil_div(v_size, across * spread * 4) + 2) + 3

    return Kernel(
        "rope_qk.wgsl.j2",
        Tiling(workgroup, {"tokens": workgroup // (across * spread), "heads": tile_heads}),
        {
            "q": read(q.unflatten(-2, heads, group), "... tokens heads group dims", vector=in_fours),
            "k": read(k, "... tokens heads dims", vector=in_fours),
            "positions": read(positions, "... tokens"),
            "frequencies": read(frequencies, "pairs", vector=True),
            "q_out": write(q_out.unflatten(-2, heads, group), "... tokens heads group dims", vector=in_fours),
            "k_out": write(k_out, "... tokens heads dims", vector=in_fours),
        },
        Reduction("group", steps),
        constants={
            "ACROSS": across,
            "SPREAD": spread,
            "interleaved": checks.flag("interleaved", interleaved),
            "in_fours": in_fours,
        },
        params={"cosine_gain": gain, "sine_gain": direction * gain},
        flops=3 * (q.size + k.size),
    )


def qk_inputs(
    rows: Shape, heads: tuple[int, int], size: int, pairs: int, dtype: str = "f32"
) -> dict[str, Input]:
    """For a case. Padded rows stand for slices of one projection."""
    return {
        "q": Input((*rows, heads[0], size), dtype, layout="padded"),
        "k": Input((*rows, heads[1], size), dtype, layout="padded"),
        "positions": Input(rows[-1:], I32, integers(0, 1 << 20)),
        "frequencies": Input((pairs,), fill=plain_frequencies),
    }


def draw_qk(draw: Draw, rows: Shape) -> dict[str, Any]:
    heads, size = draw.length("heads", 10, huge=64, least=1), draw.length("dims", 136, huge=512, least=1)
    half = size // 2
    pairs = draw.choice("pairs", (half, half // 4 * 4, half // 8 * 4, half // 3))
    return {
        "q": draw.tensor("q", (*rows, heads * draw.choice("group", (1, 2, 3, 4, 7)), size)),
        "k": draw.tensor("k", (*rows, heads, size)),
        "positions": draw.tensor(
            "positions", (*draw.broadcast("positions", rows[:-1]), rows[-1]), [I32], integers(-50, 500)
        ),
        "frequencies": draw.tensor("frequencies", (pairs,), fill=plain_frequencies),
        "interleaved": draw.flag("interleaved"),
        "gain": draw.choice("gain", (1.0, 1.3)),
    }


class RopeQK(Op):
    """Two calls of `rope`, or with a `direction` of -1 of `rope_backward`."""

    name = "rope_qk"

    def plan(
        self, planner: Planner, q: View, k: View, positions: View, frequencies: View, **options: Any
    ) -> tuple[View, View]:
        check_qk(q, k, positions, frequencies)
        results = planner.new(q.shape, q.dtype), planner.new(k.shape, k.dtype)
        planner.add(rope_kernel(planner.limits, q, k, positions, frequencies, *results, **options))
        return results

    def reference(self, q: Array, k: Array, **arguments: Any) -> tuple[Array, Array]:
        return rotated(q, **arguments), rotated(k, **arguments)

    def cases(self) -> Iterator[Case]:
        yield Case(**qk_inputs((2, 9), (27, 9), 72, 32), direction=-1, gain=1.3)
        yield Case(**qk_inputs((5,), (2, 2), 33, 7, "f16"), interleaved=True)

    def perf_cases(self) -> Iterator[Case]:
        for tokens in (1, 512):
            yield Case(**qk_inputs((1, tokens), (32, 8), 128, 64))

    def draw(self, draw: Draw) -> Case:
        batch = tuple(max(1, length) for length in draw.batch())
        rows = (*batch, draw.length("tokens", 20, huge=1 << 22, least=1))
        return Case(**draw_qk(draw, rows), direction=draw.choice("direction", (1, -1)))


ROPE_QK = register(RopeQK())


def neighbours(graph: Graph, call: Call) -> list[Call]:
    """The nearby calls of the same op: the later ones and then the earlier, each from the nearest on."""
    at = graph.position(call)
    nearby = graph.calls[at + 1 : at + 1 + _NEARBY] + graph.calls[max(0, at - _NEARBY) : at][::-1]
    return [each for each in nearby if each.op is call.op]


@fusion("rope", "rope_backward", phase=1)
def q_with_k(graph: Graph, first: Call) -> bool:
    source, direction = ("x", 1) if first.op is ROPE else ("grad", -1)
    angles = {name: first.inputs[name] for name in ("positions", "frequencies")}
    for second in neighbours(graph, first):
        if second.options != first.options or any(second.inputs[name] != angles[name] for name in angles):
            continue
        q, k = sorted((first, second), key=lambda call: -call.inputs[source].shape[-2])
        if grouped(q.inputs[source].shape, k.inputs[source].shape):
            inputs = {"q": q.inputs[source], "k": k.inputs[source], **angles}
            fused = graph.call(first.target, ROPE_QK, inputs, **first.options, direction=direction)
            if replace(graph, [q, k], [fused], dict(zip(q.outputs + k.outputs, fused.outputs, strict=True))):
                return True
    return False
