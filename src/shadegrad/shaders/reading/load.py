"""From a file or a text in any of the three languages to a module."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shadegrad.core.errors import ArgumentError, ArgumentTypeError, LimitError, ShaderError
from shadegrad.core.module import MAX_PARAMS_BYTES, Module
from shadegrad.shaders.glslang import compile_glsl
from shadegrad.shaders.reading.directives import preprocess
from shadegrad.shaders.reading.spirv import read_spirv
from shadegrad.shaders.reading.text import decode, expand
from shadegrad.shaders.reading.wgsl import read_wgsl
from shadegrad.shaders.reading.words import assemble, instructions, validate
from shadegrad.shaders.source import Source, join

LANGUAGES = {".comp": "glsl", ".glsl": "glsl", ".spv": "spirv", ".wgsl": "wgsl"}
"""By a file's suffix."""


def load(
    name: str,
    code: str | bytes,
    language: str,
    *,
    beside: Path | None,
    include_dirs: Sequence[Path],
    defines: Mapping[str, Any],
    constants: Mapping[str | int, Any],
    entry: str | None,
) -> Module:
    """`beside` is the folder of its file, if it has one."""
    macros = {key: _macro(key, value) for key, value in defines.items()}
    if language == "spirv":
        if isinstance(code, str) or macros:
            raise ArgumentError("SPIR-V is given as bytes, and has no defines; set its constants= instead")
        validate(assemble(*instructions(code)))
        module = read_spirv(name, code, entry, constants)
    else:
        text = code if isinstance(code, str) else decode(code)
        source = expand(text, name, beside, include_dirs, language == "wgsl")
        if language == "wgsl":
            module = read_wgsl(name, preprocess(source, macros), entry, constants)
        else:
            module = read_spirv(name, _compile(name, source, macros), entry, constants)
    if module.offsets[-1] > MAX_PARAMS_BYTES:
        raise LimitError(
            f"its uniform blocks and push constants take {module.offsets[-1]} bytes, and the limit is "
            f"{MAX_PARAMS_BYTES}; put a large table in a storage buffer"
        )
    return module


def _macro(name: Any, value: Any) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*(\([\w, ]*\))?", name, re.ASCII)):
        raise ArgumentError(f"defines: {name!r} is not the name of a macro")
    if not isinstance(value, str | None) and not hasattr(value, "__float__"):
        raise ArgumentTypeError(f"defines: {name} is {value!r}; give a string, a number or None")
    text = "" if value is None else str(int(value) if isinstance(value, bool) else value)
    if re.search(r"[\r\n]|\\$|/\*", text):
        raise ArgumentError(f"defines: {name} is {value!r}, which would reach past its line")
    return text


def _compile(name: str, source: Source, macros: Mapping[str, str]) -> bytes:
    lines = source.lines()
    # Nothing may come before the version.
    at = next((at + 1 for at, (text, _) in enumerate(lines) if re.match(r"\s*#\s*version\b", text)), None)
    if at is None:
        raise ShaderError("GLSL for Vulkan starts with a line such as `#version 450`")
    lines[at:at] = [(f"#define {key} {value}", f"defines[{key!r}]") for key, value in macros.items()]
    source = join(lines)
    try:
        return compile_glsl(source.text)
    except ShaderError as error:
        raise source.compiler_error(name, str(error)) from None
