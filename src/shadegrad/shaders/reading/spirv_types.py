"""The names, decorations, types and constants that a SPIR-V module declares."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shadegrad.core.errors import ArgumentError, ShaderError
from shadegrad.core.integers import round_up
from shadegrad.core.members import scalar_bytes, scalar_value
from shadegrad.core.module import Member, Type
from shadegrad.shaders.reading.words import Instruction, Opcode, literal

SPEC_ID, BUFFER_BLOCK, ROW_MAJOR, ARRAY_STRIDE, MATRIX_STRIDE = 1, 3, 4, 6, 7
BUILT_IN, NON_WRITABLE, BINDING, DESCRIPTOR_SET, OFFSET = 11, 24, 33, 34, 35
"""Decorations."""

_OPERATIONS: dict[int, Callable[..., Any]] = {
    **dict.fromkeys((113, 114), int),
    81: operator.getitem,
    126: operator.neg,
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: operator.floordiv,
    135: lambda a, b: int(a / b),
    137: operator.mod,
    138: lambda a, b: a - b * int(a / b),
    139: operator.mod,
    168: operator.not_,
    169: lambda condition, a, b: a if condition else b,
    **dict.fromkeys((164, 170), operator.eq),
    **dict.fromkeys((165, 171), operator.ne),
    **dict.fromkeys((172, 173), operator.gt),
    **dict.fromkeys((174, 175), operator.ge),
    **dict.fromkeys((176, 177), operator.lt),
    **dict.fromkeys((178, 179), operator.le),
    **dict.fromkeys((194, 195), operator.rshift),
    196: lambda a, b: a << (b & 63),
    **dict.fromkeys((166, 197), operator.or_),
    198: operator.xor,
    **dict.fromkeys((167, 199), operator.and_),
    200: operator.invert,
}
"""By opcode, what a specialised size can be computed with."""
_EXTRACT = 81


class Declarations:
    def __init__(self, body: list[Instruction]) -> None:
        self.body = body
        self.names: dict[int | tuple[int, int], str] = {}
        self.decorations: defaultdict[int | tuple[int, int], dict[int, int]] = defaultdict(dict)
        """Both are by id, or by a struct's id and a member's index."""
        self._places: dict[int, int] = {}
        """Where in the body each type and constant is."""
        self._values: dict[int, Any] = {}
        for at, (opcode, operands) in enumerate(body):
            if opcode == Opcode.NAME:
                self.names[operands[0]] = literal(operands[1:])[0]
            elif opcode == Opcode.MEMBER_NAME:
                self.names[operands[0], operands[1]] = literal(operands[2:])[0]
            elif opcode == Opcode.DECORATE:
                self.decorations[operands[0]][operands[1]] = operands[-1]
            elif opcode == Opcode.MEMBER_DECORATE:
                self.decorations[operands[0], operands[1]][operands[2]] = operands[-1]
            elif Opcode.BOOL <= opcode <= Opcode.POINTER:
                self._places[operands[0]] = at
            elif Opcode.TRUE <= opcode <= Opcode.SPEC_OP:
                self._places[operands[1]] = at

    def __getitem__(self, id: int) -> Instruction:
        return self.body[self._places[id]]

    def __contains__(self, id: int) -> bool:
        return id in self._places

    def specialise(self, constants: Mapping[str | int, Any]) -> None:
        """Makes these values the defaults, by name or by constant_id."""
        numbers = {
            id: own[SPEC_ID] for id, own in self.decorations.items() if SPEC_ID in own and isinstance(id, int)
        }
        known: dict[str | int, int] = {number: number for number in sorted(numbers.values())}
        known |= {self.names[id]: number for id, number in numbers.items() if self.names.get(id)}
        for key, value in constants.items():
            if key not in known:
                listed = ", ".join(map(str, known)) or "none"
                raise ArgumentError(f"there is no specialisation constant {key!r}; the shader has {listed}")
            # The workgroup's size and a named constant may share a number.
            for id in (id for id, number in numbers.items() if number == known[key]):
                type_id = self[id].operands[0]
                kind = self.type(type_id).name
                data = scalar_bytes(kind, value, f"the constant {key}")
                if kind == "bool":
                    changed = Instruction(Opcode.SPEC_TRUE if value else Opcode.SPEC_FALSE, [type_id, id])
                else:
                    padded = data.ljust(4, b"\xff" if kind.startswith("i") and value < 0 else b"\0")
                    changed = Instruction(
                        Opcode.SPEC_CONSTANT, [type_id, id, *np.frombuffer(padded, "<u4").tolist()]
                    )
                self.body[self._places[id]] = changed
        for opcode, operands in self.body:
            if opcode == Opcode.ARRAY and (length := self.value(operands[2])) < 1:
                raise ShaderError(
                    f"an array has the length {length}; set its constant with constants={{...}}"
                )

    def value(self, id: int) -> Any:
        if id not in self._values:
            opcode, (type_id, _, *rest) = self[id]
            self._values[id] = self._evaluate(opcode, self.type(type_id), rest)
        return self._values[id]

    def _evaluate(self, opcode: int, kind: Type, operands: Sequence[int]) -> Any:
        if opcode in (Opcode.CONSTANT, Opcode.SPEC_CONSTANT):
            return scalar_value(kind.name, np.array(operands, "<u4").tobytes())
        if opcode in (Opcode.COMPOSITE, Opcode.SPEC_COMPOSITE):
            return tuple(map(self.value, operands))
        if opcode != Opcode.SPEC_OP:
            return opcode in (Opcode.TRUE, Opcode.SPEC_TRUE)
        operation, first, *others = operands
        try:
            value = _OPERATIONS[operation](
                self.value(first), *(others if operation == _EXTRACT else map(self.value, others))
            )
            return scalar_value(kind.name, (value % 2**64).to_bytes(8, "little"))
        except (KeyError, TypeError, ZeroDivisionError):
            raise ShaderError("a size cannot be computed from its specialisation constants") from None

    def type(self, id: int, around: Mapping[int, int] | None = None) -> Type:
        """`around` has the decorations of the member that it is in, which say how a matrix lies."""
        opcode, (_, *operands) = self[id]
        if opcode == Opcode.BOOL:
            return Type("bool", 4)
        if opcode == Opcode.INT or (opcode == Opcode.FLOAT and len(operands) == 1):
            letter = "f" if opcode == Opcode.FLOAT else "ui"[operands[1]]
            return Type(f"{letter}{operands[0]}", operands[0] // 8)
        if opcode == Opcode.STRUCT:
            return self._struct(id, operands)
        if opcode not in (Opcode.VECTOR, Opcode.MATRIX, Opcode.ARRAY, Opcode.RUNTIME_ARRAY):
            raise ShaderError("a buffer or a block holds a type that no tensor or member can have")
        item, around = self.type(operands[0], around), around or {}
        stride = self.decorations[id].get(ARRAY_STRIDE, round_up(item.size, _alignment(item)))
        if opcode == Opcode.RUNTIME_ARRAY:
            return Type(f"array<{item.name}>", stride, item, 0, stride)
        length = self.value(operands[1]) if opcode == Opcode.ARRAY else operands[1]
        name = f"vec{length}<{item.name}>" if opcode == Opcode.VECTOR else f"array<{item.name}, {length}>"
        if opcode == Opcode.MATRIX:
            stride = around.get(MATRIX_STRIDE, stride)
            if ROW_MAJOR in around:
                size = (item.length - 1) * stride + item.stride
                item, stride = item._replace(stride=stride, size=size), item.stride
        return Type(name, (length - 1) * stride + item.size, item, length, stride)

    def _struct(self, id: int, member_ids: Sequence[int]) -> Type:
        members, end = [], 0
        for index, member_id in enumerate(member_ids):
            own = self.decorations[id, index]
            kind = self.type(member_id, own)
            offset = own.get(OFFSET, round_up(end, _alignment(kind)))
            members.append(Member(self.names.get((id, index)) or f"m{index}", offset, kind))
            end = max(end, offset + kind.size)
        return Type(self.names.get(id) or "struct", end, members=tuple(members))


def _alignment(kind: Type) -> int:
    """Shared memory has no declared layout, and takes at most what std430 would."""
    if kind.members:
        return max(_alignment(member.type) for member in kind.members)
    if kind.item and kind.name.startswith("vec"):
        return kind.item.size * (kind.length + kind.length % 2)
    return _alignment(kind.item) if kind.item else kind.size or 1
