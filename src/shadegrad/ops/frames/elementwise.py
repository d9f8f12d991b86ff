"""Kernels that visit each element once: the Python side of frames/elementwise.wgsl.j2."""

from collections.abc import Mapping

from shadegrad.core.kernel import Constant, Kernel, Tiling, read, update, write
from shadegrad.core.limits import Limits
from shadegrad.core.view import View, merge_axes

_WORKGROUP = 128
_LONG_ROW = 512


def vectors_per_lane(limits: Limits) -> int:
    """Starting a workgroup is dear on a CPU, and free on a GPU, which wants many."""
    return 16 if limits.software else 2


def row_tiling(cols: int, vectors: int) -> tuple[Tiling, int]:
    """A tiling for rows of this length, in which a lane takes this many `vectors`, and the lanes per row."""
    across = _WORKGROUP if cols >= _LONG_ROW else 8
    return Tiling(_WORKGROUP, {"rows": _WORKGROUP // across, "cols": across * 4 * vectors}), across


def elementwise(
    template: str,
    limits: Limits,
    inputs: Mapping[str, View],
    outputs: Mapping[str, View],
    constants: Mapping[str, Constant] | None = None,
    params: Mapping[str, int | float] | None = None,
    flops: int = 0,
    *,
    in_place: bool = False,
) -> Kernel:
    """The outputs have one shape, to which the inputs broadcast. `flops` is per element.

    With `in_place` the body loads the outputs too.
    """
    first = next(iter(outputs.values()))
    named = {name: view.broadcast(first.shape) for name, view in inputs.items()} | dict(outputs)
    views = [view.pad(2) for view in merge_axes(list(named.values()))]
    rows, cols = views[0].shape[-2:]
    # One row is tiled as a long one whatever its length, so that a new length compiles nothing.
    tiling, across = row_tiling(cols if rows > 1 else _LONG_ROW, vectors_per_lane(limits))
    store = update if in_place else write
    operands = {
        name: (store if name in outputs else read)(view, "... rows cols", vector=True)
        for name, view in zip(named, views, strict=True)
    }
    return Kernel(
        template,
        tiling,
        operands,
        constants={"ACROSS": across, **(constants or {})},
        params=params or {},
        flops=flops * first.size,
    )


def blockwise(
    template: str,
    source: View,
    words: View,
    block: int,
    constants: Mapping[str, Constant],
    params: Mapping[str, int | float] | None = None,
) -> Kernel:
    """A lane converts each `block` values of `source` into one row of words [..., blocks, words]."""
    blocks = source.unflatten(-1, words.shape[-2], block)
    blocks, words = (view.pad(3) for view in merge_axes([blocks, words], keep=2))
    across = 4 if words.shape[-2] < 32 else 64
    operands = {
        "source": read(blocks, "... rows blocks items", vector=True),
        "result": write(words, "... rows blocks words"),
    }
    tiling = Tiling(64, {"rows": 64 // across, "blocks": across})
    return Kernel(template, tiling, operands, None, constants, params or {}, flops=8 * source.size)
