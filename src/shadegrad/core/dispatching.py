"""Checks one dispatch of a user's own shader against its interface and the limits, and makes it a stage."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shadegrad.core.dtypes import BF16, BOOL, F16, F32, I32, DType
from shadegrad.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DispatchLimitError,
    LimitError,
    ShaderError,
)
from shadegrad.core.integers import round_up
from shadegrad.core.kernel import Kernel, Operand, Tiling
from shadegrad.core.launch import Binding, Launch, Shader, Stage, Window
from shadegrad.core.limits import FEATURES, Limits
from shadegrad.core.module import Buffer, Grid, Module, Type
from shadegrad.core.splitting import FLOPS_PER_BYTE
from shadegrad.core.view import BUFFER_GRAIN, View, dense_strides

_WORDS = frozenset({"u32", "i32"})
_SCALARS = {
    F32: {"f32"},
    I32: _WORDS,
    F16: {"f16", "u16", "u32"},
    BF16: {"u16", "u32"},
    BOOL: {"u8", "i8", "u32"},
}
"""What a shader may declare for each type. Narrow ones may be packed in words."""
_RAW = ({"u8"}, {"u16"}, {"u32"})


def check_backend(module: Module, spec: str) -> None:
    """`spec` names a device."""
    if spec.partition(":")[0] != module.backend:
        language = "WGSL" if module.backend == "webgpu" else "GLSL or SPIR-V"
        raise ShaderError(
            f"{module.name} is {language}, which runs on {module.backend}, but its tensors are on "
            f"{spec}; make them with device={module.backend!r}, or set SHADEGRAD_DEVICE={module.backend}"
        )


def as_grid(groups: Any) -> Grid:
    counts = tuple(groups) if isinstance(groups, tuple | list) else (groups,)
    if any(isinstance(count, bool) or not isinstance(count, int | np.integer) for count in counts):
        raise ArgumentTypeError(f"groups is {groups!r}; give an integer, or a tuple of up to three")
    if not 1 <= len(counts) <= 3 or min(counts) < 0:
        raise ArgumentError(f"groups is {groups!r}; give one to three counts, none of them negative")
    x, y, z, *_ = *map(int, counts), 1, 1
    return x, y, z


def check_limits(module: Module, grid: Grid, limits: Limits) -> None:
    for feature in sorted(module.features - limits.features):
        raise LimitError(f"needs {FEATURES[feature]}, which the device lacks")
    for need, have, what in (
        (math.prod(module.workgroup), limits.invocations, "invocations in a workgroup"),
        (module.workgroup[2], limits.invocations_z, "invocations on a workgroup's Z axis"),
        (module.shared_bytes, limits.shared_bytes, "bytes of shared memory"),
        (len(module.buffers), limits.storage_buffers, "storage buffers"),
        (len(module.layout.push), limits.push_bytes, "bytes of push constants"),
        (grid[0], limits.groups, "workgroups on the X axis"),
        (grid[1], limits.groups_yz, "workgroups on the Y axis"),
        (grid[2], limits.groups_yz, "workgroups on the Z axis"),
    ):
        if need > have:
            raise DispatchLimitError(f"needs {need} {what}; the device's limit is {have}")


def check_type(index: int, buffer: Buffer, view: View) -> None:
    """One of the declarations that alias a binding has to fit."""
    elements = [_element(each) for each in buffer.types]
    dtypes = [view.dtype, *[I32] * (buffer.swapped and view.dtype == F32)]
    fitting = [(each, stride) for each, stride in elements if any(_holds(each, stride, d) for d in dtypes)]
    given = f"buffer {index}, {buffer.name}, is given {view.dtype}{list(view.shape)}"
    if not fitting:
        declared = " or ".join(dict.fromkeys(each.name for each, _ in elements))
        raise ArgumentTypeError(f"{given}, but the shader declares {declared}; convert it with astype")
    nbytes, least = view.dtype.nbytes(view.size), min(each.size for each in buffer.types)
    if nbytes and round_up(nbytes, 4) < least:
        raise ArgumentError(f"{given}, which is {nbytes} bytes, but the shader declares at least {least}")
    row = view.dtype.nbytes(view.shape[-1] if view.ndim > 1 else 0)
    if all(each.name.startswith("vec3") and row == each.size < stride for each, stride in fitting):
        raise ArgumentError(
            f"{given}, but the shader's {fitting[0][0].name} takes the room of 4; pad its rows"
        )
    arrays = [each.tail for each in buffer.types]
    # The shader could not reach the last values, unless they fill a word of packed ones.
    if nbytes and all(
        tail and (nbytes - tail[0]) % tail[1].stride and (round_up(nbytes, 4) - tail[0]) % tail[1].stride
        for tail in arrays
    ):
        raise ArgumentError(f"{given}, which is not a whole number of {fitting[0][0].name}; pad it")


def _element(declared: Type) -> tuple[Type, int]:
    """What a buffer repeats, and how far apart. With a header before its array, that is all of it."""
    while len(declared.members) == 1:
        declared = declared.members[0].type
    return (declared.item, declared.stride) if declared.item else (declared, declared.size)


def _holds(element: Type, stride: int, dtype: DType) -> bool:
    scalars = element.scalars
    if dtype.quantized:
        return scalars in _RAW or (bool(element.members) and stride == dtype.block_bytes)
    # No tensor has mixed types, so a struct of floats and integers may lie in either.
    mixed = "f32" in scalars and scalars <= _WORDS | {"f32"} and scalars != {"f32"}
    return scalars <= _SCALARS[dtype] or (mixed and dtype in (F32, I32))


def can_bind(view: View, limits: Limits) -> bool:
    """Whether its elements are one run of bytes, in one buffer, from where a binding may start."""
    dtype, start = view.dtype, view.offset % view.cut if view.cut else view.offset
    strides = zip(view.shape, view.strides, dense_strides(view.shape), strict=True)
    return (
        all(stride == dense or length == 1 for length, stride, dense in strides)
        and not (view.cut and start + view.size > view.cut)
        and not start % dtype.block
        and not dtype.nbytes(start) % limits.binding_alignment
    )


def check_size(buffer: Buffer, view: View, limits: Limits) -> None:
    nbytes = round_up(view.dtype.nbytes(view.size), 4)
    most = min(limits.binding_bytes, limits.storage_cut_bytes // BUFFER_GRAIN * BUFFER_GRAIN)
    if nbytes > most:
        raise LimitError(
            f"{buffer.name} takes {nbytes} bytes, and the device's binding limit is {most}; call it on slices"
        )


def _window(module: Module, buffer: Buffer, view: View) -> Window:
    nbytes = view.dtype.nbytes(view.size)
    # Nothing can bind 0 bytes, and WebGPU binds whole words and at least what each declaration takes.
    size = round_up(nbytes, 4) or max(each.size for each in buffer.types)
    finest = min((each.tail[1].stride for each in buffer.types if each.tail), default=4)
    if buffer.measured and (not nbytes or size - nbytes >= finest):
        if module.backend == "webgpu" or not nbytes:
            raise LimitError(
                f"{buffer.name} has {nbytes} bytes, and a binding takes one or more words of 4, so the "
                "shader would be told a wrong length; pad it, or pass the length as a member"
            )
        size = nbytes
    if not nbytes and size > BUFFER_GRAIN:
        raise LimitError(f"{buffer.name} is empty, but the shader declares at least {size} bytes")
    index, start = divmod(view.offset, view.cut) if view.cut else (0, view.offset)
    return Window(view.slot, index, view.dtype.nbytes(start), size if nbytes else round_up(size, 4))


def stage_of(module: Module, views: Sequence[View], grid: Grid, params: bytes, limits: Limits) -> Stage:
    """The views can be bound as they are, unless the grid is empty."""
    pairs, lanes = list(zip(module.buffers, views, strict=True)), math.prod(module.workgroup)
    launches = []
    if 0 not in grid:
        windows = tuple(_window(module, buffer, view) for buffer, view in pairs)
        if (bound := sum(window.size for window in windows)) > limits.dispatch_bytes:
            raise LimitError(f"binds {bound} bytes at once; the device's limit is {limits.dispatch_bytes}")
        work = min(bound * FLOPS_PER_BYTE + lanes * math.prod(grid), limits.work)
        launches.append(Launch((), grid[0], windows, params, work, grid[1:]))
    operands = {buffer.name: Operand(view, "...", buffer.access, False) for buffer, view in pairs}
    shader = Shader(
        template=module.name,
        workgroup=lanes,
        axes=(),
        tile=(),
        batch=0,
        positions=(),
        shared=(),
        bindings=tuple(
            Binding(buffer.name, view.dtype, buffer.access, (), (), False) for buffer, view in pairs
        ),
        constants=(),
        params=(),
        subgroups="subgroups" in module.features,
        module=module,
    )
    return Stage(
        Kernel(Path(module.name), Tiling(lanes, {}), operands), shader, (), tuple(views), tuple(launches)
    )
