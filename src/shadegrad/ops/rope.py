"""Rotary position embedding (RoPE), and its backward, which rotates the other way."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Fill, Input, integers
from shadegrad.core.dtypes import I32, Array
from shadegrad.core.errors import ArgumentError
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.frequencies import rope_frequencies
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_ACROSS = 8


def rope(x: Any, positions: Any, frequencies: Any, *, interleaved: bool = False, gain: float = 1.0) -> Tensor:
    """Rotates pair `i` of each head of `x [B,T,H,D]` by `positions * frequencies[i]`; scales it by `gain`.

    With `n` frequencies the pair is `(2i, 2i + 1)` if interleaved, else `(i, i + n)`. The rest is copied.
    """
    inputs = {"x": x, "positions": positions, "frequencies": frequencies}
    result: Tensor = ROPE.run(inputs, interleaved=interleaved, gain=gain)
    return result


def rope_backward(
    grad: Any, positions: Any, frequencies: Any, *, interleaved: bool = False, gain: float = 1.0
) -> Tensor:
    """The gradient of `rope`'s input."""
    inputs = {"grad": grad, "positions": positions, "frequencies": frequencies}
    result: Tensor = BACKWARD.run(inputs, interleaved=interleaved, gain=gain)
    return result


def plain_frequencies(rng: np.random.Generator, shape: Shape) -> Array:
    """A fill for cases."""
    return rope_frequencies(2 * shape[0])


def _any_size(rng: np.random.Generator, shape: Shape) -> Array:
    return np.asarray(rng.choice([-1, 1], shape) * 2 ** rng.uniform(-45, 23.9, shape))


def check_rope(name: str, x: View, positions: View, frequencies: View) -> None:
    checks.typed(name, x)
    checks.typed("positions", positions, [I32])
    checks.typed("frequencies", frequencies)
    checks.with_axes(name, x, 3, "[..., tokens, heads, head size]")
    checks.with_axes("frequencies", frequencies, 1, "[pairs]", most=1)
    if positions.shape[-1:] != (x.shape[-3],):
        raise ArgumentError(
            f"positions has shape {positions.shape}; its last axis must be {x.shape[-3]} long, "
            f"for the tokens on axis -3 of {name}, whose shape is {x.shape}"
        )
    checks.broadcasts("positions", positions, x.shape[:-2], "the batch and tokens")
    if 2 * frequencies.size > x.shape[-1]:
        raise ArgumentError(
            f"frequencies has {frequencies.size} values; give one per pair, "
            f"at most {x.shape[-1] // 2} for heads of {x.shape[-1]}"
        )


def rotated(
    x: Array,
    positions: Array,
    frequencies: Array,
    direction: int = 1,
    interleaved: bool = False,
    gain: float = 1.0,
) -> Array:
    """The float64 reference."""
    n = len(frequencies)
    first, second = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    # In two parts, as the product of a long position and a frequency has more bits than float64.
    high, low = (part[..., None, None] * frequencies for part in np.divmod(positions, 65536))
    by = gain * np.exp(1j * direction * 65536 * high) * np.exp(1j * direction * low)
    pairs, y = (x[..., first] + 1j * x[..., second]) * by, x.copy()
    y[..., first], y[..., second] = pairs.real, pairs.imag
    return y


