"""The gate and up projections of a few rows, and the gated unit that joins them, in one dispatch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, normal
from shadegrad.core.dtypes import Array
from shadegrad.core.kernel import write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames import shared_input
from shadegrad.ops.frames.shared_input import STREAM_SCHEDULES, SharedInput, projection
from shadegrad.ops.geglu import GEGLU
from shadegrad.ops.reglu import REGLU
from shadegrad.ops.swiglu import OAI, SWIGLU
from shadegrad.runtime.op import Op, register

UNITS = {op.name: op for op in (SWIGLU, GEGLU, OAI, REGLU)}


def _case(
    x: Input, cols: int, dtype: str, biased: bool = False, normed: bool = False, **options: Any
) -> Case:
    inner = x.shape[-1]
    weight, bias = Input((cols, inner), dtype, normal(inner**-0.5)), Input((cols,)) if biased else None
    norm = {"norm": Input((inner,)), "eps": 1e-5} if normed else {}
    return Case(x=x, gate=weight, up=weight, gate_bias=bias, up_bias=bias, **norm, **options)


class LinearGated(Op):
    """unit(x @ gate.mT + gate_bias, x @ up.mT + up_bias), where the other options are the unit's.

    With `eps`, x is rms_norm(x, norm), which is also the last result.
    """

    name = "linear_gated"
    schedules = STREAM_SCHEDULES

    def plan(
        self,
        planner: Planner,
        x: View,
        gate: View,
        up: View,
        gate_bias: View | None = None,
        up_bias: View | None = None,
        norm: View | None = None,
        eps: float | None = None,
        unit: str = "swiglu",
        **options: Any,
    ) -> list[View]:
        projections = [
            projection(x, "gate", gate, gate_bias, "cols"),
            projection(x, "up", up, up_bias, "cols"),
        ]
        checks.shaped("up", up, gate.shape, "the shape of gate")
        constants, params = UNITS[checks.one_of("unit", unit, list(UNITS))].unit.settings(**options)
        result = planner.new((*x.shape[:-1], gate.shape[0]), x.dtype)
        shared = SharedInput(planner, x, projections, result, norm, eps)
        output, constants = write(shared.result, "... rows cols", vector=True), {"unit": unit, **constants}
        planner.add(shared.kernel("fused/linear_gated.wgsl.j2", shared.tiling, output, constants, params))
        return [result, shared.normalised] if shared.normalised else [result]

    def reference(
        self,
        x: Array,
        gate: Array,
        up: Array,
        gate_bias: Array | None = None,
        up_bias: Array | None = None,
        norm: Array | None = None,
        eps: float | None = None,
        unit: str = "swiglu",
        **options: Any,
    ) -> list[Array]:
        both, normalised = shared_input.reference(x, [(gate, gate_bias), (up, up_bias)], norm, eps)
        return [np.asarray(UNITS[unit].reference(*both, **options)), *normalised]

    def cases(self) -> Iterator[Case]:
        yield _case(Input((1, 1, 256)), 72, "q4_0", normed=True)
        yield _case(Input((2, 100)), 35, "f16", biased=True, unit="geglu", approximate="tanh")

    def perf_cases(self) -> Iterator[Case]:
        """Llama 3 8B's, and Qwen3 1.7B's in f16."""
        for tokens, dtype in ((1, "q4_0"), (1, "q5_k"), (8, "q4_k")):
            yield _case(Input((tokens, 4096)), 14336, dtype, normed=True)
        yield _case(Input((1, 2048)), 6144, "f16", normed=True)

    def draw(self, draw: Draw) -> Case:
        arguments, cols = shared_input.draw_input(draw), draw.length("cols", 70, huge=1 << 16)
        for name in ("gate", "up"):
            pair = shared_input.draw_projection(draw, name, cols, arguments["x"])
            arguments[name], arguments[f"{name}_bias"] = pair
        unit = draw.choice("unit", list(UNITS))
        return Case(**arguments, unit=unit, **draw.choice(f"{unit}_form", UNITS[unit].unit.forms))


LINEAR_GATED = register(LinearGated())
