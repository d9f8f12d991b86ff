"""Puts a note at the start of a shader that leaves this process, to say what is fixed in it."""

import re
import struct
import textwrap
from collections.abc import Iterable, Iterator

from shadegrad.core.launch import Binding, Stage

_WIDTH = 110
# OpExtension, OpExtInstImport, OpMemoryModel, OpEntryPoint, OpExecutionMode, OpCapability, OpExecutionModeId.
_BEFORE_DEBUG = frozenset({10, 11, 14, 15, 16, 17, 331})
_OP_SOURCE_EXTENSION, _HEADER_BYTES = 4, 20
_LONGEST_LINE = 2000


def fixed_in(stage: Stage) -> Iterator[str]:
    """Sentences on what a launch cannot change."""
    shader = stage.shader
    if module := shader.module:
        yield (
            f"This is your own {module.name}. Fixed: its includes, defines and constants, and a workgroup of "
            f"{module.workgroup}. Its bindings count from 0 in group 0, and its entry point is main."
        )
        return
    tile = ", ".join(f"{length} of {axis}" for axis, length in zip(shader.axes, shader.tile, strict=False))
    yield f"Fixed: a workgroup of {shader.workgroup} lanes" + (f", whose tile is {tile}." if tile else ".")
    yield f"Fixed operands: {'; '.join(map(_operand, shader.bindings))}."
    if shader.constants:
        yield f"Fixed constants: {', '.join(f'{name}={value}' for name, value in shader.constants)}."
    lengths = ", ".join(f"{axis}={length}" for axis, length in zip(shader.axes, stage.lengths, strict=True))
    yield (
        f"Lengths ({lengths}) and strides come in p, but the fixed values were chosen for these. "
        "With others the result may be wrong, so emit the shader again with your own --case."
    )


def _operand(binding: Binding) -> str:
    aligned = (
        f", with {binding.axes[-1]} contiguous and aligned to {binding.step}" if binding.step > 1 else ""
    )
    return f"{binding.name} is {binding.dtype}[{','.join(binding.batch + binding.axes)}]{aligned}"


def _lines(sentences: Iterable[str]) -> Iterator[str]:
    for sentence in sentences:
        # A line break would end a comment, and a backslash would carry it into GLSL's next line.
        plain = re.sub(r"[^ -~]|\\", lambda found: f"<U+{ord(found[0]):04X}>", sentence)
        for line in textwrap.wrap(plain, _WIDTH, break_long_words=False, break_on_hyphens=False):
            yield from textwrap.wrap(line, _LONGEST_LINE)


def with_note(code: str | bytes, sentences: Iterable[str]) -> bytes:
    """Text gets a comment. SPIR-V has none, so it gets debug strings, which `spirv-dis` shows."""
    if isinstance(code, str):
        return "".join([*(f"// {line}\n" for line in _lines(sentences)), code]).encode()
    at = _HEADER_BYTES
    while (instruction := struct.unpack_from("<HH", code, at))[0] in _BEFORE_DEBUG:
        at += 4 * instruction[1]
    note = b""
    for line in _lines(sentences):
        words = len(line) // 4 + 1
        note += struct.pack(f"<HH{4 * words}s", _OP_SOURCE_EXTENSION, 1 + words, line.encode())
    return code[:at] + note + code[at:]
