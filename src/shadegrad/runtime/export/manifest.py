"""Describes an executable as JSON. It needs no device. docs/export.md specifies each field."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from shadegrad.core.executable import Command, Executable
from shadegrad.core.integers import round_up
from shadegrad.core.launch import Shader
from shadegrad.core.view import BUFFER_GRAIN, View
from shadegrad.runtime import host
from shadegrad.runtime.export.interfaces import Code, Json, describe_shader, json_number, named_params

FORMAT, VERSION = "shadegrad-plan", 1
"""The version rises with any change that an older player would get wrong."""

_ROLES = {"external": "constant", "kept": "io", "arena": "scratch", "error flag": "error_flag"}


class Port(NamedTuple):
    """A tensor that is filled before a run, or read after it."""

    name: str
    allocation: int
    view: View


class Frozen(NamedTuple):
    """An argument or a result that is no tensor."""

    name: str
    value: int | float | str | None


class Buffers:
    """Numbers the buffers of all allocations in one run."""

    def __init__(self, executable: Executable) -> None:
        self._sizes = [allocation.sizes for allocation in executable.allocations]
        self.first = [0, *accumulate(map(len, self._sizes))]
        """For each allocation, the number of its first buffer."""

    def ranges(self, allocation: int, start: int, end: int) -> list[Json]:
        """Where a range of an allocation's bytes lies."""
        found, base = [], 0
        for buffer, size in enumerate(self._sizes[allocation], self.first[allocation]):
            low, high = max(start, base), min(end, base + size)
            if low < high:
                found.append({"buffer": buffer, "offset": low - base, "size": high - low})
            base += size
        return found


def describe(
    executable: Executable,
    inputs: Sequence[Port | Frozen],
    outputs: Sequence[Port | Frozen],
    codes: Mapping[Shader, Code],
    language: str,
    subgroup_size: int = 0,
) -> Json:
    """All of the manifest but the files of data. `subgroup_size` is the one that was planned for."""
    buffers, numbers = Buffers(executable), {shader: index for index, shader in enumerate(codes)}
    shaders = [describe_shader(shader, code, subgroup_size) for shader, code in codes.items()]
    launches = [_launch(each, numbers[each.shader], shaders, buffers) for each in executable.commands]
    described = _buffers(executable)
    return {
        "format": FORMAT,
        "version": VERSION,
        "language": language,
        "limits": _limits(described, shaders, launches),
        "features": sorted({feature for shader in shaders for feature in shader["features"]}),
        "inputs": [_port(each, buffers) for each in inputs],
        "outputs": [_port(each, buffers) for each in outputs],
        "error_flags": [
            {"buffer": buffers.first[index], "message": allocation.message}
            for index, allocation in enumerate(executable.allocations)
            if allocation.role == "error flag"
        ],
        "buffers": described,
        "shaders": shaders,
        "launches": launches,
    }


def _buffers(executable: Executable) -> list[Json]:
    written = {
        window.slot
        for command in executable.commands
        for window, writes in zip(command.windows, command.shader.writable, strict=True)
        if writes
    }
    return [
        {
            # A binding may reach to the end of a grain.
            "size": round_up(max(size, 1), BUFFER_GRAIN),
            "role": "state" if role == "external" and index in written else _ROLES.get(role, role),
        }
        for index, (role, sizes, *_) in enumerate(executable.allocations)
        for size in sizes
    ]


def _port(port: Port | Frozen, buffers: Buffers) -> Json:
    if isinstance(port, Frozen):
        if isinstance(port.value, float):
            return {"name": port.name, "number": json_number(port.value)}
        return {"name": port.name, "value": port.value}
    name, allocation, view = port
    start, end = host.byte_range(view) if view.size else (0, 0)
    skipped = start // view.dtype.block_bytes * view.dtype.block
    return {
        "name": name,
        "dtype": str(view.dtype),
        "shape": list(view.shape),
        "strides": list(view.strides),
        "offset": view.offset - skipped if view.size else 0,
        "ranges": buffers.ranges(allocation, start, end),
    }


def _launch(command: Command, shader: int, shaders: Sequence[Json], buffers: Buffers) -> Json:
    return {
        "op": command.label.op,
        "shader": shader,
        "groups": list(command.grid),
        "barrier": command.barrier,
        "work": round(command.work),
        "bindings": [
            {"buffer": buffers.first[slot] + buffer, "offset": offset, "size": size}
            for slot, buffer, offset, size in command.windows
        ],
        "params": named_params(shaders[shader], command.params),
        "param_bytes": command.params.hex(),
    }


def _limits(buffers: Sequence[Json], shaders: Sequence[Json], launches: Sequence[Json]) -> dict[str, int]:
    """What it needs, under WebGPU's names."""
    bindings = [binding for launch in launches for binding in launch["bindings"]]
    used: dict[str, Iterable[int]] = {
        "maxBufferSize": (each["size"] for each in buffers),
        "maxStorageBufferBindingSize": (each["size"] for each in bindings),
        "maxStorageBuffersPerShaderStage": (len(each["bindings"]) for each in shaders),
        "maxComputeWorkgroupStorageSize": (each["shared_bytes"] for each in shaders),
        "maxComputeInvocationsPerWorkgroup": (math.prod(each["workgroup_size"]) for each in shaders),
        "maxComputeWorkgroupsPerDimension": (max(each["groups"]) for each in launches),
    }
    for axis, name in enumerate("XYZ"):
        used[f"maxComputeWorkgroupSize{name}"] = [each["workgroup_size"][axis] for each in shaders]
    alignment = math.gcd(BUFFER_GRAIN, *(each["offset"] for each in bindings))
    limits = {name: max(values, default=0) for name, values in used.items()}
    return limits | {"minStorageBufferOffsetAlignment": alignment}
