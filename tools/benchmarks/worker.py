"""A process for each contender: their native libraries clash, and one that aborts must not end the run."""

import multiprocessing
import os
import pkgutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from .contender import MissingError, UnsupportedError, WrongError
from .deadline import Deadline
from .device import LOADER_LOG, PhysicalDevice, opened_in
from .results import BACKENDS
from .session import Session

CONTENDERS = {
    **{backend: ("ours:Shadegrad", backend) for backend in BACKENDS},
    "ggml": ("ggml:Ggml",),
    "onnxruntime": ("onnx_runtime:OnnxRuntime",),
    "pytorch": ("pytorch:PyTorch",),
}
"""A class in contenders/, by name since importing it needs its libraries, and its further arguments."""
UNTUNED = {"SHADEGRAD_TUNING": "off"}
USUAL_SHARE = 1 / 8


class NoAnswerError(Exception):
    def __init__(self, status: str, note: str) -> None:
        super().__init__(status, note)
        self.status, self.note = status, note


def silent_for(seconds: float) -> NoAnswerError:
    return NoAnswerError("failed", f"it gave no answer in {seconds:.0f} s")


def ended(how: str, output: str) -> NoAnswerError:
    last_words = output.strip().rpartition("\n")[2]
    return NoAnswerError("failed", f"{how} after printing: {last_words}")


class Worker:
    """Starts when first asked, and again after it has died."""

    def __init__(
        self,
        name: str,
        device: PhysicalDevice,
        deadline: Deadline,
        env: Mapping[str, str] | None = None,
        contender: tuple[str, ...] = (),
        share: float = USUAL_SHARE,
    ) -> None:
        """`share` is how much of the deadline one answer may take."""
        self.name, self._contender = name, contender or CONTENDERS[name]
        self.version: str | None = None
        self._device, self._deadline, self._share = device, deadline, share
        self._env = device.only_its_driver | LOADER_LOG | UNTUNED | dict(env or {})
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "output.txt")
        self._process: multiprocessing.Process | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._folder.cleanup()

    def send(self, method: str, *args: Any) -> None:
        """Starts a method of its `Session`."""
        if self._process is None:
            self._log.write_text("")
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            arguments = (theirs, self._contender, self._device, self._env, self._log)
            self._process = context.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()
            theirs.close()
        # If it has died, `receive` says so.
        with suppress(OSError):
            self._pipe.send((method, args))

    def receive(self) -> Any:
        patience = self._deadline.patience(self._share)
        if not self._pipe.poll(patience):
            self._stop()
            self._deadline.check()
            raise silent_for(patience)
        try:
            self.version, answer = self._pipe.recv()
        except (EOFError, OSError):
            self._stop()
            raise ended("its process died", self._output()) from None
        if isinstance(answer, NoAnswerError):
            if answer.status == "failed":
                # Its device may be lost, which would spoil every later case.
                self._stop()
            raise answer
        # Ours opens other devices merely to list them, and checks the name of the one that it uses.
        if self.name not in BACKENDS and (others := opened_in(self._output()) - {self._device.name}):
            raise NoAnswerError("missing", f"it chose another device: {', '.join(others)}")
        return answer

    def ask(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def release(self) -> None:
        if self._process:
            with suppress(NoAnswerError):
                self.ask("release")

    def _output(self) -> str:
        return self._log.read_text(errors="replace")

    def _stop(self) -> None:
        if self._process:
            self._pipe.close()
            self._process.join(0.5)
            self._process.kill()
            self._process.join(5)
        self._process = None


def _serve(
    pipe: Connection, maker: tuple[str, ...], device: PhysicalDevice, env: Mapping[str, str], log: Path
) -> None:
    os.environ.update(env)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    session, version = None, "did not start"
    with suppress(EOFError):
        while True:
            method, args = pipe.recv()
            try:
                if session is None:
                    path, *arguments = maker
                    contender = pkgutil.resolve_name(f"{__package__}.contenders.{path}")(device, *arguments)
                    session, version = Session(contender), contender.version
                answer = getattr(session, method)(*args)
            except (ImportError, MissingError) as error:
                version, answer = f"missing: {error}", NoAnswerError("missing", str(error))
            except UnsupportedError as error:
                answer = NoAnswerError("unsupported", str(error))
            except WrongError as error:
                answer = NoAnswerError("wrong", str(error))
            except Exception as error:
                answer = NoAnswerError("failed", f"{type(error).__name__}: {error}")
            pipe.send((version, answer))
