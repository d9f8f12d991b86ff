"""Times each kernel that a block of code runs."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shadegrad.core.errors import ArgumentError
from shadegrad.runtime.execution.queue import Timing, listeners

_CLOCKS = {"device": "device timestamps", "host": "the host clock, which includes submitting and waiting"}
_WORST = {"registers": max, "spills": max, "occupancy": min}


@dataclass(frozen=True)
class Row:
    """All dispatches of one op's kernel on one device."""

    op: str
    kernel: str
    """The name of its template."""
    device: str
    clock: str
    """"device" or "host"."""
    calls: int
    seconds: float
    gflops: float
    gbps: float
    registers: int | None = None
    """This and the next two are the worst of the kernel's variants, where the driver reports them."""
    spills: int | None = None
    occupancy: int | None = None


class profile:
    """Inside `with profile() as p:` every dispatch, of any thread or plan, runs alone and is timed."""

    def __init__(self) -> None:
        self._timings: list[Timing] = []

    def __enter__(self) -> "profile":
        if self._timings.append in listeners:
            raise ArgumentError("profile: this one is already running; make another")
        listeners.append(self._timings.append)
        return self

    def __exit__(self, *exception: object) -> None:
        listeners.remove(self._timings.append)

    @property
    def rows(self) -> list[Row]:
        """The longest first."""
        groups: dict[tuple[str, str, str, str], list[Timing]] = {}
        for each in self._timings:
            groups.setdefault((each.label.op, each.label.kernel, each.device, each.clock), []).append(each)
        rows = []
        for key, timings in groups.items():
            seconds = sum(each.seconds for each in timings)
            flops, moved = sum(t.label.flops for t in timings), sum(t.label.moved for t in timings)
            row = Row(*key, len(timings), seconds, _rate(flops, seconds), _rate(moved, seconds))
            rows.append(replace(row, **_worst_figures(timings)))
        return sorted(rows, key=lambda row: -row.seconds)

    def table(self) -> str:
        """The rows as text, with a table for each device."""
        rows = self.rows
        if not rows:
            return "no kernel ran"
        lines = []
        for device, clock in dict.fromkeys((row.device, row.clock) for row in rows):
            own = [row for row in rows if (row.device, row.clock) == (device, clock)]
            total = sum(row.seconds for row in own)
            figures = [name for name in _WORST if any(getattr(row, name) is not None for row in own)]
            cells = [["op", "kernel", "calls", "ms", "%", "us/call", "GFLOP/s", "GB/s", *figures]]
            cells += [[*_cells(row, total), *(str(getattr(row, name)) for name in figures)] for row in own]
            blanks = [""] * (4 + len(figures))
            cells.append(["total", "", str(sum(row.calls for row in own)), f"{total * 1e3:.3f}", *blanks])
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            lines.append(f"{device}, by {_CLOCKS[clock]}")
            for line in cells:
                padded = [(c.ljust if i < 2 else c.rjust)(widths[i]) for i, c in enumerate(line)]
                lines.append("  ".join(padded).rstrip())
        return "\n".join(lines)

    __str__ = table

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes each dispatch as Trace Event JSON, for Perfetto or chrome://tracing."""
        timings = sorted(self._timings, key=lambda each: each.start)
        tracks = {device: tid for tid, device in enumerate(dict.fromkeys(t.device for t in timings), 1)}
        events: list[dict[str, Any]] = [
            {"name": "thread_name", "ph": "M", "pid": 1, "tid": tid, "args": {"name": device}}
            for device, tid in tracks.items()
        ]
        for label, device, clock, start, seconds, _ in timings:
            rates = {"GFLOP/s": _rate(label.flops, seconds), "GB/s": _rate(label.moved, seconds)}
            events.append(
                {
                    "name": f"{label.op}: {label.kernel}",
                    "cat": label.op,
                    "ph": "X",
                    "pid": 1,
                    "tid": tracks[device],
                    "ts": (start - timings[0].start) * 1e6,
                    "dur": seconds * 1e6,
                    "args": {**rates, "clock": clock},
                }
            )
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")


def _worst_figures(timings: list[Timing]) -> dict[str, Any]:
    known = [each.statistics for each in timings if each.statistics]
    return {
        name: worst([figure for each in known if (figure := getattr(each, name)) is not None], default=None)
        for name, worst in _WORST.items()
    }


def _rate(count: float, seconds: float) -> float:
    """A coarse clock may see no time pass."""
    return count / seconds / 1e9 if seconds else 0.0


def _cells(row: Row, total: float) -> list[str]:
    share = 100 * row.seconds / total if total else 0
    times = f"{row.seconds * 1e3:.3f}", f"{share:.1f}", f"{row.seconds / row.calls * 1e6:.1f}"
    return [row.op, row.kernel, str(row.calls), *times, f"{row.gflops:.2f}", f"{row.gbps:.2f}"]
