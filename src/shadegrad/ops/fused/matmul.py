"""A matmul of two matrices with its epilogue, and with an adapter's update."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, uniform
from shadegrad.core.dtypes import F16, F32, FLOATS, WEIGHTS, Array, as_dtype
from shadegrad.core.errors import ArgumentError
from shadegrad.core.planner import ALL_SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames.matmul import LowRank, TiledMatmul
from shadegrad.runtime.op import Op, register

_AXES = ("rows", "inner", "cols")


def _powers_of_two(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.exp2(rng.integers(-2, 3, shape))


def _units(length: int) -> Input:
    return Input((length,), fill=_powers_of_two)


class FusedMatmul(Op):
    """(left @ right + low_scale * low_left @ low_right + bias) * scale + residual.

    The result is new storage of type `dtype`, or is added to `into`. `units` are powers of two along the axis
    `units_along`, which an f16 operand counts in.
    """

    name = "fused_matmul"
    schedules = ALL_SCHEDULES

    def plan(
        self,
        planner: Planner,
        left: View,
        right: View,
        bias: View | None = None,
        residual: View | None = None,
        low_left: View | None = None,
        low_right: View | None = None,
        units: View | None = None,
        into: View | None = None,
        scale: float = 1.0,
        low_scale: float = 1.0,
        units_along: str = "rows",
        dtype: str = F32,
    ) -> View:
        for name, view in (("left", left), ("right", right)):
            checks.weights(name, view)
            checks.with_axes(name, view, 2, "a matrix", 2)
        (rows, inner), cols = left.shape, right.shape[1]
        checks.shaped("right", right, (inner, cols), "with a row for each column of left")
        result = into or planner.new((rows, cols), as_dtype(dtype))
        checks.typed("the result", result, (F32,) if into or low_left else FLOATS)
        checks.shaped("into", result, (rows, cols), "the shape of left @ right")
        if bias:
            checks.typed("bias", bias)
            checks.shaped("bias", bias, (cols,), "one per column of right")
        if residual:
            checks.typed("residual", residual)
            checks.broadcasts("residual", residual, (rows, cols), "left @ right")
        if units:
            axis = _AXES.index(checks.one_of("units_along", units_along, _AXES))
            checks.typed("units", units, (F32,))
            checks.shaped("units", units, (rows, inner, cols)[axis : axis + 1], f"along {units_along}")
            if units_along == "rows":
                checks.typed("left", left, (F16,))
        low_rank = None
        if low_left or low_right:
            if not (low_left and low_right and low_left.ndim == 2):
                raise ArgumentError("low_left and low_right must be two matrices")
            for name, view in (("low_left", low_left), ("low_right", low_right)):
                checks.typed(name, view)
            rank = low_left.shape[1]
            checks.shaped("low_left", low_left, (rows, rank), "with the rows of left")
            checks.shaped("low_right", low_right, (rank, cols), "with the columns of right")
            low_rank = LowRank(low_left, low_right, checks.number("low_scale", low_scale)) if rank else None
        if result.size:
            TiledMatmul(
                left,
                right,
                result,
                bias,
                accumulate=into is not None,
                scale=checks.number("scale", scale),
                residual=residual,
                low_rank=low_rank,
                units=units,
                units_along=units_along,
            ).add_to(planner)
        return result

    def reference(
        self,
        left: Array,
        right: Array,
        bias: Any = 0,
        residual: Any = 0,
        low_left: Array | None = None,
        low_right: Any = None,
        units: Array | None = None,
        into: Any = 0,
        scale: float = 1.0,
        low_scale: float = 1.0,
        units_along: str = "rows",
        dtype: str = F32,
    ) -> Array:
        if units is not None and units_along == "rows":
            left = left * units[:, None]
        elif units is not None:
            right = right * (units if units_along == "cols" else units[:, None])
        low = 0 if low_left is None else low_scale * (low_left @ low_right)
        return np.asarray((left @ right + low + bias) * scale + residual + into)

    def cases(self) -> Iterator[Case]:
        def weight(inner: int, cols: int, dtype: str = "q4_0") -> Input:
            return Input((inner, cols), dtype, layout="transposed")

        yield Case(
            left=Input((70, 96)),
            right=weight(96, 68),
            bias=Input((68,)),
            residual=Input((70, 68)),
            low_left=Input((70, 6)),
            low_right=weight(6, 68, "f32"),
            scale=0.5,
            low_scale=3.0,
        )
        yield Case(left=Input((1, 1024)), right=weight(1024, 100), residual=Input((1, 100)))
        # The epilogue after split-K, and over a sum that takes several launches.
        yield Case(
            left=Input((12, 4200), layout="transposed"),
            right=Input((4200, 40)),
            residual=Input((40,)),
            into=Input((12, 40), layout="padded"),
            scale=-2.0,
        )
        yield Case(
            left=Input((300, 2100), fill=uniform(-0.1, 0.1)),
            right=weight(2100, 40, "f32"),
            bias=Input((40,)),
            residual=Input((300, 40)),
            scale=3.0,
        )
        yield Case(left=Input((70, 328), "f16"), right=weight(328, 16, "f32"), units=_units(70), scale=2.0)
        yield Case(
            left=Input((16, 300), layout="transposed"),
            right=Input((300, 72), "f16"),
            units=_units(300),
            units_along="inner",
            into=Input((16, 72)),
        )

    def perf_cases(self) -> Iterator[Case]:
        """A LoRA step of an 8B model, forward and backward, and a decoded token's residual."""
        tokens, width, rank = 512, 4096, 16
        rows, units = Input((tokens, width), "f16"), _units(tokens)
        for layout in ("transposed", "dense"):
            yield Case(
                left=rows,
                right=Input((width, width), "q4_k", layout=layout),
                units=units,
                residual=Input((tokens, width)),
                low_left=Input((tokens, rank)),
                low_right=Input((rank, width), layout=layout),
            )
            yield Case(left=rows, right=Input((width, rank), layout=layout), units=units, scale=2.0)
        summed: dict[str, Any] = {"units": units, "units_along": "inner"}
        yield Case(
            left=Input((rank, tokens), layout="transposed"), right=rows, into=Input((rank, width)), **summed
        )
        yield Case(
            left=Input((width, tokens), "f16", layout="transposed"),
            right=Input((tokens, rank)),
            into=Input((width, rank)),
            **summed,
        )
        yield Case(
            left=Input((1, width)),
            right=Input((width, width), "q4_k", layout="transposed"),
            residual=Input((1, width)),
        )

    def draw(self, draw: Draw) -> Case:
        long = draw.flag("long")
        rows = draw.length("rows", 40 if long else 140, huge=1 << 14)
        inner = draw.length("inner", 5000 if long else 100, huge=1 << (20 if long else 14))
        inner += -inner % draw.choice("inner_grain", (1, 32))
        cols = draw.length("cols", 40 if long else 270, huge=1 << 14)
        along = draw.choice("units", (None, None, *_AXES))
        arguments: dict[str, Any] = {
            "left": draw.tensor("left", (rows, inner), (F16,) if along == "rows" else FLOATS),
            "right": draw.tensor("right", (inner, cols), WEIGHTS),
            "scale": draw.choice("scale", (None, -0.75)),
        }
        if along:
            arguments |= {"units": _units((rows, inner, cols)[_AXES.index(along)]), "units_along": along}
        if draw.flag("bias"):
            arguments["bias"] = draw.tensor("bias", (cols,))
        if draw.flag("residual"):
            arguments["residual"] = draw.tensor("residual", draw.broadcast("residual", (rows, cols)))
        if draw.flag("adapted"):
            rank = draw.length("rank", 33)
            arguments["low_left"] = draw.tensor("low_left", (rows, rank))
            arguments["low_right"] = draw.tensor("low_right", (rank, cols))
            arguments["low_scale"] = draw.choice("low_scale", (None, 2.5))
        if draw.flag("in_place"):
            arguments["into"] = draw.tensor("into", (rows, cols), (F32,))
        elif "low_left" not in arguments:
            arguments["dtype"] = str(draw.choice("dtype", FLOATS))
        return Case(**arguments)


FUSED_MATMUL = register(FusedMatmul())
