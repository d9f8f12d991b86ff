"""Runs a whole compute shader of the user's on tensors, by itself or as part of an op."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from shadegrad.core import dispatching
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, LimitError, ShaderError
from shadegrad.core.members import member_types, pack
from shadegrad.core.module import Grid, Module
from shadegrad.core.overlap import overlap
from shadegrad.core.planner import Planner
from shadegrad.core.view import View, buffer_sizes, repeats
from shadegrad.ops.copy import add_copy, whole_blocks
from shadegrad.runtime import discovery
from shadegrad.runtime.call import call
from shadegrad.runtime.tape.nodes import Differentiable
from shadegrad.runtime.tensor import Tensor
from shadegrad.runtime.tensor_base import value_of
from shadegrad.shaders.reading.load import LANGUAGES, load
from shadegrad.shaders.reading.text import read_bytes

Groups = int | Sequence[int]
FilePath = str | os.PathLike[str]


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArgumentTypeError, LimitError, ShaderError) as error:
        raise type(error)(
            str(error) if str(error).startswith((f"{name}:", f"{name} is ")) else f"{name}: {error}"
        ) from None


class ShaderDispatch(NamedTuple):
    """What `Shader.dispatch` gives to `planner.add`."""

    module: Module
    views: tuple[View, ...]
    grid: Grid
    params: bytes
    whole: tuple[int, ...] = ()
    """The buffers that are known to fill their storage."""

    def add_to(self, planner: Planner) -> None:
        with _blaming(self.module.name):
            self.plan(planner)

    def plan(self, planner: Planner) -> None:
        module, limits = self.module, planner.limits
        for index, (buffer, view) in enumerate(zip(module.buffers, self.views, strict=True)):
            dispatching.check_type(index, buffer, view)
        dispatching.check_limits(module, self.grid, limits)
        written = [index for index, buffer in enumerate(module.buffers) if buffer.access != "read"]
        self._check_writes(written)
        bound = list(self.views)
        staged = (
            [] if 0 in self.grid else [i for i in range(len(bound)) if self._needs_copy(planner, i, written)]
        )
        for index in staged:
            view, name = self.views[index], module.buffers[index].name
            if view.dtype.quantized and view.size:
                whole_blocks(name, view)
            bound[index] = planner.new(view.shape, view.dtype)
            if bound[index].cut:
                raise LimitError(f"{name} is larger than one of the device's buffers; call it on slices")
            # Outputs too, as the elements that the shader does not store must keep their values.
            add_copy(planner, view, bound[index])
        planner.add_stage(dispatching.stage_of(module, bound, self.grid, self.params, limits))
        for index in staged:
            if index in written:
                add_copy(planner, bound[index], self.views[index])

    def _check_writes(self, written: Sequence[int]) -> None:
        outputs = [(self.module.buffers[index].name, self.views[index]) for index in written]
        for name, view in outputs:
            if repeats(view):
                raise ArgumentError(f"{name} is a broadcast, which cannot be written; give a clone()")
        for (name, a), (other, b) in combinations(outputs, 2):
            if a.slot == b.slot and overlap(a, b):
                raise ArgumentError(
                    f"{name} and {other} are both written, and overlap; give each a tensor of its own"
                )

    def _needs_copy(self, planner: Planner, index: int, written: Sequence[int]) -> bool:
        view = self.views[index]
        dispatching.check_size(self.module.buffers[index], view, planner.limits)
        if not view.size or not dispatching.can_bind(view, planner.limits):
            return True
        if index in written:
            # Vulkan and WebGPU let a store out of range land anywhere in the buffer, not only in the binding.
            return not (index in self.whole or planner.fills_its_storage(view))
        return any(self.views[other].slot == view.slot for other in written)


class _Call(Differentiable):
    """A dispatch as an op of its own."""

    def __init__(self, module: Module) -> None:
        self.name, self._module = module.name, module
        self.plan = self._plan

    def _plan(self, planner: Planner, /, **arguments: Any) -> tuple[None]:
        # No buffer can have the name of this option.
        grid, params, whole = arguments.pop("the dispatch")
        ShaderDispatch(self._module, tuple(arguments.values()), grid, bytes.fromhex(params), whole).plan(
            planner
        )
        return (None,)


class Shader:
    """A GLSL, SPIR-V or WGSL compute shader, whose interface is read from its code.

    `constants` sets specialisation constants or overrides, by name or by id.
    """

    def __init__(
        self,
        path: FilePath | None = None,
        *,
        source: str | bytes | None = None,
        language: str | None = None,
        entry: str | None = None,
        defines: Mapping[str, Any] | None = None,
        constants: Mapping[Any, Any] | None = None,
        include_dirs: FilePath | Sequence[FilePath] = (),
        name: str | None = None,
    ) -> None:
        if not (isinstance(path, str | os.PathLike) and source is None) and not (
            path is None and isinstance(source, str | bytes)
        ):
            raise ArgumentTypeError("Shader: give either a path, or source= and language=")
        if isinstance(path, str) and "\n" in path:
            raise ArgumentError("Shader: the path has several lines; give a shader's text as source=")
        file = None if path is None else Path(path)
        chosen = (
            str(language).lower().replace("-", "")
            if language
            else file and LANGUAGES.get(file.suffix.lower())
        )
        if chosen not in LANGUAGES.values():
            suffixes = ", ".join(LANGUAGES)
            raise ArgumentError(
                f"Shader: give language= as glsl, spirv or wgsl, or a file that ends in {suffixes}"
            )
        for keyword, given in (("defines", defines), ("constants", constants)):
            if not isinstance(given, Mapping | None):
                raise ArgumentTypeError(f"Shader: {keyword} is {given!r}; give a dict")
        label = name or (file.name if file else "shader")
        code = read_bytes(file) if file else source
        assert code is not None
        folders = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else include_dirs
        with _blaming(label):
            self._module = load(
                label,
                code,
                str(chosen),
                beside=file and file.parent,
                include_dirs=[Path(folder) for folder in folders],
                defines=defines or {},
                constants=constants or {},
                entry=entry,
            )
        self._op = _Call(self._module)

    @property
    def backend(self) -> str:
        """The one that it runs on: "vulkan" or "webgpu"."""
        return self._module.backend

    @property
    def workgroup_size(self) -> Grid:
        return self._module.workgroup

    @property
    def buffers(self) -> dict[str, str]:
        """In binding order, each with what the code does to it: "read", "write" or "update"."""
        return {buffer.name: buffer.access for buffer in self._module.buffers}

    @property
    def members(self) -> dict[str, str]:
        """Those of its uniform blocks and push constants, each with its type."""
        return member_types(self._module)

    def __repr__(self) -> str:
        listed = [*self.buffers, *(f"{name}: {kind}" for name, kind in self.members.items())]
        return f"<shadegrad shader {self._module.name}({', '.join(listed)}), workgroup {self.workgroup_size}>"

    def __call__(
        self,
        /,
        *buffers: Any,
        groups: Groups | None = None,
        members: Mapping[str, Any] | None = None,
        **values: Any,
    ) -> None:
        """Runs it on tensors, which it changes in place. `members` takes the values that no keyword can."""
        module, whole = self._module, []
        with _blaming(module.name):
            grid, params = self._launch(buffers, groups, members, values)
            for index, (buffer, given) in enumerate(zip(module.buffers, buffers, strict=True)):
                if isinstance(given, Tensor):
                    storage, view = value_of(given)
                    whole += [index] * (list(storage.sizes) == buffer_sizes(view))
                elif buffer.access != "read" or given is None or isinstance(given, View):
                    cure = (
                        "in plan, use planner.add(shader.dispatch(...))"
                        if isinstance(given, View)
                        else "give a tensor"
                    )
                    raise ArgumentTypeError(f"{buffer.name} is given {type(given).__name__}; {cure}")
            device = next((each.device for each in buffers if isinstance(each, Tensor)), None)
            dispatching.check_backend(module, (device or discovery.device()).spec)
        options = {"the dispatch": (grid, params.hex(), tuple(whole))}
        call(self._op, dict(zip(self.buffers, buffers, strict=True)), options, None)

    def dispatch(
        self,
        /,
        *buffers: View,
        groups: Groups | None = None,
        members: Mapping[str, Any] | None = None,
        **values: Any,
    ) -> ShaderDispatch:
        """The same call on the views in an op's `plan`, for `planner.add`."""
        with _blaming(self._module.name):
            grid, params = self._launch(buffers, groups, members, values)
            for name, given in zip(self.buffers, buffers, strict=True):
                if not isinstance(given, View):
                    raise ArgumentTypeError(
                        f"{name} is given {type(given).__name__}; dispatch takes the views in an op's plan, "
                        "and shader(...) takes tensors"
                    )
        return ShaderDispatch(self._module, buffers, grid, params)

    def _launch(
        self,
        buffers: Sequence[Any],
        groups: Any,
        members: Mapping[str, Any] | None,
        values: Mapping[str, Any],
    ) -> tuple[Grid, bytes]:
        if len(buffers) != len(self._module.buffers):
            names = ", ".join(self.buffers) or "none"
            raise ArgumentError(f"got {len(buffers)} buffers, but it binds {len(self.buffers)}: {names}")
        if not isinstance(members, Mapping | None):
            raise ArgumentTypeError(f"members is {members!r}; give a dict of values by their names")
        for name in values.keys() & (members or {}).keys():
            raise ArgumentError(f"{name} is given both as a keyword and in members")
        return dispatching.as_grid(groups), pack(self._module, {**values, **(members or {})})
