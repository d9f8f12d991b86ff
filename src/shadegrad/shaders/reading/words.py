"""The instructions of a SPIR-V module, and the checks that it is well formed."""

import shutil
import subprocess
from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from shadegrad.core.errors import ShaderError
from shadegrad.shaders import glslang

MAGIC = 0x07230203
HEADER_WORDS = 5


class Opcode(IntEnum):
    UNDEF, NAME, MEMBER_NAME, EXT_INST_IMPORT, EXT_INST, MEMORY_MODEL = 1, 5, 6, 11, 12, 14
    ENTRY_POINT, EXECUTION_MODE, CAPABILITY = 15, 16, 17
    BOOL, INT, FLOAT, VECTOR, MATRIX = 20, 21, 22, 23, 24
    ARRAY, RUNTIME_ARRAY, STRUCT, POINTER = 28, 29, 30, 32
    TRUE, FALSE, CONSTANT, COMPOSITE, NULL = 41, 42, 43, 44, 46
    SPEC_TRUE, SPEC_FALSE, SPEC_CONSTANT, SPEC_COMPOSITE, SPEC_OP = 48, 49, 50, 51, 52
    FUNCTION, FUNCTION_END, CALL, VARIABLE = 54, 56, 57, 59
    LOAD, STORE, COPY_MEMORY, ARRAY_LENGTH = 61, 62, 63, 68
    DECORATE, MEMBER_DECORATE, EXECUTION_MODE_ID = 71, 72, 331


class Instruction(NamedTuple):
    opcode: int
    operands: list[int]


def instructions(code: bytes) -> tuple[list[int], list[Instruction]]:
    """The header and what follows it, from a file of either byte order."""
    words = array("I", code[: len(code) // 4 * 4])
    if words and words[0] != MAGIC:
        words.byteswap()
    if not words or words[0] != MAGIC:
        raise ShaderError("it is not SPIR-V; for text, name the file .comp or .wgsl, or give language")
    found, at = [], HEADER_WORDS
    while at < len(words) and (length := words[at] >> 16):
        found.append(Instruction(words[at] & 0xFFFF, list(words[at + 1 : at + length])))
        at += length
    if at * 4 != len(code) or not found or found[-1].opcode != Opcode.FUNCTION_END:
        raise ShaderError("its SPIR-V is cut short or damaged; compile it again")
    return list(words[:HEADER_WORDS]), found


def assemble(header: Sequence[int], body: Iterable[Instruction]) -> bytes:
    words = array("I", header)
    for opcode, operands in body:
        words.extend([len(operands) + 1 << 16 | opcode, *operands])
    return words.tobytes()


def literal(operands: Sequence[int]) -> tuple[str, Sequence[int]]:
    """The string that they start with, and the operands after it."""
    text = array("I", operands).tobytes().partition(b"\0")[0]
    return text.decode(errors="replace"), operands[len(text) // 4 + 1 :]


def string(text: str) -> list[int]:
    data = text.encode()
    return list(array("I", data + bytes(4 - len(data) % 4)))


def validate(code: bytes) -> None:
    """Asks spirv-val, which comes with glslang. Drivers trust their input, and crash on what it refuses."""
    if validator := shutil.which(
        "spirv-val", path=str(Path(glslang.find()[0]).resolve().parent)
    ) or shutil.which("spirv-val"):
        flags = "--target-env", "vulkan1.3", "--scalar-block-layout", "-"
        result = subprocess.run([validator, *flags], input=code, capture_output=True)
        if result.returncode:
            raise ShaderError(
                f"its SPIR-V is not valid for Vulkan: {result.stderr.decode(errors='replace').strip()}"
            )
