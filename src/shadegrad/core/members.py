"""Lays the values of a shader's uniform blocks and push constants out as bytes."""

import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.module import Block, Member, Module, Type

_CODES = dict(zip("i8 u8 i16 u16 i32 u32 i64 u64 f16 f32 f64 bool".split(), "bBhHiIqQefdI", strict=True))  # noqa: SIM905


def scalar_bytes(kind: str, value: Any, what: str) -> bytes:
    """`kind` is the name of a scalar type. Nothing is rounded to an integer or wrapped."""
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    real = kind.startswith("f")
    if not isinstance(value, int | float if real else int):
        shown = repr(value) if isinstance(value, float | str | None) else f"a {type(value).__name__}"
        wanted = "a number" if real else "True or False" if kind == "bool" else "an integer"
        raise ArgumentTypeError(f"{what} is {shown}, but the shader declares {kind}; give {wanted}")
    try:
        if kind != "bool" or value in (0, 1):
            return struct.pack(f"<{_CODES[kind]}", value)
    except (struct.error, OverflowError):
        pass
    raise ArgumentError(f"{what} is {value}, which is outside the range of {kind}")


def scalar_value(kind: str, data: bytes, at: int = 0) -> Any:
    return struct.unpack_from(f"<{_CODES[kind]}", data, at)[0]


def _members(module: Module) -> Iterator[tuple[Block, Member]]:
    """With offsets in the parameter bytes. A name that two blocks have is given as `block.name`."""
    found = [
        (block, member._replace(offset=start + member.offset))
        for block, start in zip(module.blocks, module.offsets, strict=False)
        for member in block.type.members or [Member(block.name, 0, block.type)]
    ]
    counts = Counter(member.name for _, member in found)
    for block, member in found:
        yield (
            block,
            member if counts[member.name] == 1 else member._replace(name=f"{block.name}.{member.name}"),
        )


def member_types(module: Module) -> dict[str, str]:
    return {member.name: member.type.name for _, member in _members(module)}


def pack(module: Module, values: Mapping[str, Any]) -> bytes:
    """The members of a block that the code never reads may be left out."""
    data, members = bytearray(module.offsets[-1]), list(_members(module))
    optional = {member.name for block, member in members if not block.used}
    _fill(data, [member for _, member in members], 0, values, "", optional)
    return bytes(data)


def _fill(
    data: bytearray,
    members: Sequence[Member],
    at: int,
    values: Mapping[str, Any],
    path: str,
    optional: set[str],
) -> None:
    names = [member.name for member in members]
    unknown = [f"{path}{name}" for name in values if name not in names]
    missing = [name for name in names if name not in values and name not in optional]
    if unknown or missing:
        problem = (
            f"there is no member {unknown[0]}"
            if unknown
            else f"no value was given for the member {path}{missing[0]}"
        )
        listed = ", ".join(f"{path}{member.name}: {member.type.name}" for member in members) or "none"
        way = ""
        if not (unknown or path) and (missing[0] in ("groups", "members") or "." in missing[0]):
            way = f"; give it as members={{{missing[0]!r}: ...}}"
        raise ArgumentError(f"{problem}{way}. The shader has {listed}")
    for name, offset, kind in members:
        if name in values:
            _put(data, kind, at + offset, values[name], f"{path}{name}")


def _put(data: bytearray, kind: Type, at: int, value: Any, path: str) -> None:
    if kind.members:
        if not isinstance(value, Mapping):
            names = ", ".join(member.name for member in kind.members)
            raise ArgumentTypeError(f"{path} is a struct; give a dict with {names}")
        _fill(data, kind.members, at, value, f"{path}.", set())
    elif kind.item:
        listed = isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim)
        if not listed or len(value) != kind.length:
            error = ArgumentError if listed else ArgumentTypeError
            raise error(f"{path} is declared as {kind.name}; give a sequence of {kind.length} values")
        for index, each in enumerate(value):
            _put(data, kind.item, at + index * kind.stride, each, f"{path}[{index}]")
    else:
        data[at : at + kind.size] = scalar_bytes(kind.name, value, path)


def unpack(module: Module, data: bytes) -> dict[str, Any]:
    """The values that `pack` took, as numbers, lists and dicts."""
    return {member.name: _get(data, member.type, member.offset) for _, member in _members(module)}


def _get(data: bytes, kind: Type, at: int) -> Any:
    if kind.members:
        return {member.name: _get(data, member.type, at + member.offset) for member in kind.members}
    if kind.item:
        return [_get(data, kind.item, at + index * kind.stride) for index in range(kind.length)]
    return scalar_value(kind.name, data, at)
