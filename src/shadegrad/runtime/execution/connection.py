"""An opened adapter: its queue, its pool and its pipelines, shared by every limits profile on it."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from shadegrad.core.dtypes import I32
from shadegrad.core.errors import ShaderError
from shadegrad.core.kernel import Kernel, Tiling, write
from shadegrad.core.launch import Shader, Stage, labels, param_format
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Planner, Target
from shadegrad.runtime.backends.base import MAX_PARAMS_BYTES, Adapter, Pipeline
from shadegrad.runtime.execution.pool import Pool
from shadegrad.runtime.execution.queue import Queue, Step
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.process import uses_driver
from shadegrad.runtime.quirks import surest_subgroup, with_known_faults
from shadegrad.runtime.settings import disabled_features
from shadegrad.shaders.assemble import assemble
from shadegrad.shaders.glslang import compile_glsl, lacking_features

_PROBE_LANES = 128


class Connection:
    def __init__(self, adapter: Adapter, spec: str) -> None:
        limits = with_known_faults(adapter).without(*disabled_features())
        self.queue = Queue(adapter.open(limits), f"{spec} ({adapter.name})", "timestamps" in limits.features)
        uses_driver(self)
        if self.queue.backend.language == "spirv":
            limits = limits.without(*lacking_features())
        self.pool = Pool(self.queue, adapter)
        self.scratch: WeakKeyDictionary[Storage, None] = WeakKeyDictionary()
        """What captured plans keep their temporaries in."""
        self._pipelines: dict[Shader, Pipeline] = {}
        measured = self._probe_subgroups(limits) if "subgroups" in limits.features else 0
        if not limits.matrix_unit or limits.matrix_unit.lanes != measured:
            # Matrix kernels count on the reported size, and lavapipe may run narrower subgroups.
            limits = limits.without("matrices")
        size = surest_subgroup(adapter, measured)
        self.limits = replace(limits if size >= 4 else limits.without("subgroups"), subgroup_size=size)

    def steps(self, stage: Stage, op: str = "") -> list[Step]:
        """A stage's launches, ready to record. Compiles its shader on first use."""
        if not stage.launches:
            return []
        shader = stage.shader
        writable = (*(binding.access != "read" for binding in shader.bindings), *[True] * shader.audit)
        with self.queue.lock:
            if shader not in self._pipelines:
                self._pipelines[shader] = self._compile(shader, writable)
        pipeline = self._pipelines[shader]
        launches = zip(stage.launches, labels(op, stage), strict=True)
        return [
            Step(pipeline, x.windows, writable, x.params, x.groups, x.work, label) for x, label in launches
        ]

    def _compile(self, shader: Shader, writable: tuple[bool, ...]) -> Pipeline:
        backend, params_bytes = self.queue.backend, param_format(shader).size
        if params_bytes > MAX_PARAMS_BYTES:
            raise ShaderError(
                f"{shader.template}: p takes {params_bytes} bytes; the limit is {MAX_PARAMS_BYTES}"
            )
        wgsl = backend.language == "wgsl"
        source = assemble(shader, "wgsl" if wgsl else "glsl", uniform_params=backend.uniform_params)
        try:
            return backend.compile(source.text if wgsl else compile_glsl(source.text), writable)
        except ShaderError as error:
            raise source.compiler_error(shader.template, str(error)) from None

    def _probe_subgroups(self, limits: Limits) -> int:
        """The subgroup size that a shader sees, or 0 unless subgroups are runs of consecutive lanes."""
        planner = Planner(Target(limits), inputs=0)
        report = planner.new((3, _PROBE_LANES), I32)
        names = ("sizes", "leaders", "places")
        operands = {name: write(report.index(i), "lanes") for i, name in enumerate(names)}
        planner.add(Kernel("subgroup_probe.wgsl.j2", Tiling(_PROBE_LANES, {}), operands, subgroups=True))
        nbytes = I32.nbytes(report.size)
        with self.queue.lock:
            storage = Storage(self.pool, [nbytes])
            self.queue.record(self.steps(planner.finish(()).stages[0]), [storage.buffers], limits.work)
            sizes, leaders, places = storage.download(self.queue, 0, nbytes).view(np.int32).reshape(3, -1)
        size, lanes = int(sizes[0]), np.arange(_PROBE_LANES)
        regular = size > 0 and _PROBE_LANES % size == 0 and (sizes == size).all()
        return size if regular and (places == lanes % size).all() and (leaders == lanes - places).all() else 0
