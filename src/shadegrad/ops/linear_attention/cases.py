"""What `test-ops` and the fuzzer run of the convolution and the gated delta rule."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Fill, Input, integers, normal, uniform
from shadegrad.core.dtypes import I32, Array
from shadegrad.core.view import Shape
from shadegrad.ops.attention.cases import packed_bounds
from shadegrad.ops.linear_attention.problem import HEAD_ORDERS
from shadegrad.ops.linear_attention.sequences import real_tokens


def with_grad(like: str, cases: Iterable[Case]) -> Iterator[Case]:
    """Those with no state, for the backward pass."""
    for case in cases:
        if "state" not in case.inputs:
            model = case.inputs[like]
            yield Case(grad=Input(model.shape, model.dtype), **case.inputs, **case.options)


def spoil_padding(shape: Shape, lengths: Array | None, **inputs: Array) -> dict[str, Array]:
    """NaN in the padding of inputs whose first axes are `shape`, which ends with the tokens."""
    real = real_tokens(shape, lengths)
    return {name: np.where(real.T, each.T, np.nan).T for name, each in inputs.items()}


def delta_rule_inputs(lengths: Array | None = None, l2_norm: bool = False, **given: Any) -> dict[str, Array]:
    """Keys are no longer than 1, as the recurrence would otherwise grow without limit."""
    inputs = {name: given[name] for name in ("grad", "q", "k", "v", "g", "beta") if name in given}
    if not l2_norm:
        inputs["k"] = given["k"] / np.maximum(1, np.linalg.norm(given["k"], axis=-1, keepdims=True))
    return spoil_padding(given["k"].shape[:2], lengths, **inputs)


def _lengths(batch: Shape, tokens: int) -> Input:
    return Input(batch, "i32", integers(tokens // 4, tokens))


def _draw_sequences(draw: Draw, batch: Shape, tokens: int, state: Shape | None) -> dict[str, Input]:
    kind = draw.choice("sequences", ("whole", "lengths", "bounds"))
    shape = () if kind != "whole" and draw.flag("one_for_all") else batch
    if kind == "bounds":
        return {"bounds": packed_bounds((*shape, tokens), draw.choice("example_length", (40, 1, 5)))}
    inputs = (
        {"lengths": draw.tensor("lengths", shape, [I32], integers(0, tokens))} if kind == "lengths" else {}
    )
    return inputs | ({"state": draw.tensor("state", state)} if state and draw.flag("has_state") else {})


def _convolution(shape: Shape, taps: int = 4, has_state: bool = False, **more: Any) -> Case:
    state = Input((*shape[:-2], taps - 1, shape[-1])) if has_state else None
    return Case(**{"x": Input(shape), "weight": Input((shape[-1], taps)), "state": state} | more)


def convolutions() -> Iterator[Case]:
    yield _convolution((2, 70, 132), activation="silu", bounds=packed_bounds((2, 70), 9))
    for tokens in (1, 3, 37):
        yield _convolution((5, tokens, 260), 4, True, activation="silu", lengths=_lengths((5,), tokens))


def convolution_gradients() -> Iterator[Case]:
    yield _convolution((2, 11, 8), activation="silu", bounds=packed_bounds((2, 11), 4))


def convolution_timings() -> Iterator[Case]:
    for batch, tokens in ((1, 1), (16, 1), (1, 512)):
        yield _convolution((batch, tokens, 8192), has_state=True, activation="silu")
    yield _convolution((1, 2048, 6144), activation="silu", bounds=packed_bounds((1, 2048), 300))


def draw_convolution(draw: Draw, backward: bool) -> Case:
    batch, tokens = draw.batch(), draw.length("tokens", 70, huge=1 << 20)
    channels, taps = draw.length("channels", 300, huge=1 << 14), draw.choice("taps", (4, 1, 2, 3, 5, 19))
    shape = (*batch, tokens, channels)
    return Case(
        grad=draw.tensor("grad", shape) if backward else None,
        x=draw.tensor("x", shape),
        weight=draw.tensor("weight", (channels, taps)),
        bias=draw.tensor("bias", (channels,)) if draw.flag("has_bias") else None,
        **_draw_sequences(draw, batch, tokens, None if backward else (*batch, taps - 1, channels)),
        activation=draw.choice("activation", (None, "silu")),
    )


def _mixed_decays(rng: np.random.Generator, shape: Shape) -> Array:
    """Mostly weak, between some that leave nothing."""
    return rng.choice(
        [0, -1e-3, -0.1, -3, -100, -1e30, -np.inf], shape, p=[0.3, 0.3, 0.3, 0.04, 0.02, 0.02, 0.02]
    )


def _repeated_keys(rng: np.random.Generator, shape: Shape) -> Array:
    """Two keys, each in runs of about ten tokens."""
    return np.take(rng.normal(size=(2, *shape[2:])), np.cumsum(rng.random(shape[:2]) < 0.1, 1) % 2, 0)


def _delta_rule(
    batch: int, tokens: int, heads: Shape, sizes: Shape, has_state: bool = False, **more: Any
) -> Case:
    """`heads` and `sizes` are those of the keys and of the values."""
    keys, values = ((batch, tokens, count, size) for count, size in zip(heads, sizes, strict=True))
    inputs = {"q": Input(keys), "k": Input(keys), "v": Input(values)}
    inputs |= {"g": Input(values[:3], fill=uniform(-0.1, 0)), "beta": Input(values[:3], fill=uniform(0, 1))}
    return Case(**inputs | more, state=Input((batch, heads[1], *sizes)) if has_state else None)


def delta_rules() -> Iterator[Case]:
    def gate(fill: Fill, note: str) -> Input:
        return Input((1, 100, 4), fill=fill, note=note)

    def packed(mean: int, **more: Any) -> Case:
        return _delta_rule(1, 100, (2, 4), (40, 24), bounds=packed_bounds((1, 100), mean), **more)

    yield packed(25, l2_norm=True)
    yield packed(3, head_order="tiled", scale=0.5)
    yield packed(1000, g=gate(_mixed_decays, "mixed"))
    yield packed(1000, g=gate(uniform(-30, -20), "strong"))
    repeated = Input((1, 100, 2, 40), fill=_repeated_keys, note="repeated")
    for beta in (1, 2):
        yield packed(
            1000, k=repeated, g=gate(normal(0), "none"), beta=gate(uniform(beta - 0.1, beta), f"near_{beta}")
        )
    for tokens in (1, 5, 70):
        yield _delta_rule(3, tokens, (1, 2), (128, 20), True, l2_norm=True, lengths=_lengths((3,), tokens))


def delta_rule_gradients() -> Iterator[Case]:
    yield _delta_rule(1, 70, (2, 4), (36, 32), l2_norm=True, bounds=packed_bounds((1, 70), 30))


def delta_rule_timings() -> Iterator[Case]:
    for batch, tokens, heads in ((1, 1, 16), (1, 1, 32), (16, 1, 32), (1, 512, 16), (1, 512, 32)):
        yield _delta_rule(batch, tokens, (16, heads), (128, 128), True, l2_norm=True)
    yield _delta_rule(1, 1024, (16, 32), (128, 128), l2_norm=True, bounds=packed_bounds((1, 1024), 300))


def draw_delta_rule(draw: Draw, backward: bool) -> Case:
    batch, tokens = draw.length("batch", 2), draw.length("tokens", 100, huge=1 << 18)
    key_heads = draw.length("key_heads", 2, huge=16, least=1)
    heads = key_heads * draw.choice("group", (1, 2, 3))
    dk, dv = (draw.choice(name, (16, 1, 7, 36, 128, 130, 256)) for name in ("dk", "dv"))
    keys, values = (batch, tokens, key_heads, dk), (batch, tokens, heads, dv)
    return Case(
        grad=draw.tensor("grad", values) if backward else None,
        q=draw.tensor("q", keys),
        k=draw.tensor("k", keys),
        v=draw.tensor("v", values),
        g=draw.tensor("g", values[:3], fill=uniform(-draw.choice("decay", (0.1, 0, 5)), 0)),
        beta=draw.tensor("beta", values[:3], fill=uniform(0, draw.choice("most_beta", (1, 2)))),
        **_draw_sequences(draw, (batch,), tokens, None if backward else (batch, heads, dk, dv)),
        scale=draw.choice("scale", (None, 0.7)),
        l2_norm=draw.flag("l2_norm"),
        head_order=draw.choice("head_order", HEAD_ORDERS),
    )
