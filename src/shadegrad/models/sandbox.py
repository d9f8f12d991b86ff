"""Renders chat templates in a child process, which `sandbox_worker.py` runs.

A template comes with a model, so it is not trusted. Jinja's sandbox keeps it away from Python's objects,
but bounds neither its time nor its memory. The operating system does that, and only for a whole process.
"""

import io
import pickle
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from shadegrad.core.worker import Worker, WorkerError

LONGEST_TEMPLATE = 200_000
# What one rendering may take. The worker adds to each in proportion to the size of the input.
CPU_SECONDS = 3.0
MEMORY_BYTES = 256 << 20
OUTPUT_CHARACTERS = 1 << 20

# The worker's exit status when its timer ends it.
if sys.platform == "win32":
    _OUT_OF_TIME = 1
else:
    _OUT_OF_TIME = -signal.SIGPROF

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


def _warn_unless(memory_is_limited: bool) -> None:
    if not memory_is_limited:
        warnings.warn("this system cannot limit a chat template's memory, only its time", stacklevel=2)


_worker = Worker(
    Path(__file__).with_name("sandbox_worker.py"),
    [Path(sys.modules[name].__path__[0]).parent for name in (jinja2.__name__, "markupsafe")],
    _warn_unless,
)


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
    try:
        reply = _worker.ask(request.getvalue())
    except WorkerError as error:
        if error.status is None:
            raise RenderError("templates run in a child process, and sys.executable is not Python") from None
        if error.status == _OUT_OF_TIME and not error.starting:
            raise RenderError("it takes too long") from None
        raise RenderError(f"the process that renders it ended with status {error.status}") from None
    if not isinstance(reply, str):
        raise RenderError(*reply)
    return reply
