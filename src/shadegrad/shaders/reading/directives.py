"""C's conditions and plain macros for WGSL, which has none. Engines such as ggml add them in the same way."""

import re
from collections.abc import Mapping

from shadegrad.core.errors import ShaderError
from shadegrad.shaders.reading.text import without_comments
from shadegrad.shaders.reading.wgsl_syntax import tokenize
from shadegrad.shaders.reading.wgsl_types import Scope
from shadegrad.shaders.source import Source

_DIRECTIVE = re.compile(r"\s*#\s*(\w*)\s*(.*?)\s*")
_NAME = re.compile(r"\b[^\W\d]\w*")


def preprocess(source: Source, defines: Mapping[str, str]) -> str:
    """Directives, and the lines that they leave out, become empty lines."""
    macros, lines = dict(defines), []
    branches: list[tuple[bool, bool]] = []
    """For each open condition: whether its lines count now, and whether no later branch can."""
    codes = without_comments(source.text, nested=True).split("\n")
    plain = not macros and not any(map(_DIRECTIVE.fullmatch, codes))
    for number, code in enumerate([] if plain else codes[:-1], 1):
        active = not branches or branches[-1][0]
        found = _DIRECTIVE.fullmatch(code)
        lines.append(_expanded(code, macros).rstrip() if active and not found else "")
        word, rest = found.groups() if found else ("", "")
        if word in ("if", "ifdef", "ifndef"):
            taken = active and _holds(word, rest, macros)
            branches.append((taken, taken or not active))
        elif word in ("elif", "else", "endif"):
            if not branches:
                raise source.error(number, f"#{word} has no #if")
            _, done = branches.pop()
            if word != "endif":
                taken = not done and (word == "else" or _holds(word, rest, macros))
                branches.append((taken, taken or done))
        elif found and active:
            if word == "define" and (macro := re.fullmatch(r"(\w+)(?:\s+(.*))?", rest)):
                macros[macro[1]] = macro[2] or ""
            elif word == "undef":
                macros.pop(rest, None)
            elif word != "pragma":
                raise source.error(number, "does not compile")
    if branches:
        raise ShaderError("an #if has no #endif")
    return source.text if plain else "\n".join([*lines, ""])


def _expanded(code: str, macros: Mapping[str, str], within: frozenset[str] = frozenset()) -> str:
    def replace(found: re.Match[str]) -> str:
        name = found[0]
        return (
            _expanded(macros[name], macros, within | {name})
            if name in macros and name not in within
            else name
        )

    return _NAME.sub(replace, code)


def _holds(word: str, condition: str, macros: Mapping[str, str]) -> bool:
    if word in ("ifdef", "ifndef"):
        return (condition in macros) == (word == "ifdef")
    defined = r"\bdefined\s*(?:\(\s*(\w+)\s*\)|(\w+))"
    condition = re.sub(defined, lambda found: str(int((found[1] or found[2]) in macros)), condition)
    # As in C, a name that is left counts as 0.
    condition = _NAME.sub(lambda found: str(int(found[0] == "true")), _expanded(condition, macros))
    return bool(Scope({}).value(tokenize(condition)))
