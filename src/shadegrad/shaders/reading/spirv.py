"""Reads the interface of a SPIR-V module, and numbers its bindings as the backend does."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from shadegrad.core.errors import Error, ShaderError
from shadegrad.core.integers import round_up
from shadegrad.core.module import Block, Grid, Module
from shadegrad.shaders.reading.clamping import clamped
from shadegrad.shaders.reading.interface import (
    ONLY_BUFFERS,
    Declared,
    Use,
    buffers_of,
    choose_entry,
    workgroup_of,
)
from shadegrad.shaders.reading.spirv_types import (
    BINDING,
    BUFFER_BLOCK,
    BUILT_IN,
    DESCRIPTOR_SET,
    NON_WRITABLE,
    Declarations,
)
from shadegrad.shaders.reading.words import Instruction, Opcode, assemble, instructions, literal, string

_OPAQUE, _UNIFORM, _WORKGROUP, _PUSH, _STORAGE = 0, 2, 4, 9, 12
"""Storage classes."""
_GL_COMPUTE, _LOCAL_SIZE, _LOCAL_SIZE_ID = 5, 17, 38
_NUM_WORKGROUPS, _WORKGROUP_SIZE = 24, 25
_DEVICE_ADDRESSES = 5347
_FEATURES = {**dict.fromkeys(range(61, 69), "subgroups"), 6022: "matrices", 6019: "packed_dots"}
"""By capability."""
_DERIVED_POINTERS = (65, 66, 67, 70, 83)
"""The access chains, and OpCopyObject."""
_ATOMIC_LOAD, _ATOMIC_STORE, _COMPARE_EXCHANGE, _MATRIX_LOAD, _MATRIX_STORE = 227, 228, 230, 4457, 4458
_UNKNOWN = Use.LOAD | Use.STORE | Use.LENGTH
_USES: dict[int, list[tuple[slice, Use]]] = {
    **{opcode: [(slice(2, 3), Use.LOAD)] for opcode in (Opcode.LOAD, _ATOMIC_LOAD, _MATRIX_LOAD)},
    **{opcode: [(slice(0, 1), Use.STORE)] for opcode in (_ATOMIC_STORE, _MATRIX_STORE)},
    **{opcode: [(slice(2, 3), Use.LOAD | Use.STORE)] for opcode in (*range(229, 243), 5614, 5615, 6035)},
    # OpSelect, OpPhi and OpReturnValue pass a pointer on as a call does.
    **{opcode: [(slice(None), _UNKNOWN)] for opcode in (Opcode.CALL, 169, 245, 254)},
    _COMPARE_EXCHANGE: [(slice(2, 3), Use.LOAD | Use.STORE | Use.SWAP)],
    Opcode.STORE: [(slice(0, 1), Use.STORE), (slice(1, 2), _UNKNOWN)],
    Opcode.COPY_MEMORY: [(slice(0, 1), Use.STORE), (slice(1, 2), Use.LOAD)],
    Opcode.ARRAY_LENGTH: [(slice(2, 3), Use.LENGTH)],
    Opcode.EXT_INST: [(slice(4, None), Use.LOAD | Use.STORE)],
}
"""By opcode, which operands may point into a variable, and what is then done to it."""


def read_spirv(name: str, code: bytes, entry: str | None, constants: Mapping[str | int, Any]) -> Module:
    try:
        return _read(name, code, entry, constants)
    except Error:
        raise
    except (LookupError, ValueError, TypeError, RecursionError):
        raise ShaderError("its SPIR-V is damaged; compile it again") from None


def _read(name: str, code: bytes, entry: str | None, constants: Mapping[str | int, Any]) -> Module:
    header, body = instructions(code)
    capabilities = {operands[0] for opcode, operands in body if opcode == Opcode.CAPABILITY}
    if _DEVICE_ADDRESSES in capabilities:
        raise ShaderError(f"it uses device addresses (buffer_reference); {ONLY_BUFFERS}")
    entries = {
        literal(operands[2:])[0]: operands[1]
        for opcode, operands in body
        if opcode == Opcode.ENTRY_POINT and operands[0] == _GL_COMPUTE
    }
    main, module = entries[choose_entry(list(entries), entry)], Declarations(body)
    module.specialise(constants)
    variables = {each.operands[1]: each.operands for each in body if each.opcode == Opcode.VARIABLE}
    uses = _uses(body, main, list(variables))

    storage: dict[int, Declared] = {}
    uniforms: defaultdict[tuple[int, int], list[tuple[int, Block]]] = defaultdict(list)
    pushed, shared_bytes = [], 0
    for id, (pointer, _, kind, *_) in variables.items():
        own, pointee = module.decorations[id], module[pointer].operands[2]
        label = module.names.get(id) or module.names.get(pointee) or f"binding{own.get(BINDING, 0)}"
        if kind == _WORKGROUP and uses[id]:
            shared_bytes += round_up(module.type(pointee).size, 4)
        elif kind == _OPAQUE and uses[id]:
            raise ShaderError(f"{label} is an image, a sampler or the like; {ONLY_BUFFERS}")
        elif kind in (_UNIFORM, _STORAGE, _PUSH):
            if module[pointee].opcode != Opcode.STRUCT:
                raise ShaderError(f"{label} is an array of buffers; give each a binding of its own")
            declared = module.type(pointee)
            place = own.get(DESCRIPTOR_SET, 0), own.get(BINDING, 0)
            if kind == _PUSH:
                pushed.append(Block(label, declared, True, bool(uses[id])))
            elif kind == _UNIFORM and BUFFER_BLOCK not in module.decorations[pointee]:
                uniforms[place].append((id, Block(label, declared, False, bool(uses[id]))))
            else:
                members = [module.decorations[pointee, index] for index in range(len(declared.members))]
                constant = NON_WRITABLE in own or all(NON_WRITABLE in each for each in members)
                if not module.names.get(id) and len(members) == 1:
                    label = module.names.get((pointee, 0)) or label
                storage[id] = Declared(
                    place, label, declared, uses[id] & ~Use.STORE if constant else uses[id]
                )

    places, buffers = buffers_of(storage.values())
    numbers, blocks = {id: places.index(each.place) for id, each in storage.items()}, []
    for number, (_, aliases) in enumerate(sorted(uniforms.items()), len(buffers)):
        numbers |= {id: number for id, _ in aliases}
        blocks.append(max((block for _, block in aliases), key=lambda block: (block.used, block.type.size)))
    blocks += sorted(pushed, key=lambda block: not block.used)[:1]
    workgroup = _workgroup(module, main)
    body, header[3] = clamped(module, header[3])
    return Module(
        name,
        assemble(header, _rewritten(body, main, workgroup, numbers)),
        workgroup,
        shared_bytes,
        buffers,
        tuple(blocks),
        frozenset(_FEATURES[each] for each in capabilities & _FEATURES.keys()),
        any(uses[id] and module.decorations[id].get(BUILT_IN) == _NUM_WORKGROUPS for id in variables),
    )


def _uses(body: Sequence[Instruction], main: int, variables: Sequence[int]) -> dict[int, Use]:
    """What the entry point, and all that it calls, does to each variable."""
    functions: dict[int, list[Instruction]] = {}
    current: list[Instruction] = []
    for each in body:
        if each.opcode == Opcode.FUNCTION:
            current = functions[each.operands[1]] = []
        current.append(each)
    reached = functions.pop(main)
    for opcode, operands in reached:
        if opcode == Opcode.CALL:
            reached += functions.pop(operands[2], [])
    roots, uses = {id: id for id in variables}, dict.fromkeys(variables, Use(0))
    for opcode, operands in reached:
        if opcode in _DERIVED_POINTERS and operands[2] in roots:
            roots[operands[1]] = roots[operands[2]]
    for opcode, operands in reached:
        for which, use in _USES.get(opcode, ()):
            for id in roots.keys() & operands[which]:
                uses[roots[id]] |= use
    return uses


def _workgroup(module: Declarations, main: int) -> Grid:
    """A constant that is decorated as the size comes before what the entry point says."""
    for id, own in list(module.decorations.items()):
        if own.get(BUILT_IN) == _WORKGROUP_SIZE and isinstance(id, int):
            return workgroup_of(module.value(id))
    for opcode, operands in module.body:
        if opcode == Opcode.EXECUTION_MODE and operands[:2] == [main, _LOCAL_SIZE]:
            return workgroup_of(operands[2:])
        if opcode == Opcode.EXECUTION_MODE_ID and operands[:2] == [main, _LOCAL_SIZE_ID]:
            return workgroup_of(list(map(module.value, operands[2:])))
    raise ShaderError("it does not give the size of its workgroup")


def _rewritten(
    body: Sequence[Instruction], main: int, workgroup: Grid, numbers: Mapping[int, int]
) -> list[Instruction]:
    """With `main` as the only entry point, its size spelled out, and these binding numbers in set 0."""
    result = []
    for opcode, operands in body:
        if opcode == Opcode.ENTRY_POINT:
            if operands[:2] == [_GL_COMPUTE, main]:
                result.append(
                    Instruction(opcode, [*operands[:2], *string("main"), *literal(operands[2:])[1]])
                )
                result.append(Instruction(Opcode.EXECUTION_MODE, [main, _LOCAL_SIZE, *workgroup]))
        elif opcode in (Opcode.EXECUTION_MODE, Opcode.EXECUTION_MODE_ID):
            if operands[0] == main and operands[1] not in (_LOCAL_SIZE, _LOCAL_SIZE_ID):
                result.append(Instruction(opcode, operands))
        elif (
            opcode == Opcode.DECORATE and operands[0] in numbers and operands[1] in (BINDING, DESCRIPTOR_SET)
        ):
            result.append(
                Instruction(opcode, [*operands[:2], numbers[operands[0]] if operands[1] == BINDING else 0])
            )
        else:
            result.append(Instruction(opcode, operands))
    return result
