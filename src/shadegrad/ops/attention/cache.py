"""Writes new rows into a KV cache, converting or quantising them on the way."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import LAYOUTS, Case, Draw, Input, integers
from shadegrad.core.dtypes import CACHE_TYPES, F32, FLOATS, I32, Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, scatter
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.copy import COPY, add_copy, reshaped, whole_blocks
from shadegrad.ops.frames.lookup import check_range
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_ACROSS = 16


def write_cache(cache: Tensor, rows: Any, position: Any, *, wrap: bool = False) -> Tensor:
    """Stores rows [B, H, T, D] at `position` onwards in cache [B, H, K, D], and returns the cache.

    `position` is an int, or an i32 tensor [B], which lets one dispatch serve a growing cache. With `wrap`
    the cache is a ring, in which the row for position p is p % K.
    """
    if not isinstance(cache, Tensor):
        raise ArgumentTypeError(
            f"write_cache: cache is {type(cache).__name__}; give a tensor, which is changed in place"
        )
    WRITE_CACHE.run({"cache": cache, "rows": rows, "position": position}, wrap=wrap)
    return cache


def bad_position(most: int) -> str:
    """The error flag's message."""
    return f"write_cache: position holds {{}}; it must be from 0 to {most}"


def check_write(cache: View, rows: View, position: Any, wrap: Any) -> int:
    """Checks a write's arguments, and gives the highest position that it may have."""
    checks.typed("cache", cache, (*FLOATS, *CACHE_TYPES))
    checks.typed("rows", rows)
    checks.with_axes("cache", cache, 4, "[batch, KV heads, keys, head size]", 4)
    checks.with_axes("rows", rows, 4, "[batch, KV heads, new keys, head size]", 4)
    (batch, heads, keys, size), count = cache.shape, rows.shape[2]
    checks.shaped("rows", rows, (batch, heads, count, size), "with the batch, heads and head size of cache")
    if count > keys:
        raise ArgumentError(f"rows has {count} keys, but cache has room for {keys}")
    most = checks.whole("the number of keys", keys) - count
    most = checks.I32_MAX if checks.flag("wrap", wrap) else most
    if isinstance(position, View):
        checks.typed("position", position, [I32])
        checks.broadcasts("position", position, (batch,), "the batch")
    else:
        checks.whole("position", position, 0, most)
    return most


def _scatter(planner: Planner, cache: View, rows: View, position: View | int, most: int) -> None:
    if cache.dtype.quantized:
        # The new rows are few, so they are quantised first and then moved as bits.
        blocks = (
            whole_blocks("cache", cache),
            whole_blocks("rows", COPY.plan(planner, rows, dtype=cache.dtype)),
        )
        cache, rows = (
            reshaped(planner, view, (*view.shape[:3], view.shape[3] * view.shape[4])) for view in blocks
        )
    operands = {
        "fresh": read(rows, "... rows cols", vector=True),
        "cache": scatter(cache, "... places cols", vector=True),
    }
    if isinstance(position, View):
        operands["positions"] = read(position.pad(1).insert(1), "...")
        operands["error_flag"] = scatter(planner.error_flag(bad_position(most)), "words")
    start = 0 if isinstance(position, View) else position
    planner.add(
        Kernel(
            "write_rows.wgsl.j2",
            Tiling(4 * _ACROSS, {"rows": 4}),
            operands,
            Reduction("places", lambda _: ceil_div(rows.shape[3], 4 * _ACROSS) + 1),
            constants={"ACROSS": _ACROSS},
            params={"most": most, "keys": cache.shape[2], "position": start},
            positions=("rows", "places"),
            may_idle=True,
        )
    )


class WriteCache(Op):
    name = "write_cache"
    aliases = ("SET_ROWS",)
    numbers = ("position",)

    def plan(self, planner: Planner, cache: View, rows: View, position: Any, wrap: bool = False) -> View:
        most, count = check_write(cache, rows, position, wrap), rows.shape[2]
        if not isinstance(position, View) and int(position) + count <= cache.shape[2]:
            add_copy(planner, rows, cache.index((..., slice(position, position + count), slice(None))))
            return cache
        if rows.size:
            _scatter(planner, cache, rows, position, most)
        elif isinstance(position, View):
            check_range(planner, position, most, bad_position(most))
        return cache

    def reference(self, cache: Array, rows: Array, position: Any, wrap: bool = False) -> Array:
        result = cache.copy()
        for batch, start in enumerate(np.broadcast_to(position, cache.shape[:1])):
            result[batch][:, (start + np.arange(rows.shape[2])) % max(1, cache.shape[2])] = rows[batch]
        return result

    def cases(self) -> Iterator[Case]:
        rows = Input((2, 3, 5, 64), layout="swapped")
        for dtype in ("f16", "bf16", *CACHE_TYPES):
            for position in (7, Input((2,), "i32", integers(0, 35))):
                yield Case(cache=Input((2, 3, 40, 64), str(dtype)), rows=rows, position=position)
        yield Case(
            cache=Input((2, 3, 6, 64), "f16"),
            rows=rows,
            position=Input((2,), "i32", integers(0, 99)),
            wrap=True,
        )
        for dtype in ("f16", "q8_0"):
            yield Case(cache=Input((2, 1, 9, 576), dtype), rows=Input((2, 1, 5, 576)), position=3)

    def perf_cases(self) -> Iterator[Case]:
        for dtype in ("f16", "q8_0"):
            yield Case(cache=Input((1, 8, 4096, 64), dtype), rows=Input((1, 8, 512, 64)), position=100)

    def draw(self, draw: Draw) -> Case:
        batch, heads, count = (
            draw.length("batch", 3),
            draw.length("heads", 3, huge=32),
            draw.length("rows", 20),
        )
        spare = draw.length("spare", 200, huge=1 << 22)
        dtype = draw.choice("cache_type", (*FLOATS, *CACHE_TYPES))
        size = draw.choice("size", (32, 64, 96, 576) if dtype.quantized else (64, 1, 7, 80, 576))
        layout = draw.choice("cache_layout", ("dense", "swapped") if dtype.quantized else LAYOUTS)
        on_device, wrap = draw.flag("on_device"), draw.flag("wrap")
        most = spare + 1000 * wrap
        return Case(
            cache=Input((batch, heads, count + spare, size), str(dtype), layout=layout),
            rows=draw.tensor("rows", (batch, heads, count, size), [F32] if dtype.quantized else FLOATS),
            position=draw.tensor("position", (batch,), [I32], integers(0, most)) if on_device else most // 2,
            wrap=wrap,
        )


WRITE_CACHE = register(WriteCache())
