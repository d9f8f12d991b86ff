"""A shader's entry in the manifest, and a launch's parameters by name. Ours and users' shaders look alike."""

import math
import struct
from typing import Any, NamedTuple

from shadegrad.core.kernel import Tiling
from shadegrad.core.launch import Shader, param_fields, param_format

Json = dict[str, Any]

_CODES = {
    **{"f16": "e", "f32": "f", "f64": "d", "bool": "I"},
    **{"i8": "b", "i16": "h", "i32": "i", "i64": "q", "u8": "B", "u16": "H", "u32": "I", "u64": "Q"},
}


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
    needs = {
        "subgroups": shader.subgroups,
        "cooperative-matrix": shader.matrices,
        "packed_4x8_integer_dot_product": b"dot4I8Packed" in code.content
        or b"integer_dot_product" in code.content,
    }
    described: Json = {
        "file": code.file,
        "entry_point": "main",
        "workgroup_size": [shader.workgroup, 1, 1],
        "shared_bytes": Tiling(shader.workgroup, {}, dict(shader.shared)).shared_bytes,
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
        "param_blocks": _blocks(shader),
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
    return [{"name": "p", **place, "offset": 0, "size": param_format(shader).size, "members": members}]


def named_params(described: Json, data: bytes) -> Json:
    """A launch's values, for a shader as `describe_shader` gives it."""
    values = {}
    for block in described["param_blocks"]:
        for each in block["members"]:
            (value,) = struct.unpack_from(f"<{_CODES[each['type']]}", data, block["offset"] + each["offset"])
            values[each["name"]] = json_number(value)
    return values
