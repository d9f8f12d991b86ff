"""Which tokens belong together: packed examples (`bounds`), or real tokens before padding (`lengths`)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shadegrad.core.dtypes import I32, Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.kernel import Kernel, Operand, Tiling, read, scatter
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.frames.lookup import check_range
from shadegrad.runtime.tensor import Tensor

MOST_TOKENS = (1 << 29) - 1
"""Leaves kernels room to subtract positions in 32 bits."""
BACKWARDS = slice(None, None, -1)


def along(view: View, axis: int, key: slice | int) -> View:
    """Indexes one axis."""
    return view.index((*[slice(None)] * (axis % view.ndim), key))


class Sequences(NamedTuple):
    op: str
    tokens: int
    bounds: View | None
    """[..., tokens, 2]"""
    lengths: View | None

    def operands(self, inner: int = 0) -> dict[str, Operand]:
        """For a kernel whose batch axes are the sequences' and `inner` more."""
        more = [None] * inner
        if self.bounds:
            return {
                "bounds": read(self.bounds.index((..., *more, slice(None), slice(None))), "... tokens ends")
            }
        return {"lengths": read(self.lengths.index((..., *more)), "...")} if self.lengths else {}

    def check(self, planner: Planner, operands: Mapping[str, Operand] | None = None) -> dict[str, Operand]:
        """Checks the values on the device. A kernel with these operands may do so itself, which saves a
        dispatch in decoding: the result is what to add to them.
        """
        if self.bounds:
            problem = (
                f"{self.op}: bounds is wrong at token {{}}; give each token the first of its example and one "
                f"past the last, for examples that follow each other from 0 to {self.tokens}"
            )
            checked = {
                "bounds": read(self.bounds, "... tokens ends", reach={"tokens": (1, 0)}),
                "error_flag": scatter(planner.error_flag(problem), "words"),
            }
            planner.add(
                Kernel(
                    "linear_attention/check_bounds.wgsl.j2",
                    Tiling(64, {"tokens": 64}),
                    checked,
                    params={"length": self.tokens},
                    positions=("tokens",),
                    may_idle=True,
                )
            )
        elif self.lengths:
            problem = f"{self.op}: lengths holds {{}}; it must be from 0 to {self.tokens}"
            if operands and len(operands) < planner.limits.storage_buffers:
                return {"error_flag": scatter(planner.error_flag(problem), "words")}
            check_range(planner, self.lengths, self.tokens, problem)
        return {}


def describe_sequences(
    op: str, batch: Shape, tokens: int, state: View | None, bounds: View | None, lengths: View | None
) -> Sequences:
    checks.whole("the number of tokens", tokens, 0, MOST_TOKENS)
    if bounds:
        if state or lengths:
            raise ArgumentError(f"got both bounds and {'state' if state else 'lengths'}; give one of them")
        checks.typed("bounds", bounds, [I32])
        why = "for each token, the first of its example and one past the last"
        checks.shaped("bounds", bounds, (*bounds.shape[:-2], tokens, 2), why)
        checks.broadcasts("bounds", bounds, (*batch, tokens, 2), "the batch, the tokens and a pair")
    if lengths:
        checks.typed("lengths", lengths, [I32])
        checks.broadcasts("lengths", lengths, batch, "the batch")
    return Sequences(op, tokens, bounds and bounds.pad(len(batch) + 2), lengths and lengths.pad(len(batch)))


def check_state(op: str, state: Any) -> None:
    """An array would be uploaded, and the update of its copy lost."""
    if not isinstance(state, Tensor | None):
        raise ArgumentTypeError(
            f"{op}: state is {type(state).__name__}; give a tensor, which is changed in place"
        )


def real_tokens(shape: Shape, lengths: Array | None) -> Array:
    """For references: whether each token of [..., tokens] is not padding."""
    return np.broadcast_to(True if lengths is None else np.arange(shape[-1]) < lengths[..., None], shape)
