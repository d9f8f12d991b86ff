"""An opened adapter: its queue, its pool and its pipelines, shared by every limits profile on it."""

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shadegrad.core.dtypes import I32, Array
from shadegrad.core.errors import ShaderError
from shadegrad.core.kernel import Kernel, Tiling, write
from shadegrad.core.launch import Shader, Stage, labels, param_format
from shadegrad.core.limits import Limits
from shadegrad.core.planner import OpPlan, Planner, Slot, Target
from shadegrad.core.view import View, buffer_sizes
from shadegrad.runtime.backends.base import MAX_PARAMS_BYTES, Adapter, Pipeline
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

_PROBE_LANES = 128
_USUAL_SUBGROUP = 32
"""Assumed where no probe can run and the backend does not know the size."""


class Prepared(NamedTuple):
    """A plan with its pipelines."""

    slots: tuple[tuple[Slot, list[int]], ...]
    """The plan's own storages, with the sizes of their buffers."""
    stages: tuple[tuple[frozenset[int], list[Step]], ...]
    """The slots that each stage writes, and its steps."""
    steps: list[Step]
    """Those of all stages."""
    changed_inputs: tuple[int, ...]
    outputs: tuple[tuple[int, View | None], ...]
    """Each result's slot, and its view as a tensor has it."""
    fingerprint: int
    """Of the call's key as text, since Python gives -1 and -2 one hash."""

    def steps_without(self, reused: Set[int]) -> list[Step]:
        """Less those that write slots whose values are there already."""
        return [step for written, own in self.stages if written.isdisjoint(reused) for step in own]


class Connection:
    def __init__(self, adapter: Adapter, spec: str) -> None:
        limits = with_known_faults(adapter).without(*disabled_features())
        backend = adapter.open(limits)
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
        self.scratch: WeakKeyDictionary[Storage, None] = WeakKeyDictionary()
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

    def prepare(self, plan: OpPlan, inputs: int, op: str = "", fingerprint: int = 0) -> Prepared:
        stages = []
        for stage in plan.stages:
            pairs = zip(stage.views, stage.shader.bindings, strict=True)
            written = frozenset(view.slot for view, binding in pairs if binding.access != "read")
            stages.append((written, self._steps(stage, op)))
        return Prepared(
            tuple((slot, buffer_sizes(slot.view)) for slot in plan.slots),
            tuple(stages),
            [step for _, steps in stages for step in steps],
            tuple({slot for written, _ in stages for slot in written if slot < inputs}),
            tuple((view.slot, view._replace(slot=-1)) if view else (-1, None) for view in plan.outputs),
            fingerprint,
        )

    def _steps(self, stage: Stage, op: str = "") -> list[Step]:
        """A stage's launches, ready to record. Compiles its shader on first use."""
        if not stage.launches:
            return []
        shader = stage.shader
        writable = (*(binding.access != "read" for binding in shader.bindings), *[True] * shader.audit)
        with self.queue.lock:
            if shader not in self.kernels:
                self.kernels[shader] = CompiledKernel(shader, self._compile(shader, writable), self.queue)
        pipeline = self.kernels[shader].pipeline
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
        # The audit shows that built-in kernels stay in range. It must itself survive one that does not.
        robust = shader.audit or not (TEMPLATES / shader.template).resolve().is_relative_to(
            TEMPLATES.resolve()
        )
        try:
            return backend.compile(source.text if wgsl else compile_glsl(source.text), writable, robust)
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
            self.queue.record(self._steps(planner.finish(()).stages[0]), [storage.buffers], limits.work)
            sizes, leaders, places = storage.download(self.queue, 0, nbytes).view(np.int32).reshape(3, -1)
        size, lanes = int(sizes[0]), np.arange(_PROBE_LANES)
        regular = size > 0 and _PROBE_LANES % size == 0 and (sizes == size).all()
        return size if regular and (places == lanes % size).all() and (leaders == lanes - places).all() else 0
