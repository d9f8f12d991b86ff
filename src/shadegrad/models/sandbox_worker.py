"""The child process of `sandbox.py`: Jinja's immutable sandbox with transformers' conventions, under limits.

It first says whether its memory can be limited. Then it answers each pickled request on its input.
A template that runs out of time ends the process.
"""

import ctypes
import faulthandler
import functools
import json
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Reply = str | tuple[str, int | None]
"""The text, or why there is none, with the line of a syntax error."""

if sys.platform == "win32":

    class _JobLimits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, as 64-bit Windows lays it out."""

        _fields_ = [
            ("time_limits", ctypes.c_uint64 * 2),
            ("flags", ctypes.c_uint32),
            ("others", ctypes.c_uint64 * 11),
            ("process_memory", ctypes.c_uint64),
            ("job_memory", ctypes.c_uint64 * 3),
        ]

    class _Limits:
        """A job object limits the memory. A watchdog thread, which needs no GIL, limits the elapsed time."""

        def __init__(self) -> None:
            self._api = ctypes.WinDLL("kernel32")
            self._job = ctypes.c_void_p(self._api.CreateJobObjectW(None, None))
            self._api.AssignProcessToJobObject(self._job, ctypes.c_void_p(-1))  # -1 is this process.
            self._nowhere = os.open(os.devnull, os.O_WRONLY)

        @contextmanager
        def applied(self, seconds: float, memory: int) -> Iterator[None]:
            faulthandler.dump_traceback_later(seconds, exit=True, file=self._nowhere)
            self._set(_JobLimits(flags=0x100, process_memory=memory))  # JOB_OBJECT_LIMIT_PROCESS_MEMORY
            try:
                yield
            finally:
                self._set(_JobLimits())
                faulthandler.cancel_dump_traceback_later()

        def _set(self, limits: _JobLimits) -> None:
            extended = 9  # JobObjectExtendedLimitInformation
            self._api.SetInformationJobObject(
                self._job, extended, ctypes.byref(limits), ctypes.sizeof(limits)
            )

else:
    import resource

    class _Limits:
        """RLIMIT_AS limits the memory. SIGPROF ends the process even inside one long operation in C."""

        def __init__(self) -> None:
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
            self._inherited = resource.getrlimit(resource.RLIMIT_AS)
            # The limit counts what is already mapped, which on macOS is hundreds of gigabytes.
            try:
                self._mapped = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
            except OSError:
                with os.popen(f"/bin/ps -o vsz= -p {os.getpid()}") as kilobytes:
                    self._mapped = int(kilobytes.read().strip() or 0) << 10

        @contextmanager
        def applied(self, seconds: float, memory: int) -> Iterator[None]:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            # This fails if the hard limit is lower already.
            with suppress(ValueError):
                resource.setrlimit(resource.RLIMIT_AS, (self._mapped + memory, self._inherited[1]))
            try:
                yield
            finally:
                resource.setrlimit(resource.RLIMIT_AS, self._inherited)
                signal.setitimer(signal.ITIMER_PROF, 0)


class _Generation(Extension):
    """transformers' `{% generation %}` tag, which changes nothing in the text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message or "it raised an exception with no message")


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, it leaves HTML and accents as they are."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(source)


def _rendered(source: str, variables: dict[str, Any], longest: int) -> Reply:
    try:
        text = _compiled(source).render(variables)
    except MemoryError:
        raise
    except Exception as error:
        # This too must run under the limits, since a template can raise a value whose text is huge.
        return str(error)[:longest], error.lineno if isinstance(error, jinja2.TemplateSyntaxError) else None
    return text if len(text) <= longest else (f"it writes more than {longest} characters", None)


def _reply(
    limits: _Limits,
    source: str,
    variables: dict[str, Any],
    date: datetime,
    seconds: float,
    memory: int,
    longest: int,
) -> Reply:
    given = len(repr(variables))
    try:
        with limits.applied(seconds * (1 + given / 100_000), memory + 256 * given):
            return _rendered(source, {"strftime_now": date.strftime} | variables, longest + 8 * given)
    except MemoryError:
        # Compiled templates hold their constants, which count against the limit.
        _compiled.cache_clear()
        return "it needs too much memory", None


def _memory_is_limited(limits: _Limits) -> bool:
    """Some systems, such as macOS before 12, accept a limit and ignore it. The pages here stay untouched."""
    try:
        with limits.applied(60, 64 << 20):
            bytes(512 << 20)
    except MemoryError:
        return True
    return False


def _serve() -> NoReturn:
    limits = _Limits()
    # Under PYTHONUNBUFFERED, sys.stdout.buffer could write only a part of a reply.
    replies = os.fdopen(sys.stdout.fileno(), "wb")
    reply: object = _memory_is_limited(limits)
    # These errors mean that the parent is gone.
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            pickle.dump(reply, replies)
            replies.flush()
            reply = _reply(limits, *pickle.load(sys.stdin.buffer))
    # A normal exit would try again to flush the reply, and complain.
    os._exit(0)


if __name__ == "__main__":
    _serve()
