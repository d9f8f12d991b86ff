"""Reads from a SPIR-V module what its pipeline has to be created with."""

from typing import NamedTuple

from shadegrad.core.errors import ShaderError

_MAGIC = 0x07230203
_HEADER_WORDS = 5
_OP_EXECUTION_MODE, _OP_CAPABILITY = 16, 17
_LOCAL_SIZE = 17
_SUBGROUP_CAPABILITIES = {*range(61, 69), 6022}
"""GroupNonUniform and its seven extensions, and CooperativeMatrixKHR."""


class Needs(NamedTuple):
    workgroup: int
    subgroups: bool


def needs(code: bytes | str) -> Needs:
    # Drivers trust their input, and crash on a foreign file.
    if isinstance(code, bytes) and len(code) % 4 == 0:
        words, at, subgroups = memoryview(code).cast("I"), _HEADER_WORDS, False
        while at + 3 < len(words) and words[0] == _MAGIC:
            length, opcode = divmod(words[at], 1 << 16)
            if opcode == _OP_CAPABILITY:
                subgroups |= words[at + 1] in _SUBGROUP_CAPABILITIES
            elif opcode == _OP_EXECUTION_MODE and words[at + 2] == _LOCAL_SIZE:
                return Needs(words[at + 3], subgroups)
            at += length or len(words)
    raise ShaderError("The code given to the Vulkan backend is not a SPIR-V compute shader")
