"""A causal convolution of each channel along the tokens, and its backward."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from shadegrad.core.cases import Case, Draw
from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Kernel, Operand, Reduction, Tiling, read, update, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.rows import LONGEST_RUN
from shadegrad.ops.frames.sums import add_sum
from shadegrad.ops.linear_attention import cases, reference
from shadegrad.ops.linear_attention.sequences import (
    BACKWARDS,
    Sequences,
    along,
    check_state,
    describe_sequences,
)
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_DIFFERENTIABLE = ("x", "weight", "bias")
_ROWS = "... tokens channels"
_LANES = 64
_RUN = 4
"""The tokens of one lane. With no more than these, one kernel also updates the state."""


def causal_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    state: Tensor | None = None,
    activation: str | None = None,
    bounds: Any = None,
    lengths: Any = None,
) -> Tensor:
    """y[t] = bias + sum(weight[:, j] * x[t - (taps - 1) + j]), for x [..., T, C] and weight [C, taps].

    `state`, [..., taps - 1, C], holds the inputs before token 0, oldest first, which are otherwise zeros. It
    is updated in place. `activation` may be "silu". `bounds` and `lengths` are as in `gated_delta_rule`.
    """
    check_state("causal_conv1d", state)
    inputs = {"x": x, "weight": weight, "bias": bias, "state": state, "bounds": bounds, "lengths": lengths}
    results = CAUSAL_CONV1D.run(inputs, activation=activation)
    result: Tensor = results if state is None else results[0]
    return result


def _check(x: View, weight: View, bias: View | None, state: View | None, activation: Any) -> None:
    for name, view in {"x": x, "weight": weight, "bias": bias, "state": state}.items():
        if view:
            checks.typed(name, view)
    checks.with_axes("x", x, 2, "[..., tokens, channels]")
    channels = x.shape[-1]
    if weight.ndim != 2 or weight.shape[0] != channels or not weight.shape[1]:
        raise ArgumentError(
            f"weight has shape {weight.shape}; it must be [channels, taps], with the {channels} channels of "
            "x's last axis and at least one tap. From PyTorch's Conv1d, give weight[:, 0] for its "
            "[channels, 1, taps], and x.mT for its [batch, channels, tokens]"
        )
    if bias:
        checks.shaped("bias", bias, (channels,), "one for each channel")
    if state:
        shape = (*x.shape[:-2], weight.shape[1] - 1, channels)
        checks.shaped("state", state, shape, "which is [..., taps - 1, channels]")
    if activation is not None:
        checks.one_of("activation", activation, ["silu"])


def _filter(weight: View, bias: View | None = None) -> dict[str, Operand]:
    operands = {"weight": read(weight.transpose(0, 1), "taps channels", vector=True)}
    return operands | ({"bias": read(bias, "channels", vector=True)} if bias else {})


def _with_earlier(x: View, taps: int) -> Operand:
    return read(x, _ROWS, vector=True, reach={"tokens": (taps - 1, 0)})


def _convolve(
    operands: Mapping[str, Operand], taps: int, activation: str | None = None, mirrored: bool = False
) -> Kernel:
    x = operands["x"].view
    remembers = "state" in operands and operands["state"].access == "update"
    return Kernel(
        "linear_attention/convolve.wgsl.j2",
        Tiling(_LANES, {"channels": 4 * _LANES} if remembers else {"tokens": 4 * _RUN, "channels": _LANES}),
        operands,
        Reduction("taps" if "result" in operands else "tokens", lambda _: (1 + remembers) * (taps + 1)),
        constants={"RUN": _RUN, "silu": activation is not None},
        params={"length": x.shape[-2], "mirrored": int(mirrored)},
        positions=("tokens",),
        flops=2 * taps * x.size * ("result" in operands),
    )


class CausalConv1d(Op):
    """With a state, that is its second result."""

    name = "causal_conv1d"
    aliases = ("SSM_CONV",)
    saves = dict.fromkeys(_DIFFERENTIABLE, (*_DIFFERENTIABLE, "bounds", "lengths"))

    def plan(
        self,
        planner: Planner,
        x: View,
        weight: View,
        bias: View | None = None,
        state: View | None = None,
        bounds: View | None = None,
        lengths: View | None = None,
        activation: str | None = None,
    ) -> list[View]:
        _check(x, weight, bias, state, activation)
        sequences = describe_sequences(self.name, x.shape[:-2], x.shape[-2], state, bounds, lengths)
        result, taps = planner.new(x.shape, x.dtype), weight.shape[1]
        results = [result, state] if state else [result]
        if not x.size:
            sequences.check(planner)
            return results
        main = _filter(weight, bias) | sequences.operands() | {"result": write(result, _ROWS, vector=True)}
        if not (state and state.size):
            sequences.check(planner)
            planner.add(_convolve({"x": _with_earlier(x, taps)} | main, taps, activation))
            return results
        last = {"x": read(x, _ROWS, vector=True), "state": update(state, "... history channels", vector=True)}
        if sequences.tokens <= _RUN:
            last |= main
        else:
            earlier = {"x": _with_earlier(x, taps), "state": last["state"]._replace(access="read")}
            planner.add(_convolve(earlier | main, taps, activation))
            last, activation = last | sequences.operands(), None
        planner.add(_convolve(last | sequences.check(planner, last), taps, activation))
        return results

    def reference(self, **arguments: Any) -> tuple[Array, ...]:
        return reference.convolution(**arguments)

    def dependent_inputs(self, x: Array, lengths: Array | None = None, **_: Any) -> dict[str, Array]:
        return cases.spoil_padding(x.shape[:-1], lengths, x=x)

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], activation: str | None = None, **inputs: Tensor
    ) -> dict[str, Tensor]:
        # The tape refuses a call that changes its state, so one that gets here had no effect.
        inputs.pop("state", None)
        names = tuple([name for name in _DIFFERENTIABLE if name in wanted])
        found = BACKWARD.run({"grad": grad, **inputs}, activation=activation, wanted=names)
        return dict(zip(_DIFFERENTIABLE, found, strict=True))

    def cases(self) -> Iterator[Case]:
        return cases.convolutions()

    def grad_cases(self) -> Iterator[Case]:
        return cases.convolution_gradients()

    def perf_cases(self) -> Iterator[Case]:
        return cases.convolution_timings()

    def draw(self, draw: Draw) -> Case:
        return cases.draw_convolution(draw, backward=False)


def _add_weight_gradient(planner: Planner, grad: View, x: View, sequences: Sequences, result: View) -> None:
    (channels, taps), batch = result.shape, x.shape[:-2]
    groups = math.prod(batch) * ceil_div(channels, 4 * _LANES) * ceil_div(taps, 4)
    # These workgroups are small, so it takes four times the usual number to occupy a GPU.
    parts = planner.parts(groups // 4, sequences.tokens, shortest=32, state_bytes=4 * result.size)
    sums = planner.new((*batch, parts, taps, channels))
    operands = {
        "grad": read(grad, _ROWS, vector=True),
        "x": _with_earlier(x, taps),
        "sums": update(sums, "... parts taps channels", vector=True),
    }
    planner.add(
        Kernel(
            "linear_attention/correlate.wgsl.j2",
            Tiling(_LANES, {"parts": 1, "taps": 4, "channels": 4 * _LANES}),
            operands | sequences.operands(),
            Reduction("tokens", lambda tokens: ceil_div(tokens, parts) + 1, longest=LONGEST_RUN * parts),
            params={"length": sequences.tokens, "all_parts": parts, "longest_lag": taps - 1},
            positions=("tokens", "parts", "taps"),
            flops=2 * taps * x.size,
        )
    )
    add_sum(planner, sums.transpose(-1, -2), range(len(batch) + 1), result)


class CausalConv1dBackward(Op):
    """The gradient of x, and in f32 those of the weight and of a bias. None for one that is not `wanted`."""

    name = "causal_conv1d_backward"
    backward_of = ("causal_conv1d",)

    def plan(
        self,
        planner: Planner,
        grad: View,
        x: View,
        weight: View,
        bias: View | None = None,
        bounds: View | None = None,
        lengths: View | None = None,
        activation: str | None = None,
        wanted: tuple[str, ...] = _DIFFERENTIABLE,
    ) -> tuple[View | None, ...]:
        _check(x, weight, bias, None, activation)
        checks.typed("grad", grad)
        checks.shaped("grad", grad, x.shape, "the shape of x")
        sequences = describe_sequences(self.name, x.shape[:-2], x.shape[-2], None, bounds, lengths)
        dx = planner.new(x.shape, x.dtype) if "x" in wanted else None
        dweight = planner.new(weight.shape) if "weight" in wanted else None
        dbias = planner.new(x.shape[-1:]) if "bias" in wanted else None
        if not x.size:
            for each in filter(None, (dweight, dbias)):
                add_fill(planner, each, 0)
            return dx, dweight, dbias
        taps = weight.shape[1]
        if activation or lengths:
            outer, grad = read(grad, _ROWS, vector=True), planner.new(x.shape)
            operands = {"x": _with_earlier(x, taps), "grad": outer, "result": write(grad, _ROWS, vector=True)}
            planner.add(_convolve(operands | _filter(weight, bias) | sequences.operands(), taps, activation))
        if dx:
            mirrored = sequences._replace(bounds=sequences.bounds and along(sequences.bounds, -2, BACKWARDS))
            operands = (
                {"x": _with_earlier(along(grad, -2, BACKWARDS), taps)} | _filter(weight) | mirrored.operands()
            )
            operands["result"] = write(along(dx, -2, BACKWARDS), _ROWS, vector=True)
            planner.add(_convolve(operands, taps, mirrored=True))
        if dweight:
            _add_weight_gradient(planner, grad, x, sequences, dweight)
        if dbias:
            add_sum(planner, grad, range(x.ndim - 1), dbias)
        return dx, dweight, dbias

    def reference(self, **arguments: Any) -> tuple[Array, ...]:
        return reference.convolution_backward(**arguments)

    def dependent_inputs(
        self, grad: Array, x: Array, lengths: Array | None = None, **_: Any
    ) -> dict[str, Array]:
        return cases.spoil_padding(x.shape[:-1], lengths, grad=grad, x=x)

    def cases(self) -> Iterator[Case]:
        return cases.with_grad("x", cases.convolutions())

    def perf_cases(self) -> Iterator[Case]:
        return cases.with_grad("x", cases.convolution_timings())

    def draw(self, draw: Draw) -> Case:
        return cases.draw_convolution(draw, backward=True)


CAUSAL_CONV1D = register(CausalConv1d())
BACKWARD = register(CausalConv1dBackward())
