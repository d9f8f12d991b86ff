"""A shader's entry in the manifest, and a launch's parameters by name. Ours and users' shaders look alike."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from shadegrad.core.integers import round_up
from shadegrad.core.kernel import Tiling
from shadegrad.core.launch import Shader, param_fields, param_format
from shadegrad.core.members import scalar_value
from shadegrad.core.module import Module, Type

Json = dict[str, Any]


_F16 = re.compile(rb"^[^/\n]*\benable\s[\w\s,]*\bf16\b", re.MULTILINE)
_PACKED_DOTS = re.compile(rb"dot4[IU]8Packed|integer_dot_product")


class Code(NamedTuple):
    """A shader as a file."""

    file: str
    content: bytes


def json_number(value: int | float) -> int | float | str:
    """JSON has no word for these floats, so they are spelled as JavaScript and C read them."""
    if isinstance(value, int) or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def describe_shader(shader: Shader, code: Code, subgroup_size: int) -> Json:
    module, shared = shader.module, Tiling(shader.workgroup, {}, dict(shader.shared)).shared_bytes
    needs = {
        "subgroups": shader.subgroups,
        "shader-f16": _F16.search(code.content),
        "cooperative-matrix": shader.matrices or (module and "matrices" in module.features),
        "packed_4x8_integer_dot_product": _PACKED_DOTS.search(code.content),
    }
    described: Json = {
        "file": code.file,
        "entry_point": "main",
        "workgroup_size": list(module.workgroup) if module else [shader.workgroup, 1, 1],
        "shared_bytes": module.shared_bytes if module else shared,
        "features": [name for name, needed in needs.items() if needed],
        "constants": {name: x if isinstance(x, str) else json_number(x) for name, x in shader.constants},
        "bindings": [
            {
                "name": each.name,
                "group": 0,
                "binding": index,
                "access": "read" if each.access == "read" else "read_write",
                "dtype": str(each.dtype),
            }
            for index, each in enumerate(shader.bindings)
        ],
        "param_blocks": list(_own_blocks(module)) if module else _blocks(shader),
    }
    if shader.matrices:
        described["subgroup_size"] = shader.matrices.lanes
    elif shader.subgroups and subgroup_size:
        described["min_subgroup_size"] = subgroup_size
    return described


def _blocks(shader: Shader) -> list[Json]:
    fields = enumerate(param_fields(shader))
    members = [{"name": name, "type": kind, "offset": 4 * index} for index, (name, kind) in fields]
    place = {"kind": "uniform", "group": 0, "binding": len(shader.bindings)}
    size = param_format(shader).size + sum(each.nbytes for each in shader.tables)
    return [{"name": "p", **place, "offset": 0, "size": size, "members": members}]


def _own_blocks(module: Module) -> Iterator[Json]:
    """With several blocks, a member's name starts with its block's."""
    for index, (block, offset) in enumerate(zip(module.blocks, module.offsets, strict=False)):
        uniform = {"kind": "uniform", "group": 0, "binding": len(module.buffers) + index}
        alone = len(module.blocks) == 1 and block.type.members
        yield {
            "name": block.name,
            **({"kind": "push_constant"} if block.push else uniform),
            "offset": offset,
            "size": round_up(block.type.size, 4 if block.push else 16),
            "members": list(_scalars("" if alone else block.name, block.type, 0)),
        }


def _scalars(name: str, kind: Type, offset: int) -> Iterator[Json]:
    if kind.members:
        for member in kind.members:
            yield from _scalars(f"{name}.{member.name}".lstrip("."), member.type, offset + member.offset)
    elif kind.item:
        for index in range(kind.length):
            yield from _scalars(f"{name}[{index}]", kind.item, offset + index * kind.stride)
    else:
        yield {"name": name, "type": kind.name, "offset": offset}


def named_params(described: Json, data: bytes) -> Json:
    """A launch's values, for a shader as `describe_shader` gives it."""
    return {
        each["name"]: json_number(scalar_value(each["type"], data, block["offset"] + each["offset"]))
        for block in described["param_blocks"]
        for each in block["members"]
    }
