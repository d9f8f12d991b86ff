"""Puts a shader together: a language's prelude around the library, the accessors and the body."""

import re
from typing import Any, Literal

from shadegrad.core.dtypes import F32, FLOATS, I32
from shadegrad.core.errors import ShaderError
from shadegrad.core.kernel import Constant
from shadegrad.core.launch import Binding, Shader, param_fields
from shadegrad.shaders import audit as auditing
from shadegrad.shaders.language.check import check
from shadegrad.shaders.source import Source, join
from shadegrad.shaders.templating import render_lines
from shadegrad.shaders.tokens import Tokens
from shadegrad.shaders.translate import glsl_name, glsl_type, to_glsl

Language = Literal["wgsl", "glsl"]

_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)


def assemble(
    shader: Shader,
    language: Language,
    *,
    uniform_params: bool = True,
    browser: bool = False,
) -> Source:
    """`browser` is for a shader that leaves this process, which is always checked.

    Its WGSL gets the `enable subgroups;` that browsers require and wgpu refuses.
    """
    if shader.matrices and language == "wgsl":
        raise ShaderError(f"{shader.template} uses cooperative matrices, which WGSL does not have")
    audit = shader.audit
    variables = _variables(shader) | {"audit": audit, "uniform_params": uniform_params, "browser": browser}
    if audit:
        variables |= auditing.VARIABLES
    decodes = any(binding.dtype.quantized for binding in shader.bindings)
    parts = ["library", *["codes"] * decodes, *["audit"] * audit, "accessors"]
    templates = [*(f"assembly/{part}.wgsl.j2" for part in parts), shader.template, "assembly/entry.wgsl.j2"]
    lines = [line for template in templates for line in render_lines(template, variables)]
    body = _drop_unused(join(lines), {"enter", *(auditing.HOOKS if audit else ())})
    if not re.search(r"\bfn\s+compute\b", body.text):
        raise ShaderError(f"{shader.template} must define `fn compute(lane: u32, tile: Tile)`")
    # A built-in kernel is checked by the tests, which spares its first call the time.
    if browser or audit or shader.guarded:
        words = {binding.name: _word_type(binding) for binding in shader.bindings}
        check(body, shader, words, browser=browser and language == "wgsl")
    if audit:
        # Tables are stored once, before a barrier, and watching each lookup would take long to compile.
        watched = shader.shared[: len(shader.shared) - len(shader.staged_tables)]
        body = auditing.instrument(body, [name for name, _ in watched])
    variables["packed_dots"] = "dot4I8Packed" in body.text
    if language == "glsl":
        body = to_glsl(body)
    prelude = render_lines(f"assembly/prelude.{language}.j2", variables)
    at = [text for text, _ in prelude].index("BODY")
    return join([*prelude[:at], *body.lines(), *prelude[at + 1 :]])


def _variables(shader: Shader) -> dict[str, Any]:
    tile = dict(zip(shader.axes, shader.tile, strict=False))
    named_tile = dict(list(tile.items())[shader.batch :])
    constants: dict[str, Constant] = {"WORKGROUP": shader.workgroup}
    constants |= {f"TILE_{axis.upper()}": length for axis, length in named_tile.items()}
    constants |= dict(shader.constants)
    if shader.matrices:
        constants["SUBGROUP"] = shader.matrices.lanes
    fields = param_fields(shader)
    texts = [value for value in constants.values() if isinstance(value, str)]
    for name in [*constants, *texts, *dict(fields), *dict(shader.shared)]:
        # They are pasted into code, so they must not be code.
        if not _NAME.fullmatch(name):
            raise ShaderError(f"{shader.template}: {name!r} must be a plain name: letters, digits and '_'")
    if len(dict(fields)) < len(fields):
        raise ShaderError(
            f"{shader.template}: a parameter shares its name with an axis or another field of p"
        )
    return constants | {
        "shader": shader,
        "subgroups": shader.subgroups,
        "operands": {binding.name: binding for binding in shader.bindings},
        "declared": {name: value for name, value in constants.items() if name.isupper()},
        "grid": tile,
        "tiled": named_tile,
        "fields": fields,
        "word_type": _word_type,
        "value_type": _value_type,
        "glsl_name": glsl_name,
        "glsl_type": glsl_type,
    }


def _value_type(binding: Binding) -> str:
    """What a binding's accessors load and store."""
    return "f32" if binding.dtype in FLOATS or binding.dtype.quantized else "i32"


def _word_type(binding: Binding) -> str:
    """The element type of a binding's array. Nothing narrower than 32 bits is asked of a device."""
    if binding.dtype in (F32, I32):
        return f"vec4<{binding.dtype}>" if binding.wide else binding.dtype
    if binding.dtype.quantized:
        return "u32"
    if binding.runs:
        return "vec4<u32>"
    if binding.wide:
        return "u32" if binding.dtype.block_bytes == 1 else "vec2<u32>"
    # Neighbours share a word, and other lanes may be storing them.
    return "u32" if binding.access == "read" else "atomic<u32>"


def _drop_unused(source: Source, roots: set[str]) -> Source:
    """Leaves out each function, with its comment, that the roots never reach."""
    tokens = Tokens(source)
    functions: dict[str, list[range]] = {}
    for at, word in enumerate(tokens.words):
        if word == "fn":
            end = tokens.closing(tokens.words.index("{", at))
            functions.setdefault(tokens[at + 1], []).append(range(at, end + 1))
    waiting = list(roots)
    while waiting:
        for span in functions.pop(waiting.pop(), ()):
            waiting += functions.keys() & tokens.words[span.start : span.stop]
    for spans in functions.values():
        for span in spans:
            tokens.erase(span)
    lines = tokens.rewritten().lines()
    # Of each run of blank lines, one stays.
    return join(
        [line for line, before in zip(lines, [("", ""), *lines], strict=False) if line[0] or before[0]]
    )
