"""The cases that attention's forward and backward are checked, timed and fuzzed on."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import LAYOUTS, Case, Draw, Input, integers, normal
from shadegrad.core.dtypes import CACHE_TYPES, FLOATS, I32, Array
from shadegrad.core.view import Shape
from shadegrad.ops.attention.reference import lengths_of
from shadegrad.ops.frames.threefry import KEY_INPUT
from shadegrad.ops.scores import draw_extras, mask_input


def _case(
    heads: tuple[int, int],
    queries: int,
    keys: int,
    size: int = 64,
    *,
    batch: int = 1,
    dv: int | None = None,
    types: str = "f32 f32 f32",
    layout: str = "dense",
    **options: Any,
) -> Case:
    q, k, v = types.split()
    return Case(
        q=Input((batch, heads[0], queries, size), q, layout=layout),
        k=Input((batch, heads[1], keys, size), k, layout=layout),
        v=Input((batch, heads[1], keys, dv or size), v, layout=layout),
        **options,
    )


def packed_bounds(shape: Shape, mean: int, layout: str = "dense") -> Input:
    """Bounds [..., tokens, 2] of examples whose lengths average `mean`."""

    def fill(rng: np.random.Generator, shape: Shape) -> Array:
        tokens = np.arange(shape[-2])
        starts = rng.random(shape[:-1]) < 1 / mean
        first = np.maximum.accumulate(np.where(starts, tokens, 0), -1)
        ends = np.where(np.roll(starts, -1, -1), tokens + 1, len(tokens))
        return np.stack([first, np.minimum.accumulate(ends[..., ::-1], -1)[..., ::-1]], -1)

    return Input((*shape, 2), "i32", fill, layout, f"examples_of_{mean}")


def _dropout(p: float) -> dict[str, Any]:
    return {"dropout": p, "dropout_key": KEY_INPUT} if p else {}


def _gpt_oss(queries: int, keys: int) -> Case:
    return _case(
        (64, 8), queries, keys, types="f32 f16 f16", window=128, sinks=Input((64,), fill=normal(1, 2))
    )


def _everything(queries: int, keys: int, size: int, **options: Any) -> Case:
    return _case(
        (6, 2),
        queries,
        keys,
        size,
        batch=2,
        mask=mask_input((2, 6, queries, keys), "f32", "lowest_row"),
        sinks=Input((6,)),
        kv_length=Input((2,), "i32", integers(keys // 2, keys)),
        window=keys // 2,
        softcap=2.0,
        alibi_max_bias=8.0,
        **options,
    )


def backward() -> Iterator[Case]:
    yield _case((4, 2), 70, 70, causal=True)
    yield _case((4, 2), 45, 131, batch=2, layout="swapped", window=20, softcap=1.5, kv_length=100)
    yield _case((4, 2), 90, 33, causal=True)
    yield _case((2, 1), 150, 150, 32, types="f16 f16 f16", mask=mask_input((150, 150), "bool", "blocks"))
    yield _case((2, 2), 19, 40, 20, dv=7, mask=mask_input((19, 40), "f32", "lowest_row"))
    yield _everything(37, 75, 32)
    yield _gpt_oss(24, 200)
    packed: dict[str, Any] = {"batch": 2, "layout": "swapped", "softcap": 2.0, "sinks": Input((4,))}
    yield _case((4, 2), 150, 150, 32, **packed, bounds=packed_bounds((2, 150), 60, "transposed"))
    yield _case((4, 2), 131, 131, 32, **packed, bounds=packed_bounds((131,), 20), window=25)
    yield _everything(37, 75, 32, **_dropout(0.3))
    yield _case((2, 1), 21, 37, 576, dv=512, types="f32 f16 f16", causal=True)


def forward() -> Iterator[Case]:
    for case in backward():
        yield Case(**case.inputs, **case.options, return_lse=True)
    yield _case((4, 2), 9, 0, return_lse=True)
    yield _case((3, 3), 17, 50, 1, dv=3)
    yield _case((2, 1), 33, 47, 80, types="bf16 bf16 bf16", mask=mask_input((33, 47), "f16", "empty_row"))
    yield _case((2, 1), 20, 70, 192, dv=128, types="f32 f16 f16", causal=True)
    yield _case((1, 1), 12, 3000, 256, types="f16 f16 f16")
    yield _case((4, 2), 40, 64, types="f32 q4_0 q8_0", causal=True)
    yield _case((8, 2), 1, 4096, types="f32 f16 f16")
    yield _case(
        (9, 3),
        2,
        700,
        batch=2,
        types="f32 q8_0 q4_0",
        causal=True,
        kv_length=Input((2,), "i32", integers(1, 700)),
    )
    yield _case(
        (2, 2),
        1,
        333,
        128,
        types="f16 bf16 bf16",
        mask=mask_input((333,), "bool", "blocks"),
        sinks=Input((2,)),
    )
    yield _gpt_oss(1, 1000)
    yield _case((2, 1), 19, 40, 320, types="f16 f16 f16", **_dropout(0.1))
    yield _case((8, 1), 1, 600, 512, types="f32 q8_0 q4_0")


def gradients() -> Iterator[Case]:
    yield _case((4, 2), 5, 7, 8, causal=True)
    yield _case((4, 2), 6, 6, 8, window=3, softcap=1.0, kv_length=5, return_lse=True)
    yield _case(
        (3, 1),
        5,
        6,
        4,
        mask=mask_input((5, 6), "f32", "empty_row"),
        sinks=Input((3,)),
        alibi_max_bias=4.0,
        return_lse=True,
    )
    yield _case((4, 2), 7, 7, 8, causal=True, bounds=packed_bounds((1, 7), 3))
    yield _case((4, 2), 5, 7, 8, sinks=Input((4,)), return_lse=True, **_dropout(0.4))


def prefill_timings() -> Iterator[Case]:
    for causal in (False, True):
        yield _case((8, 2), 512, 512, types="f32 f16 f16", causal=causal)
    yield _case((8, 2), 512, 512, 128, types="f16 f16 f16", causal=True)
    yield _gpt_oss(512, 512)
    for size, types in ((64, "f32 f32 f32"), (128, "f32 f32 f32"), (128, "f16 f16 f16")):
        yield _case((8, 2), 512, 512, size, types=types, causal=True, bounds=packed_bounds((1, 512), 128))
    yield _case((8, 2), 512, 512, causal=True, **_dropout(0.1))
    for dk in (512, 576):
        yield _case((8, 1), 512, 512, dk, dv=512, types="f32 f16 f16", causal=True)


def decode_timings() -> Iterator[Case]:
    for cache in ("f16", "q8_0", "q4_0"):
        yield _case((8, 2), 1, 4096, types=f"f32 {cache} {cache}")
    yield _gpt_oss(1, 4096)
    for dk in (512, 576):
        yield _case((8, 1), 1, 4096, dk, dv=512, types="f32 f16 f16")


def prefill_tunings() -> Iterator[Case]:
    """Many short sequences: they fill a GPU with as little work as can."""
    for size, types in itertools.product((64, 128), ("f16 f16 f16", "f32 f16 f16", "f32 f32 f32")):
        yield _case((32, 8), 256, 256, size, types=types, causal=True)


def decode_tunings() -> Iterator[Case]:
    for size, cache in itertools.product((64, 128), ("f16", "q8_0")):
        yield _case((32, 8), 1, 2048, size, types=f"f32 {cache} {cache}")


def spoil_unused(k: Array, v: Array, kv_length: Any = None, **others: Any) -> dict[str, Array]:
    """K and V with NaN from `kv_length` on, which nothing may read."""
    unused = np.arange(k.shape[2])[:, None] >= lengths_of(kv_length, k)
    return {} if kv_length is None else {"k": np.where(unused, np.nan, k), "v": np.where(unused, np.nan, v)}


def draw(draw: Draw) -> Case:
    batch, kv_heads = draw.length("batch", 2, huge=8), draw.length("kv_heads", 3, huge=8, least=1)
    heads = kv_heads * draw.choice("group", (1, 2, 3, 4, 8))
    if draw.flag("long"):
        queries, keys = draw.length("queries", 6), draw.length("keys", 1500, huge=1 << 22)
    else:
        queries, keys = draw.length("queries", 100, huge=1 << 14), draw.length("keys", 150, huge=1 << 14)
    dk = draw.choice("dk", (32, 64, 64, 1, 7, 20, 80, 128, 256, 64, 32, 257, 320, 512, 576))
    dv = draw.choice("dv", (dk, dk, dk, dk, 3, 32, 100, 512))
    lengths = draw.choice("kv_length", (None, None, "number", "tensor", "bounds"))
    if lengths == "bounds":
        keys = queries = max(queries, min(keys, 300))
    extras = draw_extras(draw, (batch, heads, queries, keys))
    if lengths == "bounds":
        extras = {name: each for name, each in extras.items() if name == "sinks"}
        shape = (*draw.broadcast("bounds", (batch,)), keys)
        extras["bounds"] = packed_bounds(
            shape, draw.choice("example", (40, 1, 5, 200)), draw.choice("bounds_layout", LAYOUTS)
        )
    kv_length: Input | int | None = draw.length("length", keys) if lengths == "number" else None
    if lengths == "tensor":
        kv_length = draw.tensor("kv_length", (batch,), [I32], integers(0, keys))
    return Case(
        q=draw.tensor("q", (batch, heads, queries, dk)),
        k=draw.tensor("k", (batch, kv_heads, keys, dk), (*FLOATS, *CACHE_TYPES)),
        v=draw.tensor("v", (batch, kv_heads, keys, dv), (*FLOATS, *CACHE_TYPES)),
        **extras,
        kv_length=kv_length,
        causal=draw.choice("causal", (None, True)),
        window=draw.length("window", 200, least=1) if draw.flag("windowed") else None,
        softcap=draw.choice("softcap", (None, 2.0)),
        **_dropout(draw.choice("dropout", (0, 0, 0, 0, 0.1, 0.5, 0.9, 1))),
    )
