"""Rewrites SPIR-V so that each access to a storage array first notes its index."""

from itertools import count

from shadegrad.core.module import Module
from shadegrad.shaders.reading import words
from shadegrad.testing.dispatches.record import HEADER_WORDS, Watch

_MEMORY_MODEL, _ENTRY_POINT, _FUNCTION, _VARIABLE, _DECORATE, _MEMBER_DECORATE = 14, 15, 54, 59, 71, 72
_TYPE_BOOL, _TYPE_INT, _TYPE_RUNTIME_ARRAY, _TYPE_STRUCT, _TYPE_POINTER, _CONSTANT = 20, 21, 29, 30, 32, 43
_ACCESS_CHAIN, _IN_BOUNDS_ACCESS_CHAIN, _ARRAY_LENGTH = 65, 66, 68
_U_CONVERT, _BITCAST, _ADD, _MULTIPLY, _SELECT, _LESS = 113, 124, 128, 132, 169, 176
_SHIFT_RIGHT, _SHIFT_LEFT, _AND, _NOT = 194, 196, 199, 200
_ATOMIC_ADD, _ATOMIC_MAX, _ATOMIC_OR = 234, 239, 241
_BLOCK, _BUFFER_BLOCK, _ARRAY_STRIDE, _BINDING, _DESCRIPTOR_SET, _OFFSET = 2, 3, 6, 33, 34, 35
_UNIFORM, _STORAGE_BUFFER = 2, 12
_DEVICE_SCOPE, _QUEUE_FAMILY_SCOPE, _VULKAN_MEMORY_MODEL = 1, 5, 3
_STORES = {62: 0, 228: 0, 4458: 0} | dict.fromkeys((*range(229, 243), 5614, 5615, 6035), 2)
"""The operand that is the pointer, in OpStore, OpAtomicStore, a matrix's store and the other atomics."""
_LOADS = dict.fromkeys((61, 227, 4457), 2)

Instruction = list[int]
"""An opcode and its operands."""


def watched_spirv(module: Module, watch: Watch) -> bytes:
    assert isinstance(module.code, bytes)
    return _Rewriter(module.code, len(module.buffers)).rewritten(watch)


