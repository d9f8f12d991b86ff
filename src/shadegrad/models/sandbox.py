"""Renders chat templates in a child process, which `sandbox_worker.py` runs.

A template comes with a model, so it is not trusted. Jinja's sandbox keeps it away from Python's objects,
but bounds neither its time nor its memory. The operating system does that, and only for a whole process.
"""

import atexit
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

LONGEST_TEMPLATE = 200_000
# What one rendering may take. The worker adds to each in proportion to the size of the input.
CPU_SECONDS = 3.0
MEMORY_BYTES = 256 << 20
OUTPUT_CHARACTERS = 1 << 20

# Run by its path, the worker imports Jinja without the rest of this package.
_BOOT = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"
_OUT_OF_TIME = 1 if sys.platform == "win32" else -signal.SIGPROF
"""The worker's exit status when its timer ends it."""

_fixed_date: ContextVar[datetime | None] = ContextVar("date", default=None)


class RenderError(Exception):
    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line
        """Of a syntax error."""


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Sends an enum's member or a NumPy scalar as its plain value, as the worker lacks their classes."""
        kinds: tuple[Any, ...] = (str, int, float)
        plain = ((kind, kind.__getnewargs__(value)) for kind in kinds if isinstance(value, kind))
        return next(plain, NotImplemented)


class _Worker:
    """One process for all threads. It starts when needed, and exits when its input closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> Any:
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                return self._exchange(request)
            except BaseException:
                # After a Ctrl-C, the next request must not get this one's reply.
                self.stop()
                raise

    def stop(self) -> None:
        if process := self._detach():
            process.kill()
            process.wait()

    def forget_after_fork(self) -> None:
        """The worker stays the parent's, and a forked child starts its own."""
        self._lock = threading.Lock()
        if process := self._detach():
            process.returncode = 0

    def _detach(self) -> "subprocess.Popen[bytes] | None":
        process, self._process = self._process, None
        pipes: Any = (process.stdin, process.stdout) if process else ()
        for pipe in pipes:
            # Closing the buffer instead would send half a request, or wait for another thread.
            pipe.raw.close()
        return process

    def _start(self) -> None:
        self.stop()
        if not sys.executable or getattr(sys, "frozen", False):
            raise RenderError("templates run in a child process, and sys.executable is not Python")
        script = Path(__file__).with_name("sandbox_worker.py")
        libraries = [Path(sys.modules[name].__path__[0]).parent for name in (jinja2.__name__, "markupsafe")]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-S", "-c", _BOOT, script, *libraries],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # These keep the terminal's Ctrl-C away from it, on POSIX and on Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        if not self._exchange(b"", starting=True):
            warnings.warn("this system cannot limit a chat template's memory, only its time", stacklevel=2)

    def _exchange(self, request: bytes, starting: bool = False) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            process.stdin.write(request)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            if process.wait() == _OUT_OF_TIME and not starting:
                raise RenderError("it takes too long") from None
            raise RenderError(f"the process that renders it ended with status {process.returncode}") from None


_worker = _Worker()
atexit.register(_worker.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.forget_after_fork)


@contextmanager
def dated(date: datetime) -> Iterator[None]:
    """Inside, templates that write the date write this one."""
    token = _fixed_date.set(date)
    try:
        yield
    finally:
        _fixed_date.reset(token)


def render(source: str, variables: Mapping[str, Any]) -> str:
    """`variables` hold only what JSON can."""
    if len(source) > LONGEST_TEMPLATE:
        raise RenderError(f"it has {len(source)} characters; the limit is {LONGEST_TEMPLATE}")
    request, date = io.BytesIO(), _fixed_date.get() or datetime.now()
    _PlainPickler(request).dump((source, dict(variables), date, CPU_SECONDS, MEMORY_BYTES, OUTPUT_CHARACTERS))
    reply = _worker.ask(request.getvalue())
    if not isinstance(reply, str):
        raise RenderError(*reply)
    return reply
