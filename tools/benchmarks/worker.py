"""A process for each contender: their native libraries clash, and one that aborts must not end the run."""

import multiprocessing
import os
import pkgutil
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Self

from .contender import Contender, MissingError
from .device import PhysicalDevice, opened_in
from .measure import Measurement, Trial, measure

BACKENDS = ("vulkan", "webgpu")
CONTENDERS = {
    **{backend: ("ours:Shadegrad", backend) for backend in BACKENDS},
    "ggml": ("ggml:Ggml",),
    "onnxruntime": ("onnx_runtime:OnnxRuntime",),
    "pytorch": ("pytorch:PyTorch",),
}
"""By name, since importing one needs its libraries: the class, and its arguments after the device."""


class Worker:
    def __init__(self, name: str, device: PhysicalDevice, env: Mapping[str, str] | None = None) -> None:
        self.name = name
        self.version = "did not start"
        self._device = device
        self._env = device.environment | dict(env or {})
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "output.txt")
        self._process: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._folder.cleanup()

    def measure(self, trial: Trial) -> Measurement:
        if self._process is None:
            self._log.write_text("")
            self._process = ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), _start, (self._env, self._log)
            )
        try:
            self.version, result = self._process.submit(_serve, self.name, self._device, trial).result()
        except BrokenProcessPool:
            self._stop()
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            return Measurement("failed", f"its process died; the last line it printed: {last_words}")
        others = opened_in(self._log.read_text(errors="replace")) - {self._device.name}
        # Ours opens other devices merely to list them, and checks the name of the one that it uses.
        if others and self.name not in BACKENDS:
            return Measurement("unsupported", f"it chose another device: {', '.join(others)}")
        return result

    def _stop(self) -> None:
        if self._process:
            self._process.shutdown(cancel_futures=True)
        self._process = None


_contender: Contender | None = None


def _start(env: Mapping[str, str], log: Path) -> None:
    os.environ.update(env)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def _serve(name: str, device: PhysicalDevice, trial: Trial) -> tuple[str, Measurement]:
    global _contender
    try:
        if _contender is None:
            path, *arguments = CONTENDERS[name]
            _contender = pkgutil.resolve_name(f"{__package__}.{path}")(device, *arguments)
        return _contender.version, measure(_contender, trial)
    except (ImportError, MissingError) as error:
        return f"missing: {error}", Measurement("missing", str(error))
    except Exception as error:
        version = _contender.version if _contender else "did not start"
        return version, Measurement("failed", f"{type(error).__name__}: {error}")
