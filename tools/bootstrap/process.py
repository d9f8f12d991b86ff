"""Messages, locks and child processes. Standard output is left to the command being launched."""

import fcntl
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FETCHED = ROOT / ".tools"


class SetupError(Exception):
    """Something could not be provided; the message says what to do."""


def say(message: str) -> None:
    print(f"shadegrad: {message}", file=sys.stderr, flush=True)


def call(*command: str | Path, env: Mapping[str, str] | None = None) -> None:
    """Run an installer, which must neither write to standard output nor use up standard input."""
    if status := subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, env=env):
        raise SetupError(f"`{shlex.join(map(str, command))}` failed with status {status}.")


def output_of(*command: str | Path) -> str:
    """What a command prints, or nothing if it is absent or fails."""
    try:
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True
        )
    except (OSError, subprocess.CalledProcessError):
        return ""


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Exclude other set-ups. The system drops the lock of a process that dies."""
    path = FETCHED / "locks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process to finish setting up {name}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