class _Rewriter:
    def __init__(self, code: bytes, buffers: int) -> None:
        self._header, parsed = words.instructions(code)
        self._buffers, self._ids, self._minor = buffers, count(self._header[3]), self._header[1] >> 8 & 0xFF
        instructions = [[opcode, *operands] for opcode, operands in parsed]
        start = next(at for at, each in enumerate(instructions) if each[0] == _FUNCTION)
        self._globals: list[Instruction] = instructions[:start]
        self._functions: list[Instruction] = instructions[start:]
        self._body: list[Instruction] = []
        self._uint, self._bool = self._type(_TYPE_INT, 32, 0), self._type(_TYPE_BOOL)
        self._numbers: dict[int, int] = {}
        self._widths = {each[1]: each[2] for each in self._all(_TYPE_INT)}
        self._arrays = self._find_arrays()
        self._record, self._word_pointer = self._declare_record()
        on_vulkan_model = self._all(_MEMORY_MODEL)[0][2] == _VULKAN_MEMORY_MODEL
        self._scope = self._number(_QUEUE_FAMILY_SCOPE if on_vulkan_model else _DEVICE_SCOPE)

    def _all(self, opcode: int) -> list[Instruction]:
        return [each for each in self._globals if each[0] == opcode]

    def _declare(self, opcode: int, *operands: int, typed: int = 0) -> int:
        result = next(self._ids)
        self._globals.append([opcode, *[typed] * bool(typed), result, *operands])
        return result

    def _type(self, opcode: int, *operands: int) -> int:
        """A module may declare a scalar type only once."""
        found = [each[1] for each in self._all(opcode) if each[2:] == list(operands)]
        return found[0] if found else self._declare(opcode, *operands)

    def _number(self, value: int) -> int:
        if value not in self._numbers:
            self._numbers[value] = self._declare(_CONSTANT, value, typed=self._uint)
        return self._numbers[value]

    def _find_arrays(self) -> dict[int, tuple[int, int]]:
        """For each storage variable that ends in an array of open length: its binding, and that member."""
        bindings = {each[1]: each[3] for each in self._all(_DECORATE) if each[2] == _BINDING}
        pointees = {each[1]: each[3] for each in self._all(_TYPE_POINTER)}
        open_ended = {each[1] for each in self._all(_TYPE_RUNTIME_ARRAY)}
        tails = {each[1]: len(each) - 3 for each in self._all(_TYPE_STRUCT) if each[-1] in open_ended}
        return {
            variable: (bindings[variable], tails[pointees[pointer]])
            for _, pointer, variable, *_ in self._all(_VARIABLE)
            if variable in bindings and pointees[pointer] in tails
        }

    def _declare_record(self) -> tuple[int, int]:
        for each in self._all(_DECORATE):
            if each[2] == _BINDING and each[3] >= self._buffers:
                each[3] += 1
        space, kind = (_STORAGE_BUFFER, _BLOCK) if self._minor >= 3 else (_UNIFORM, _BUFFER_BLOCK)
        array = self._declare(_TYPE_RUNTIME_ARRAY, self._uint)
        block = self._declare(_TYPE_STRUCT, array)
        record = self._declare(_VARIABLE, space, typed=self._declare(_TYPE_POINTER, space, block))
        at = next(at for at, each in enumerate(self._globals) if each[0] == _DECORATE)
        self._globals[at:at] = [
            [_DECORATE, array, _ARRAY_STRIDE, 4],
            [_MEMBER_DECORATE, block, 0, _OFFSET, 0],
            [_DECORATE, block, kind],
            [_DECORATE, record, _DESCRIPTOR_SET, 0],
            [_DECORATE, record, _BINDING, self._buffers],
        ]
        # From SPIR-V 1.4 on, an entry point lists every global that it uses.
        for each in self._all(_ENTRY_POINT) if self._minor >= 4 else ():
            each.append(record)
        return record, self._type(_TYPE_POINTER, space, self._uint)

    def rewritten(self, watch: Watch) -> bytes:
        watched = _STORES if watch == "strays" else _STORES | _LOADS
        constants = {each[2]: each[3] for each in self._all(_CONSTANT)}
        # Only an instruction with a result starts with a type.
        types = {
            each[2]: each[1]
            for each in self._globals + self._functions
            if len(each) > 2 and each[0] >= _CONSTANT and each[0] != _DECORATE and each[1] in self._widths
        }
        paths = {variable: [variable] for variable in self._arrays}
        for instruction in self._functions:
            opcode, *operands = instruction
            if opcode in (_ACCESS_CHAIN, _IN_BOUNDS_ACCESS_CHAIN) and operands[2] in paths:
                paths[operands[1]] = paths[operands[2]] + operands[3:]
            elif opcode in watched and len(path := paths.get(operands[watched[opcode]], [])) >= 3:
                variable, member, index = path[:3]
                slot, tail = self._arrays[variable]
                if constants[member] == tail:
                    if types[index] != self._uint:
                        index = self._emit(
                            _BITCAST if self._widths[types[index]] == 32 else _U_CONVERT, index
                        )
                    note = self._note_stray if watch == "strays" else self._note_touch
                    note(slot, index, self._emit(_ARRAY_LENGTH, variable, tail))
            self._body.append(instruction)
        self._header[3] = next(self._ids)
        whole = [words.Instruction(each[0], each[1:]) for each in self._globals + self._body]
        return words.assemble(self._header, whole)

    def _emit(self, opcode: int, *operands: int, typed: int = 0) -> int:
        result = next(self._ids)
        self._body.append([opcode, typed or self._uint, result, *operands])
        return result

    def _atomic(self, opcode: int, word: int, value: int) -> None:
        pointer = self._emit(_ACCESS_CHAIN, self._record, self._number(0), word, typed=self._word_pointer)
        self._emit(opcode, pointer, self._scope, self._number(0), value)

    def _note_stray(self, slot: int, index: int, length: int) -> None:
        """A branch would split a block that others refer to, so an index in range notes zeros."""
        inside, number = self._emit(_LESS, index, length, typed=self._bool), self._number
        for word, value in enumerate((self._emit(_NOT, index), self._emit(_ADD, length, number(1)))):
            noted = self._emit(_SELECT, inside, number(0), value)
            self._atomic(_ATOMIC_MAX, number(HEADER_WORDS * slot + word), noted)

    def _note_touch(self, slot: int, index: int, length: int) -> None:
        inside, number, emit = self._emit(_LESS, index, length, typed=self._bool), self._number, self._emit
        one, index = (emit(_SELECT, inside, value, number(0)) for value in (number(1), index))
        self._atomic(_ATOMIC_ADD, number(HEADER_WORDS * slot), one)
        row = emit(_MULTIPLY, emit(_SHIFT_RIGHT, index, number(5)), number(self._buffers))
        word = emit(_ADD, row, number(HEADER_WORDS * self._buffers + slot))
        self._atomic(_ATOMIC_OR, word, emit(_SHIFT_LEFT, one, emit(_AND, index, number(31))))
