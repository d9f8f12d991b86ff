"""Reads the interface of a WGSL module, and numbers its bindings as the backend does.

Every change to the text keeps its lines where they were, so that the compiler's messages still point at them.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shadegrad.core.errors import ArgumentError, Error, ShaderError
from shadegrad.core.integers import round_up
from shadegrad.core.members import scalar_bytes, scalar_value
from shadegrad.core.module import Block, Module
from shadegrad.shaders.reading.interface import (
    ONLY_BUFFERS,
    Declared,
    Use,
    buffers_of,
    choose_entry,
    workgroup_of,
)
from shadegrad.shaders.reading.wgsl_syntax import Declaration, Token, closing, declarations, spelled, tokenize
from shadegrad.shaders.reading.wgsl_types import Scope

Edit = tuple[int, int, str]
"""A start, an end and what takes their place."""

_NAMED = ("var", "const", "override", "alias", "struct", "fn")
_UPDATE = re.compile(r"[-+*/%&|^]=|<<=|>>=|\+\+|--")
_SUBGROUPS = re.compile(
    r"\b(?:subgroup[A-Z]\w*|quad(?:Broadcast|Swap\w+)) ?\(|builtin ?\( ?(?:subgroup_|num_subg)"
)


def read_wgsl(name: str, text: str, entry: str | None, constants: Mapping[str | int, Any]) -> Module:
    try:
        return _read(name, _without_overrides(text, constants), entry)
    except Error:
        raise
    except (LookupError, ValueError, TypeError, ArithmeticError, RecursionError):
        raise ShaderError("its declarations are not valid WGSL") from None


def edited(text: str, edits: Iterable[Edit]) -> str:
    parts, at = list[str](), 0
    for start, end, new in sorted(edits):
        parts += text[at:start], new, "\n" * text.count("\n", start, end)
        at = end
    return "".join([*parts, text[at:]])


def _scope(tokens: Sequence[Token]) -> Scope:
    declared: dict[str, Declaration] = {}
    for each in declarations(tokens):
        if each.keyword in _NAMED and declared.setdefault(each.name, each) is not each:
            raise ShaderError(f"{each.name} is declared twice")
    return Scope(declared)


def _without_overrides(text: str, constants: Mapping[str | int, Any]) -> str:
    """Each becomes a `const`, so that the text alone says what runs. One with no value at all is left."""
    scope, edits = _scope(tokenize(text)), []
    overrides = [each for each in scope.declared.values() if each.keyword == "override"]
    known: dict[str | int, Declaration] = {each.name: each for each in overrides}
    known |= {scope.value(each.attributes["id"][0]): each for each in overrides if "id" in each.attributes}
    for key in constants.keys() - known.keys():
        raise ArgumentError(
            f"there is no override {key!r}; the shader has {', '.join(map(str, known)) or 'none'}"
        )
    given = {known[key].name: value for key, value in constants.items()}
    for each in overrides:
        if each.name in given:
            kind = scope.scalar_type(each)
            value = scalar_value(kind, scalar_bytes(kind, given[each.name], f"the override {each.name}"))
            if not math.isfinite(value):
                raise ArgumentError(f"the override {each.name} is {value}, and WGSL's constants are finite")
            written = str(bool(value)).lower() if kind == "bool" else repr(value)
            edits.append((each.start, each.end, f"const {each.name}: {kind} = {written};"))
        elif each.value:
            edits.append((each.start, each.tokens[0].end, "const"))
    return edited(text, edits)


def _read(name: str, text: str, entry: str | None) -> Module:
    tokens = tokenize(text)
    scope = _scope(tokens)
    declared = scope.declared
    main = declared[
        choose_entry([key for key, each in declared.items() if "compute" in each.attributes], entry)
    ]
    reached = _reached(declared, main)
    for each in reached.values():
        if each.keyword == "override":
            raise ArgumentError(
                f"the override {each.name} has no value; give constants={{{each.name!r}: ...}}"
            )
    uses = _uses([each for each in reached.values() if each.keyword == "fn"])
    # What the entry point does not use may clash with the new numbers, or store to what is now read-only.
    edits = [(each.start, each.end, "") for key, each in declared.items() if key not in reached]
    storage: dict[str, Declared] = {}
    uniforms: dict[str, Block] = {}
    shared_bytes = 0
    for key, each in declared.items():
        space = each.tokens[2].text if each.keyword == "var" and each.named_at > 1 else ""
        if space == "workgroup" and key in reached:
            shared_bytes += round_up(scope.type(each.type).size, 16)
        elif space == "storage":
            if not {"group", "binding"} <= each.attributes.keys():
                raise ShaderError(f"{key} needs a @group and a @binding")
            place = scope.value(each.attributes["group"][0]), scope.value(each.attributes["binding"][0])
            writable = each.tokens[4].text == "read_write"
            storage[key] = Declared(
                place, key, scope.type(each.type), uses[key] if writable else uses[key] & ~Use.STORE
            )
        elif space in ("uniform", "push_constant", "immediate"):
            uniforms[key] = Block(key, scope.type(each.type), False, key in reached)
        elif "binding" in each.attributes and key in reached:
            raise ShaderError(f"{key} is a texture, a sampler or the like; {ONLY_BUFFERS}")

    places, buffers = buffers_of(storage.values())
    spaces = {key: (number, "uniform") for number, key in enumerate(uniforms, len(buffers))}
    for key, binding in storage.items():
        number = places.index(binding.place)
        spaces[key] = number, "storage, read" if buffers[number].access == "read" else "storage, read_write"
    for key in spaces.keys() & reached.keys():
        head = "@group(0) @binding({}) var<{}>".format(*spaces[key])
        edits.append((declared[key].start, declared[key].tokens[declared[key].named_at - 1].end, head))
    if main.name != "main":
        spare = next(f"main{n}" for n in range(len(tokens)) if f"main{n}" not in text)
        edits += [
            (t.start, t.end, spare) for each in reached.values() for t in each.tokens if t.text == "main"
        ]
        edits.append((main.tokens[1].start, main.tokens[1].end, "main"))

    code = " ".join(spelled(each.tokens) for each in reached.values())
    subgroups = any(found[0].rstrip(" (") not in declared for found in _SUBGROUPS.finditer(code))
    # Browsers require the directive, and shaders that were written for wgpu lack it.
    enables = subgroups and not re.search(r"\benable\b[\w\s,]*\bsubgroups\b", spelled(tokens))
    return Module(
        name,
        "enable subgroups; " * enables + edited(text, edits),
        workgroup_of([scope.value(each) for each in main.attributes.get("workgroup_size", ())]),
        shared_bytes,
        buffers,
        tuple(uniforms.values()),
        frozenset({"subgroups"} if subgroups else ()),
        _reads_grid(code),
    )


def _reads_grid(code: str) -> bool:
    """Many engines declare the number of workgroups in every shader, whether it is used or not."""
    declaration = r"builtin\W+num_workgroups\W+(\w+)"
    words = re.findall(r"\w+", re.sub(declaration, "", code))
    return any(name in words for name in re.findall(declaration, code))


def _reached(declared: Mapping[str, Declaration], main: Declaration) -> dict[str, Declaration]:
    """What the entry point uses. A local variable that hides a global one counts as a use of it."""
    types = [each for each in declared.values() if each.keyword in ("const", "alias", "struct")]
    # Unused constants and types stay, as a const_assert may name them.
    waiting, reached = [main, *types], {}
    while waiting:
        if (each := waiting.pop()).name not in reached:
            reached[each.name] = each
            arguments = [token for listed in each.attributes.values() for part in listed for token in part]
            for before, token, after in zip(
                each.tokens, each.tokens[1:], [*each.tokens[2:], Token("", 0)], strict=False
            ):
                if before.text != "." and after.text != ":":
                    arguments.append(token)
            waiting += [declared[token.text] for token in arguments if token.text in declared]
    return reached


def _uses(functions: Iterable[Declaration]) -> defaultdict[str, Use]:
    """By name. A store that this missed would not compile, since its buffer is then declared read-only."""
    uses: defaultdict[str, Use] = defaultdict(lambda: Use(0))
    for function in functions:
        tokens = function.tokens
        for at in range(2, len(tokens) - 1):
            if tokens[at].text.isidentifier() and tokens[at - 1].text != ".":
                uses[tokens[at].text] |= _use(tokens, at)
    return uses


def _use(tokens: Sequence[Token], at: int) -> Use:
    before = at - 1
    while tokens[before].text == "(":
        before -= 1
    left = tokens[before - 1].text
    if tokens[before].text == "&" and not (left in (")", "]") or left[-1].isalnum() or left[-1] == "_"):
        caller = tokens[before - 2].text if left == "(" else ""
        if caller == "arrayLength":
            return Use.LENGTH
        if caller == "atomicCompareExchangeWeak":
            return Use.LOAD | Use.STORE | Use.SWAP
        return Use.LOAD | Use.STORE | (Use(0) if caller.startswith("atomic") else Use.LENGTH)
    at += 1
    while (text := tokens[at].text) in ("[", ".", ")"):
        at = closing(tokens, at) + 1 if text == "[" else at + 1 + (text == ".")
    if text == "=":
        return Use.STORE
    return Use.LOAD | Use.STORE if _UPDATE.match(spelled(tokens[at : at + 3])) else Use.LOAD
