"""Resolves a kernel's declaration into its iteration space and its shader."""

import math
from collections.abc import Set
from typing import NamedTuple

from shadegrad.core.dtypes import F16, F32_MAX
from shadegrad.core.errors import ShaderError
from shadegrad.core.kernel import SHARED_TYPE_BYTES, Kernel, Operand
from shadegrad.core.launch import Binding, Shader
from shadegrad.core.view import View, broadcast_shapes, merge_axes, repeats

# Most calls have at most this many batch axes, and so share one shader.
_USUAL_BATCH_AXES = 2


class Space(NamedTuple):
    kernel: Kernel
    shader: Shader
    lengths: tuple[int, ...]
    views: tuple[View, ...]

    @property
    def groups(self) -> int:
        parallel = zip(self.shader.axes, self.lengths[: len(self.shader.tile)], strict=False)
        return math.prod(self.kernel.tiling.count(axis, length) for axis, length in parallel)

    def length(self, axis: str) -> int:
        return self.lengths[self.shader.axes.index(axis)]


def resolve(kernel: Kernel, features: Set[str]) -> Space:
    _check_values(kernel)
    vectors = "vector_loads" in features
    named = {name: _named_axes(kernel, name, operand) for name, operand in kernel.operands.items()}
    batch_shape, batched = _merge_batch(kernel, named)
    batch = tuple(f"batch{i}" for i in range(len(batch_shape)))
    lengths = dict(zip(batch, batch_shape, strict=True)) | _named_lengths(kernel, named)

    bindings, views = [], []
    for name, operand in kernel.operands.items():
        own_batch = batch if name in batched else ()
        shape = tuple([lengths[axis] for axis in own_batch + named[name]])
        view = batched.get(name, operand.view)
        if operand.access in ("write", "update"):
            _check_exclusive(
                kernel, name, view, shape, {*batch, *kernel.tiling.tile} - {*own_batch, *named[name]}
            )
        view = view.broadcast(shape)
        wide = vectors and operand.vector and bool(named[name]) and view.aligned(4)
        bindings.append(Binding(name, view.dtype, operand.access, own_batch, named[name], wide, operand.runs))
        views.append(view)

    tiling = kernel.tiling
    shader = Shader(
        template=kernel.template if isinstance(kernel.template, str) else str(kernel.template.resolve()),
        workgroup=tiling.workgroup,
        axes=tuple(lengths),
        tile=(1,) * len(batch) + tuple(tiling.tile.values()),
        batch=len(batch),
        positions=kernel.positions,
        shared=tuple(tiling.shared.items()),
        bindings=tuple(bindings),
        constants=tuple(kernel.constants.items()),
        params=tuple((k, "f32" if isinstance(v, float) else "i32") for k, v in kernel.params.items()),
        subgroups=kernel.subgroups or bool(kernel.matrices),
        matrices=kernel.matrices,
        unpacks_f16="f16_unpacking" in features or all(binding.dtype != F16 for binding in bindings),
    )
    return Space(kernel, shader, tuple(lengths.values()), tuple(views))


def _check_values(kernel: Kernel) -> None:
    for name, value in kernel.params.items():
        whole = isinstance(value, int) and -(2**31) <= value < 2**31
        if not (whole or (isinstance(value, float) and not F32_MAX < abs(value) < math.inf)):
            raise ShaderError(
                f"{kernel.template}: the parameter {name} is {value!r}; give a 32-bit int or float"
            )
    for name, length in (("the workgroup", kernel.tiling.workgroup), *kernel.tiling.tile.items()):
        if not isinstance(length, int) or length < 1:
            raise ShaderError(
                f"{kernel.template}: the tiling has {length!r} for {name}; give an int from 1 on"
            )
    for name, (kind, _) in kernel.tiling.shared.items():
        if kind not in SHARED_TYPE_BYTES:
            raise ShaderError(
                f"{kernel.template}: the shared array {name} is {kind}; use {', '.join(SHARED_TYPE_BYTES)}"
            )


def _named_axes(kernel: Kernel, name: str, operand: Operand) -> tuple[str, ...]:
    axes = operand.axes.split()
    batched = axes[:1] == ["..."]
    named = tuple(axes[batched:])
    if operand.view.ndim < len(named) or (operand.view.ndim > len(named) and not batched):
        raise ShaderError(
            f"{kernel.template}: {name} has shape {operand.view.shape} but axes {operand.axes!r}"
        )
    return named


def _named_lengths(kernel: Kernel, named: dict[str, tuple[str, ...]]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, axes in named.items():
        shape = kernel.operands[name].view.shape
        for axis, length in zip(axes, shape[len(shape) - len(axes) :], strict=True):
            if found.get(axis, 1) == 1:
                found[axis] = length
            elif length not in (1, found[axis]):
                raise ShaderError(
                    f"{kernel.template}: axis {axis!r} is {length} long in {name} but {found[axis]} elsewhere"
                )
    declared = [
        *kernel.tiling.tile,
        *kernel.positions,
        *([kernel.reduction.axis] if kernel.reduction else []),
    ]
    if unknown := [axis for axis in declared if axis not in found]:
        raise ShaderError(f"{kernel.template}: no operand has the axis {unknown[0]!r}")
    return {axis: found[axis] for axis in kernel.tiling.tile} | found


def _merge_batch(
    kernel: Kernel, named: dict[str, tuple[str, ...]]
) -> tuple[tuple[int, ...], dict[str, View]]:
    """The lengths of the batch axes, and the views that have them."""
    views = {
        name: operand.view for name, operand in kernel.operands.items() if operand.axes.startswith("...")
    }
    if not views:
        return (), {}
    outer = {name: view.ndim - len(named[name]) for name, view in views.items()}
    heads = [
        view.restride(view.shape[: outer[name]], view.strides[: outer[name]]) for name, view in views.items()
    ]
    shape = broadcast_shapes(*(head.shape for head in heads))
    if shape is None:
        raise ShaderError(f"{kernel.template}: batch axes disagree: {[head.shape for head in heads]}")
    merged = [head.pad(_USUAL_BATCH_AXES) for head in merge_axes([head.broadcast(shape) for head in heads])]
    return merged[0].shape, {
        name: view.restride(
            head.shape + view.shape[outer[name] :], head.strides + view.strides[outer[name] :]
        )
        for (name, view), head in zip(views.items(), merged, strict=True)
    }


def _check_exclusive(kernel: Kernel, name: str, view: View, shape: tuple[int, ...], lacks: set[str]) -> None:
    if lacks or (0 not in shape and (view.shape != shape or repeats(view))):
        raise ShaderError(
            f"{kernel.template}: {name} lacks or broadcasts an axis, so elements would be stored twice"
        )
