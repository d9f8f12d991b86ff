"""An opened adapter: its queue, its pool and its pipelines, shared by every limits profile on it."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakSet

import numpy as np

from shadegrad.core.dispatching import check_backend
from shadegrad.core.dtypes import I32, Array
from shadegrad.core.errors import LimitError, ShaderError
from shadegrad.core.kernel import Kernel, Tiling, write
from shadegrad.core.launch import Label, Shader, Stage, labels, param_format
from shadegrad.core.limits import Limits
from shadegrad.core.module import MAX_PARAMS_BYTES, Module
from shadegrad.core.planner import Planner, Target
from shadegrad.runtime.backends.base import Adapter, Pipeline
from shadegrad.runtime.execution.kernels import CompiledKernel
from shadegrad.runtime.execution.pace import Pace
from shadegrad.runtime.execution.pool import Pool
from shadegrad.runtime.execution.queue import Queue, Step
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.process import uses_driver
from shadegrad.runtime.quirks import surest_subgroup, with_known_faults
from shadegrad.runtime.settings import compile_only, disabled_features
from shadegrad.shaders.assemble import assemble
from shadegrad.shaders.glslang import compile_glsl, lacking_features
from shadegrad.shaders.templating import TEMPLATES

AUDITED_KEPT = 32
"""Enough for the kernels of a case, which shrinking runs many times."""
_PROBE_LANES = 128
_USUAL_SUBGROUP = 32
"""Assumed where no probe can run and the backend does not know the size."""


class Connection:
    def __init__(self, adapter: Adapter, spec: str) -> None:
        limits = with_known_faults(adapter).without(*disabled_features())
        backend, self._spec = adapter.open(limits), spec
        if compile_only():
            backend.run_nothing()
        timestamps = "timestamps" in limits.features and not backend.compile_only
        # A software driver has no watchdog, and is never short of work.
        pace = None if adapter.kind == "software" or backend.compile_only else Pace(limits.work)
        self.queue = Queue(backend, f"{spec} ({adapter.name})", timestamps, pace)
        uses_driver(self)
        if self.queue.backend.language == "spirv":
            limits = limits.without(*lacking_features())
        self.pool = Pool(self.queue, adapter)
        self.arenas: WeakSet[Storage] = WeakSet()
        """What captured plans keep their temporaries in."""
        self.kernels: dict[Shader, CompiledKernel] = {}
        if "subgroups" not in limits.features:
            measured = 0
        elif backend.compile_only:
            measured = limits.subgroup_size or _USUAL_SUBGROUP
        else:
            measured = self._probe_subgroups(limits)
        if not limits.matrix_unit or limits.matrix_unit.lanes != measured:
            # Matrix kernels count on the reported size, and lavapipe may run narrower subgroups.
            limits = limits.without("matrices")
        size = surest_subgroup(adapter, measured)
        self.limits = replace(limits if size >= 4 else limits.without("subgroups"), subgroup_size=size)

    def store(self, sizes: Sequence[int], data: Array) -> Storage:
        """New storage that holds these bytes."""
        with self.queue.lock:
            storage = Storage(self.pool, sizes)
            storage.upload(self.queue, data)
        return storage

    def kernel(self, shader: Shader) -> CompiledKernel:
        """Compiles it on first use."""
        with self.queue.lock:
            if shader not in self.kernels:
                self.kernels[shader] = CompiledKernel(shader, self._compile(shader), self.queue)
            return self.kernels[shader]

    def release_audited(self) -> None:
        """Frees all but the latest audited kernels. The fuzzer makes new ones for as long as it runs."""
        with self.queue.lock:
            if old := [shader for shader in self.kernels if shader.audit][:-AUDITED_KEPT]:
                self.queue.finish()
                for shader in old:
                    self.queue.backend.destroy(self.kernels.pop(shader).pipeline)

    def steps(self, stage: Stage, labels: Sequence[Label]) -> list[Step]:
        """A stage's launches, ready to record."""
        if not stage.launches:
            return []
        pipeline, writable = self.kernel(stage.shader).pipeline, stage.shader.writable
        launches = zip(stage.launches, labels, strict=True)
        return [
            Step(pipeline, x.windows, writable, x.params, x.groups, x.work, label, x.yz)
            for x, label in launches
        ]

    def _compile(self, shader: Shader) -> Pipeline:
        if shader.module:
            return self._compile_module(shader.module, shader.writable)
        backend, params_bytes = self.queue.backend, param_format(shader).size
        if params_bytes > MAX_PARAMS_BYTES:
            raise ShaderError(
                f"{shader.template}: p takes {params_bytes} bytes; the limit is {MAX_PARAMS_BYTES}"
            )
        wgsl = backend.language == "wgsl"
        source = assemble(shader, "wgsl" if wgsl else "glsl", uniform_params=backend.uniform_params)
        # The audit shows that built-in kernels stay in range. It must itself survive one that does not.
        robust = (
            shader.audit
            or shader.guarded
            or not (TEMPLATES / shader.template).resolve().is_relative_to(TEMPLATES.resolve())
        )
        try:
            return backend.compile(
                source.text if wgsl else compile_glsl(source.text), shader.writable, robust
            )
        except ShaderError as error:
            raise source.compiler_error(shader.template, str(error)) from None

    def _compile_module(self, module: Module, writable: Sequence[bool]) -> Pipeline:
        check_backend(module, self._spec)
        try:
            return self.queue.backend.compile(module.code, writable, True, module.layout)
        except ShaderError as error:
            raise ShaderError(f"{module.name} does not compile:\n{error}") from None
        except LimitError as error:
            raise LimitError(f"{module.name}: {error}") from None

    def _probe_subgroups(self, limits: Limits) -> int:
        """The subgroup size that a shader sees, or 0 unless subgroups are runs of consecutive lanes."""
        planner = Planner(Target(limits), inputs=0)
        report = planner.new((3, _PROBE_LANES), I32)
        names = ("sizes", "leaders", "places")
        operands = {name: write(report.index(i), "lanes") for i, name in enumerate(names)}
        planner.add(Kernel("subgroup_probe.wgsl.j2", Tiling(_PROBE_LANES, {}), operands, subgroups=True))
        nbytes, (stage,) = I32.nbytes(report.size), planner.finish(()).stages
        with self.queue.lock:
            storage = Storage(self.pool, [nbytes])
            self.queue.record(self.steps(stage, labels("", stage)), [storage.buffers], limits.work)
            sizes, leaders, places = storage.download(self.queue, 0, nbytes).view(np.int32).reshape(3, -1)
        size, lanes = int(sizes[0]), np.arange(_PROBE_LANES)
        regular = size > 0 and _PROBE_LANES % size == 0 and (sizes == size).all()
        return size if regular and (places == lanes % size).all() and (leaders == lanes - places).all() else 0
