"""Resolves a kernel's declaration into its iteration space and its shader."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from shadegrad.core.declarations import checked
from shadegrad.core.dtypes import F16
from shadegrad.core.errors import ShaderError
from shadegrad.core.kernel import INLINE, Kernel, Operand
from shadegrad.core.launch import Binding, Shader
from shadegrad.core.limits import Limits
from shadegrad.core.tables import Table
from shadegrad.core.view import View, broadcast_shapes, merge_axes

# Most calls have at most this many batch axes, and so share one shader.
_USUAL_BATCH_AXES = 2
_FEWEST_STAGING_LANES = 32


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


def resolve(kernel: Kernel, limits: Limits) -> Space:
    kernel, features = checked(kernel), limits.features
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
            own = dict(zip(own_batch + named[name], shape, strict=True))
            lacks = [axis for axis in (*batch, *kernel.tiling.tile) if axis not in own]
            _check_exclusive(kernel, name, view, own, lacks)
        view = view.broadcast(shape)
        axes = named[name]
        halo = tuple([(axis, *ends) for axis, ends in operand.reach.items() if any(ends)])
        # Along a reach, four neighbours may start anywhere.
        wide = vectors and operand.vector and bool(axes) and view.aligned(4)
        wide = wide and not any(operand.reach.get(axes[-1], ()))
        bindings.append(Binding(name, view.dtype, operand.access, own_batch, axes, wide, operand.runs, halo))
        views.append(view)

    tiling = kernel.tiling
    tables = tuple(dict.fromkeys(each.dtype.table for each in bindings if each.dtype.table))
    staged = _staged(kernel, tables, limits)
    shader = Shader(
        template=INLINE if kernel.text else _path(kernel.template),
        workgroup=tiling.workgroup,
        axes=tuple(lengths),
        tile=(1,) * len(batch) + tuple(tiling.tile.values()),
        batch=len(batch),
        positions=kernel.positions,
        shared=(*tiling.shared.items(), *((each.staged_name, ("u32", each.nbytes // 4)) for each in staged)),
        bindings=tuple(bindings),
        constants=tuple(kernel.constants.items()),
        params=tuple((k, "f32" if isinstance(v, float) else "i32") for k, v in kernel.params.items()),
        subgroups=kernel.subgroups or bool(kernel.matrices),
        matrices=kernel.matrices,
        unpacks_f16="f16_unpacking" in features or all(binding.dtype != F16 for binding in bindings),
        # Line 1 is the first that has anything on it.
        inline=kernel.text and kernel.text.lstrip("\ufeff").strip() + "\n",
        guarded=kernel.is_users,
        tables=tables,
        staged_tables=staged,
    )
    return Space(kernel, shader, tuple(lengths.values()), tuple(views))


def _staged(kernel: Kernel, tables: tuple[Table, ...], limits: Limits) -> tuple[Table, ...]:
    """The tables to copy to shared memory, which pays on a GPU for a workgroup that loops."""
    if not tables or limits.software or not kernel.reduction:
        return ()
    fits = kernel.tiling.shared_bytes + sum(each.nbytes for each in tables) <= limits.shared_bytes
    return tables if fits and kernel.tiling.workgroup >= _FEWEST_STAGING_LANES else ()


def _path(template: str | Path) -> str:
    return template if isinstance(template, str) else str(template.resolve())


def _named_axes(kernel: Kernel, name: str, operand: Operand) -> tuple[str, ...]:
    axes = operand.axes.split()
    batched = axes[:1] == ["..."]
    named = tuple(axes[batched:])
    if operand.view.ndim < len(named) or (operand.view.ndim > len(named) and not batched):
        cure = (
            "name fewer" if operand.view.ndim < len(named) else "start them with '...' for the leading ones"
        )
        raise ShaderError(
            f"{kernel.name}: {name} has shape {operand.view.shape} but axes {operand.axes!r}, which name "
            f"{len(named)}; {cure}, or reshape it"
        )
    return named


def _named_lengths(kernel: Kernel, named: dict[str, tuple[str, ...]]) -> dict[str, int]:
    found: dict[str, int] = {}
    sources: dict[str, str] = {}
    for name, axes in named.items():
        shape = kernel.operands[name].view.shape
        for axis, length in zip(axes, shape[len(shape) - len(axes) :], strict=True):
            if found.get(axis, 1) == 1:
                found[axis], sources[axis] = length, name
            elif length not in (1, found[axis]):
                raise ShaderError(
                    f"{kernel.name}: axis {axis!r} is {length} long in {name} but {found[axis]} in "
                    f"{sources[axis]}; lengths of one name must be equal or 1, so check the shapes, or "
                    "name the axes apart"
                )
    declared = [
        *kernel.tiling.tile,
        *kernel.positions,
        *([kernel.reduction.axis] if kernel.reduction else []),
    ]
    if unknown := [axis for axis in declared if axis not in found]:
        raise ShaderError(
            f"{kernel.name}: no operand has the axis {unknown[0]!r}; tile, positions and the Reduction take "
            f"names from the operands' axes, which are {', '.join(found) or 'all unnamed'}"
        )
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
        each = ", ".join(f"{head.shape} in {name}" for name, head in zip(views, heads, strict=True))
        raise ShaderError(f"{kernel.name}: batch axes disagree: '...' is {each}; they must broadcast")
    merged = [head.pad(_USUAL_BATCH_AXES) for head in merge_axes([head.broadcast(shape) for head in heads])]
    return merged[0].shape, {
        name: view.restride(
            head.shape + view.shape[outer[name] :], head.strides + view.strides[outer[name] :]
        )
        for (name, view), head in zip(views.items(), merged, strict=True)
    }


def _check_exclusive(
    kernel: Kernel, name: str, view: View, axes: Mapping[str, int], lacks: list[str]
) -> None:
    """`axes` are the output's own, with the kernel's lengths, and `lacks` the other parallel ones."""
    problem = f"{kernel.name}: elements of {name} would be stored twice, as it"
    if tiled := [axis for axis in lacks if axis in kernel.tiling.tile]:
        raise ShaderError(
            f"{problem} lacks the tiled axis {tiled[0]!r}; to sum over that axis, take it out of tile and "
            f"loop over it, with Reduction({tiled[0]!r}, ...)"
        )
    if lacks:
        raise ShaderError(
            f"{problem} lacks the batch axes '...' of the other operands; start its axes with '...', or to "
            "sum over them, reshape the others so that they are one named axis, and make that the Reduction"
        )
    if 0 in axes.values():
        return
    for (axis, length), own, stride in zip(axes.items(), view.shape, view.strides, strict=True):
        if own != length or (length > 1 and not stride):
            along = f"the axis {axis!r}" if axis in kernel.operands[name].axes.split() else "the batch axes"
            raise ShaderError(
                f"{problem} is broadcast along {along}, of length {length}; its shape is "
                f"{kernel.operands[name].view.shape}. Give it the whole length, or to sum over an axis, "
                "leave that out of its axes and make it the Reduction"
            )
