"""What differs between Linux, macOS, Windows and Android."""

import ctypes
import os
import re
import shlex
import sys
from collections.abc import Iterable

CURRENT = {"win32": "windows", "darwin": "macos"}.get(
    sys.platform, "android" if hasattr(sys, "getandroidapilevel") else "linux"
)
"""The other kinds of Unix count as Linux."""


def pick(*, linux: str, macos: str, windows: str, android: str) -> str:
    """The words for this system's user, who has no use for the others."""
    return {"linux": linux, "macos": macos, "windows": windows, "android": android}[CURRENT]


def command_line(words: Iterable[str]) -> str:
    """Quoted for the user to paste. Double quotes are the only ones that cmd and PowerShell share."""
    if CURRENT != "windows":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w./\\:-]+", word) else f'"{word}"' for word in words)


def memory_bytes() -> int | None:
    """The physical memory that the system can use."""
    if sys.platform == "win32":
        # MEMORYSTATUSEX: its own size in the first four bytes, then the total in the second eight.
        status = (ctypes.c_uint64 * 8)(64)
        return int(status[1]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
