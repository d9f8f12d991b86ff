"""Keeps the indices of a user's SPIR-V inside its shared, local and push-constant arrays, as WebGPU does.

Robust buffer access covers only buffers. On a software driver, other arrays lie in the process's own memory.
"""

from collections.abc import Sequence

from shadegrad.shaders.reading.spirv_types import Declarations
from shadegrad.shaders.reading.words import Instruction, Opcode, literal, string

_UNCHECKED = (4, 6, 7, 9)
"""The storage classes Workgroup, Private, Function and PushConstant."""
_ACCESS_CHAINS = (65, 66)
_STANDARD, _UMIN = "GLSL.std.450", 38


class _Clamper:
    def __init__(self, module: Declarations, bound: int) -> None:
        self.module, self.bound = module, bound
        self.constants: dict[tuple[int, int], int] = {}
        """The id of each new one, by its type and value."""
        kinds = {operands[0] for opcode, operands in module.body if opcode in (Opcode.INT, Opcode.POINTER)}
        self._types = {
            operands[1]: operands[0]
            for opcode, operands in module.body
            if opcode >= Opcode.TRUE or opcode in (Opcode.UNDEF, Opcode.EXT_INST)
            if opcode not in (Opcode.DECORATE, Opcode.MEMBER_DECORATE)
            and operands[1:]
            and operands[0] in kinds
        }
        """Of each integer and pointer."""
        imports = {literal(o[1:])[0]: o[0] for opcode, o in module.body if opcode == Opcode.EXT_INST_IMPORT}
        self.imports = (
            []
            if _STANDARD in imports
            else [Instruction(Opcode.EXT_INST_IMPORT, [self._id(), *string(_STANDARD)])]
        )
        self._standard = imports.get(_STANDARD, bound)

    def _id(self) -> int:
        self.bound += 1
        return self.bound - 1

    def chain(self, opcode: int, operands: Sequence[int]) -> list[Instruction]:
        """An access chain, after the instructions that clamp its indices."""
        module, changed, before = self.module, list(operands), []
        _, storage, kind = module[self._types[operands[2]]].operands
        for at, index in enumerate(operands[3:] if storage in _UNCHECKED else (), 3):
            if kind not in module:
                break
            shape, (_, *parts) = module[kind]
            if shape == Opcode.STRUCT:
                kind = parts[module.value(index)]
                continue
            kind, last = parts[0], (module.value(parts[1]) if shape == Opcode.ARRAY else parts[1]) - 1
            own = self._types[index]
            known = (
                index in module
                and module[index].opcode == Opcode.CONSTANT
                and 0 <= module.value(index) <= last
            )
            if not known:
                # Indices count as signed.
                key = own, min(last, 2 ** (module[own].operands[1] - 1) - 1)
                if key not in self.constants:
                    self.constants[key] = self._id()
                changed[at] = self._id()
                before.append(
                    Instruction(
                        Opcode.EXT_INST, [own, changed[at], self._standard, _UMIN, index, self.constants[key]]
                    )
                )
        return [*before, Instruction(opcode, changed)]


def clamped(module: Declarations, bound: int) -> tuple[list[Instruction], int]:
    """Its instructions, and the new bound of its ids."""
    clamper, body = _Clamper(module, bound), []
    for each in module.body:
        if each.opcode == Opcode.MEMORY_MODEL:
            body += clamper.imports
        body += clamper.chain(*each) if each.opcode in _ACCESS_CHAINS else [each]
    first = next(at for at, each in enumerate(body) if each.opcode == Opcode.FUNCTION)
    body[first:first] = [
        Instruction(Opcode.CONSTANT, [kind, id, value, *[0] * (module[kind].operands[1] == 64)])
        for (kind, value), id in clamper.constants.items()
    ]
    return body, clamper.bound
