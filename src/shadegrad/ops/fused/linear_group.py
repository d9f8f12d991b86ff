"""Up to three `linear` calls on the same few rows, such as q, k and v of a decoded token, in one dispatch."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from shadegrad.core.cases import Case, Draw, Input
from shadegrad.core.dtypes import Array
from shadegrad.core.integers import round_up
from shadegrad.core.kernel import Tiling, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops.frames import shared_input
from shadegrad.ops.frames.shared_input import STREAM_SCHEDULES, SharedInput, projection
from shadegrad.runtime.op import Op, register

MOST_WEIGHTS = 3
"""With their biases, x and the result, they take the eight storage buffers that every device has."""


def _pairs(tensors: dict[str, Any]) -> list[tuple[Any, Any]]:
    """The weights, each with its bias or None."""
    numbers = [n for n in range(MOST_WEIGHTS) if f"weight{n}" in tensors]
    return [(tensors[f"weight{n}"], tensors.get(f"bias{n}")) for n in numbers]


def _case(x: Input, weights: list[tuple[int, str]], biased: bool = False, normed: bool = False) -> Case:
    inner, arguments = x.shape[-1], {}
    for n, (cols, dtype) in enumerate(weights):
        arguments[f"weight{n}"] = Input((cols, inner), dtype)
        if biased:
            arguments[f"bias{n}"] = Input((cols,))
    return Case(x=x, **arguments, **({"norm": Input((inner,)), "eps": 1e-5} if normed else {}))


class LinearGroup(Op):
    """x @ weightN.mT + biasN for each N.

    With `eps`, x is rms_norm(x, norm), which is also the last result.
    """

    name = "linear_group"
    schedules = STREAM_SCHEDULES

    def plan(
        self,
        planner: Planner,
        x: View,
        weight0: View,
        norm: View | None = None,
        eps: float | None = None,
        **others: View,
    ) -> list[View]:
        pairs = _pairs({"weight0": weight0, **others})
        projections = [projection(x, f"weight{n}", *pair, f"cols{n}") for n, pair in enumerate(pairs)]
        widths = [weight.shape[0] for weight, _ in pairs]
        *starts, total = accumulate((round_up(width, 4) for width in widths), initial=0)
        result = planner.new((*x.shape[:-1], total), x.dtype)
        shared = SharedInput(planner, x, projections, result, norm, eps)
        tiling = shared.tiling
        tile = {"rows": tiling.tile["rows"], "quads": tiling.tile["cols"] // 4}
        quads = write(shared.result.unflatten(-1, total // 4, 4), "... rows quads cols", vector=True)
        tiling = Tiling(tiling.workgroup, tile, tiling.shared)
        planner.add(shared.kernel("fused/linear_group.wgsl.j2", tiling, quads, positions=("quads",)))
        results = [result.index((..., slice(at, at + n))) for at, n in zip(starts, widths, strict=True)]
        return [*results, shared.normalised] if shared.normalised else results

    def reference(
        self, x: Array, norm: Array | None = None, eps: float | None = None, **tensors: Array
    ) -> list[Array]:
        results, normalised = shared_input.reference(x, _pairs(tensors), norm, eps)
        return results + normalised

    def cases(self) -> Iterator[Case]:
        yield _case(Input((1, 1, 512)), [(70, "q4_k"), (24, "q6_k")], biased=True, normed=True)
        yield _case(Input((3, 100)), [(33, "f16"), (7, "f32"), (16, "f32")], biased=True)

    def perf_cases(self) -> Iterator[Case]:
        """Llama 3 8B's q, k and v, and Qwen3 1.7B's in f16."""
        mixes = [(1, "q4_0", "q4_0"), (1, "q4_k", "q6_k"), (8, "q4_k", "q6_k")]
        for tokens, usual, last in mixes:
            yield _case(Input((tokens, 4096)), [(4096, usual), (1024, usual), (1024, last)], normed=True)
        yield _case(Input((1, 2048)), [(2048, "f16"), (1024, "f16"), (1024, "f16")], normed=True)

    def draw(self, draw: Draw) -> Case:
        arguments = shared_input.draw_input(draw)
        for n in range(draw.choice("weights", (1, 2, 3))):
            cols = draw.length(f"cols{n}", 70, huge=1 << 16)
            pair = shared_input.draw_projection(draw, f"weight{n}", cols, arguments["x"])
            arguments[f"weight{n}"], arguments[f"bias{n}"] = pair
        return Case(**arguments)


LINEAR_GROUP = register(LinearGroup())
