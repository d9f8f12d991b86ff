"""Keeps a kernel right where a named axis is cut into launches, so that its body need not know of the cut.

Built-in kernels that read no neighbours need none of this. For the others, once such an axis is cut:

- Indices and lengths on a tiled axis are the tensor's, so a guard such as `t >= 3u` means what it says.
  On the reduced axis they are the launch's, and shaders/language/edges.py refuses such a guard.
- A `read` is bound with its declared reach. Where that lies in another buffer, a second binding holds it.
- A user's kernel may read neighbours without saying so. If everything fits, each launch binds all of its
  inputs. If not, an access to another launch's elements sets an error flag.
"""

from collections.abc import Callable
from dataclasses import replace

from shadegrad.core.kernel import LOOKED_UP, Seams, scatter
from shadegrad.core.launch import Binding, Stage
from shadegrad.core.limits import Limits
from shadegrad.core.space import Space
from shadegrad.core.splitting import MAX_POSITION, Splitter
from shadegrad.core.view import View

_FLAG = "seam_flag"


def split(space: Space, limits: Limits, error_flag: Callable[[str], View]) -> Stage:
    stage, shader = Splitter(space, limits).stage(), space.shader
    if not (shader.guarded or any(binding.halo for binding in shader.bindings)):
        return stage
    cut = _cut_axes(stage)
    if not cut:
        return stage
    beyond = [
        (binding, view)
        for binding, view in zip(shader.bindings, space.views, strict=True)
        if binding.halo and view.cut
    ]
    seams = _seams(space, limits)
    if shader.guarded and len(shader.bindings) + len(beyond) < limits.storage_buffers:
        space = _with_flag(space, error_flag(_complaint(shader.template, cut)))
    fields = [f"{axis}_launch_start" for axis in seams.axes]
    fields += [axis if axis in seams.global_axes else f"{axis}_in_tensor" for axis in seams.axes]
    for binding, view in beyond:
        second = Binding(f"{binding.name}_beyond", view.dtype, "read", (), (), binding.wide)
        space = _with_binding(space, second._replace(beyond=binding.name), view.restride((), ()))
        fields.append(f"{binding.name}_bound")
    shader = space.shader._replace(seams=seams, params=(*shader.params, *((each, "u32") for each in fields)))
    stage = Splitter(space._replace(shader=shader), limits).stage()
    reached = {axis for binding in shader.bindings for axis, _, _ in binding.halo} - set(seams.global_axes)
    restarting = tuple(axis for axis in _cut_axes(stage) if axis in reached)
    return stage._replace(shader=shader._replace(seams=seams._replace(restarting=restarting)))


def _cut_axes(stage: Stage) -> list[str]:
    return [
        axis
        for at, axis in enumerate(stage.shader.axes)
        if at >= stage.shader.batch and any(each.box[at][1] != stage.lengths[at] for each in stage.launches)
    ]


def _seams(space: Space, limits: Limits) -> Seams:
    kernel, shader = space.kernel, space.shader
    reduced = [kernel.reduction.axis] if kernel.reduction else []
    # Lanes past the end of a launch run on zeros, and a scatter's stores would not be told from real ones.
    plain = not any(binding.access == "scatter" or binding.runs for binding in shader.bindings)
    global_axes = tuple(
        axis
        for axis, tile in kernel.tiling.tile.items()
        if plain and tile != LOOKED_UP and axis not in reduced and space.length(axis) <= MAX_POSITION
    )
    # The fuzzer's forced cuts stand for those of tensors that are too large for this.
    entire = shader.guarded and not limits.cuts_every_axis and Splitter(space, limits).binds_at_once()
    return Seams(tuple(dict.fromkeys([*kernel.tiling.tile, *reduced])), global_axes, entire)


def _complaint(kernel: str, cut: list[str]) -> str:
    name = kernel.replace("{", "{{").replace("}", "}}")
    return (
        f"{name}: the kernel was cut into launches along {' and '.join(cut)}, and one used an element of "
        f"another, so its result is wrong; declare how far a read reaches, as in "
        f"read(..., reach={{{{{cut[0]!r}: (before, after)}}}}), and store only in the workgroup's own tile"
    )


def _with_flag(space: Space, flag: View) -> Space:
    word = flag.index(0)
    kernel = replace(space.kernel, operands={**space.kernel.operands, _FLAG: scatter(word, "")})
    binding = Binding(_FLAG, word.dtype, "scatter", (), (), wide=False)
    return _with_binding(space._replace(kernel=kernel), binding, word)


def _with_binding(space: Space, binding: Binding, view: View) -> Space:
    shader = space.shader._replace(bindings=(*space.shader.bindings, binding))
    return space._replace(shader=shader, views=(*space.views, view))
