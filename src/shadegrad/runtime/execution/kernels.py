"""A compiled kernel, and what the driver's compiler says of it."""

from functools import cached_property
from pathlib import PurePath

from shadegrad.core.launch import Shader
from shadegrad.runtime.backends.base import Pipeline
from shadegrad.runtime.backends.statistics import Statistics
from shadegrad.runtime.execution.queue import Queue


class CompiledKernel:
    """One variant of a template on one device. The driver compiles it again to answer a question."""

    def __init__(self, shader: Shader, pipeline: Pipeline, queue: Queue) -> None:
        self.shader, self.pipeline, self._queue = shader, pipeline, queue

    @property
    def template(self) -> str:
        """Its name as a profile shows it, such as "matmul/matrix"."""
        path = PurePath(self.shader.template)
        return (path.name if path.is_absolute() else self.shader.template).partition(".")[0]

    @property
    def statistics(self) -> Statistics | None:
        """None where the driver does not tell."""
        return self._queue.statistics(self.pipeline)

    @cached_property
    def listings(self) -> dict[str, str]:
        """The driver's intermediate forms and its machine code, under its own names for them."""
        with self._queue.lock:
            return self._queue.backend.listings(self.pipeline)

    @property
    def machine_code(self) -> str | None:
        return next((text for name, text in self.listings.items() if "assembly" in name.lower()), None)
