"""A Python script in a child process, which answers pickled requests one at a time."""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# Run by its path, a script starts without importing this package.
_BOOT = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"


class WorkerError(Exception):
    def __init__(self, status: int | None, starting: bool) -> None:
        self.status = status
        """The process's exit status, or None if there is no Python to start."""
        self.starting = starting


class Worker:
    """One process for all threads. It starts when needed, and the script must exit when its input closes.

    Beyond the standard library, it can import only from `folders`. It first sends a greeting unasked, which
    goes to `greeted`.
    """

    def __init__(
        self, script: Path, folders: Sequence[Path] = (), greeted: Callable[[Any], None] = lambda _: None
    ) -> None:
        self._command, self._greeted = ["-P", "-S", "-c", _BOOT, str(script), *map(str, folders)], greeted
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_after_fork)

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

    def _forget_after_fork(self) -> None:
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
            raise WorkerError(None, starting=True)
        self._process = subprocess.Popen(
            [sys.executable, *self._command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # These keep the terminal's Ctrl-C away from it, on POSIX and on Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._greeted(self._exchange(b"", starting=True))

    def _exchange(self, request: bytes, starting: bool = False) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            process.stdin.write(request)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise WorkerError(process.wait(), starting) from None
