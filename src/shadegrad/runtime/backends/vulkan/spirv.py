"""Reads from a SPIR-V module what its pipeline has to be created with, and declares its float controls."""

from array import array
from typing import NamedTuple

from shadegrad.core.errors import ShaderError

_MAGIC = 0x07230203
_HEADER_WORDS = 5
_OP_EXECUTION_MODE, _OP_CAPABILITY = 16, 17
_LOCAL_SIZE = 17
_SUBGROUP_CAPABILITIES = {*range(61, 69), 6022}
"""GroupNonUniform and its seven extensions, and CooperativeMatrixKHR."""
_OP_EXTENSION, _OP_ENTRY_POINT, _OP_TYPE_FLOAT, _OP_FUNCTION = 10, 15, 22, 54
_KEEP_SUBNORMALS, _KEEP_INFINITIES = 4459, 4461
"""The execution modes DenormPreserve and SignedZeroInfNanPreserve."""
_CAPABILITY_OF = {_KEEP_SUBNORMALS: 4464, _KEEP_INFINITIES: 4466}
_FLOAT_CAPABILITIES = {*range(4464, 4469), 6029}
"""Those of SPV_KHR_float_controls, and FloatControls2."""
_EXTENSION = array("I", b"SPV_KHR_float_controls\0\0")


class FloatControls(NamedTuple):
    """What a device can promise to keep. Infinities go with NaN and the sign of zero."""

    infinities32: bool = False
    infinities16: bool = False
    subnormals16: bool = False


class Needs(NamedTuple):
    workgroup: tuple[int, ...]
    capabilities: frozenset[int]
    version: int
    """The minor one, of SPIR-V 1."""

    @property
    def subgroups(self) -> bool:
        return not self.capabilities.isdisjoint(_SUBGROUP_CAPABILITIES)


def needs(code: bytes | str) -> Needs:
    # Drivers trust their input, and crash on a foreign file.
    if isinstance(code, bytes) and len(code) % 4 == 0:
        words, at, capabilities = memoryview(code).cast("I"), _HEADER_WORDS, set()
        while at + 3 < len(words) and words[0] == _MAGIC:
            length, opcode = divmod(words[at], 1 << 16)
            if opcode == _OP_CAPABILITY:
                capabilities.add(words[at + 1])
            elif opcode == _OP_EXECUTION_MODE and words[at + 2] == _LOCAL_SIZE:
                return Needs(tuple(words[at + 3 : at + 6]), frozenset(capabilities), words[1] >> 8 & 0xFF)
            at += length or len(words)
    raise ShaderError("The code given to the Vulkan backend is not a SPIR-V compute shader")


def with_float_controls(code: bytes, offered: FloatControls) -> bytes:
    """Without them a compiler may assume that no value is infinite. A module's own choice stands."""
    words, at = array("I", code), _HEADER_WORDS
    entries: list[int] = []
    has_f16, after_capabilities, after_entries = False, at, at
    while at + 1 < len(words) and words[at] & 0xFFFF != _OP_FUNCTION:
        length, opcode = divmod(words[at], 1 << 16)
        operands, at = words[at + 1 : at + length], at + (length or len(words))
        if opcode == _OP_CAPABILITY:
            if _FLOAT_CAPABILITIES.intersection(operands):
                return code
            after_capabilities = at
        elif opcode == _OP_ENTRY_POINT:
            entries += operands[1:2]
            after_entries = at
        elif opcode == _OP_TYPE_FLOAT:
            has_f16 |= list(operands[1:]) == [16]
    modes = [
        *[(_KEEP_INFINITIES, 32)] * offered.infinities32,
        *[(_KEEP_INFINITIES, 16)] * (offered.infinities16 and has_f16),
        *[(_KEEP_SUBNORMALS, 16)] * (offered.subnormals16 and has_f16),
    ]
    if not modes:
        return code
    # A module lists its capabilities, then its extensions, and its execution modes after the entry points.
    for entry in entries:
        for mode in modes:
            words[after_entries:after_entries] = _instruction(_OP_EXECUTION_MODE, entry, *mode)
    words[after_capabilities:after_capabilities] = _instruction(_OP_EXTENSION, *_EXTENSION)
    for capability in sorted({_CAPABILITY_OF[mode] for mode, _ in modes}):
        words[after_capabilities:after_capabilities] = _instruction(_OP_CAPABILITY, capability)
    return words.tobytes()


def _instruction(opcode: int, *operands: int) -> "array[int]":
    return array("I", [len(operands) + 1 << 16 | opcode, *operands])