class _Rotation(Op):
    source: str
    """The name of the input that is rotated."""
    direction: int

    def _plan(
        self,
        planner: Planner,
        x: View,
        positions: View,
        frequencies: View,
        interleaved: bool = False,
        gain: float = 1.0,
    ) -> View:
        check_rope(self.source, x, positions, frequencies)
        gain, pairs = checks.number("gain", gain), frequencies.size
        y = planner.new(x.shape, x.dtype)
        in_fours = pairs % 4 == 0
        # More heads to a lane save angles; fewer give a GPU more workgroups.
        workgroup, heads = (32, 32) if planner.limits.software else (64, 4)

        def steps(dims: int) -> int:
            rotating = ceil_div(pairs, _ACROSS * 4) * (heads * (1 if in_fours else 6) + 2)
            return rotating + ceil_div(dims - 2 * pairs, _ACROSS * (4 if in_fours else 1)) * (heads + 2) + 2

        kernel = Kernel(
            "rope.wgsl.j2",
            Tiling(workgroup, {"tokens": workgroup // _ACROSS, "heads": heads}),
            {
                "x": read(x, "... tokens heads dims", vector=in_fours),
                "positions": read(positions, "... tokens"),
                "frequencies": read(frequencies, "pairs", vector=True),
                "y": write(y, "... tokens heads dims", vector=in_fours),
            },
            Reduction("dims", steps),
            constants={
                "ACROSS": _ACROSS,
                "interleaved": checks.flag("interleaved", interleaved),
                "in_fours": in_fours,
            },
            params={"cosine_gain": gain, "sine_gain": self.direction * gain},
            flops=3 * x.size,
        )
        planner.add(kernel)
        return y

    def _case(
        self, x: Input, pairs: int, positions: Input, fill: Fill = plain_frequencies, **options: Any
    ) -> Case:
        frequencies = Input((pairs,), fill=fill, note="any_size" * (fill is _any_size))
        return Case(**{self.source: x}, positions=positions, frequencies=frequencies, **options)

    def cases(self) -> Iterator[Case]:
        long = Input((9,), I32, integers(100_000, 1 << 20), note="long")
        extreme = Input((2, 9), I32, integers(-(2**31), 2**31 - 1), note="extreme")
        yield self._case(Input((2, 9, 35, 64), layout="swapped"), 32, long)
        yield self._case(Input((2, 9, 3, 256)), 100, extreme, _any_size, interleaved=True, gain=1.3)
        yield self._case(Input((9, 5, 33), "f16", layout="offset"), 7, long)

    def perf_cases(self) -> Iterator[Case]:
        for tokens in (1, 512):
            yield self._case(Input((1, tokens, 32, 128)), 64, Input((tokens,), I32, integers(0, 8191)))

    def draw(self, draw: Draw) -> Case:
        tokens = (*draw.batch(), draw.length("tokens", 20, huge=1 << 22))
        x = draw.tensor(
            "x", (*tokens, draw.length("heads", 40, huge=1 << 8), draw.length("dims", 136, huge=512))
        )
        half = x.shape[-1] // 2
        pairs = draw.choice("pairs", (half, half // 4 * 4, half // 8 * 4, half // 3))
        shape = (*draw.broadcast("positions", tokens[:-1]), tokens[-1])
        return Case(
            **{self.source: x},
            positions=draw.tensor("positions", shape, [I32], integers(-50, 500)),
            frequencies=draw.tensor("frequencies", (pairs,), fill=plain_frequencies),
            interleaved=draw.flag("interleaved"),
            gain=draw.choice("gain", (1.0, 1.3)),
        )


class Rope(_Rotation):
    name, source, direction = "rope", "x", 1
    saves = {"x": ("positions", "frequencies")}

    def plan(self, planner: Planner, x: View, positions: View, frequencies: View, **options: Any) -> View:
        return self._plan(planner, x, positions, frequencies, **options)

    def reference(self, x: Array, **arguments: Any) -> Array:
        return rotated(x, **arguments)

    def gradient(self, grad: Tensor, wanted: frozenset[str], x: View, **arguments: Any) -> dict[str, Tensor]:
        return {"x": rope_backward(grad, **arguments)}

    def grad_cases(self) -> Iterator[Case]:
        positions = Input((2, 3), I32, integers(0, 5000))
        yield self._case(Input((2, 3, 2, 8)), 4, positions)
        yield self._case(Input((2, 3, 2, 12)), 4, positions, interleaved=True, gain=1.3)


class RopeBackward(_Rotation):
    name, source, direction = "rope_backward", "grad", -1
    backward_of = ("rope",)
    aliases = ("ROPE_BACK",)

    def plan(self, planner: Planner, grad: View, positions: View, frequencies: View, **options: Any) -> View:
        return self._plan(planner, grad, positions, frequencies, **options)

    def reference(self, grad: Array, **arguments: Any) -> Array:
        return rotated(grad, direction=-1, **arguments)


ROPE = register(Rope())
BACKWARD = register(RopeBackward())
