"""Rewrites WGSL so that each index into a storage array passes through a function that notes it."""

import math
from collections.abc import Iterator

from shadegrad.core.module import Buffer, Module
from shadegrad.shaders.reading.text import without_comments
from shadegrad.shaders.source import Source
from shadegrad.shaders.tokens import Tokens
from shadegrad.testing.dispatches.record import HEADER_WORDS, Watch

_ASSIGNMENTS = {"=", "++", "--", "<<=", *(f"{operator}=" for operator in "+-*/%&|^")}
_NOTES = {
    "strays": """if (index >= count) {{
        atomicMax(&shadegrad_record[{header}u * slot], ~index);
        atomicMax(&shadegrad_record[{header}u * slot + 1u], count + 1u);
    }}""",
    "touches": """if (index < count) {{
        atomicAdd(&shadegrad_record[{header}u * slot], 1u);
        atomicOr(&shadegrad_record[({header}u + (index >> 5u)) * {buffers}u + slot], 1u << (index & 31u));
    }}""",
}
_ADDED = """
@group(0) @binding({buffers}) var<storage, read_write> shadegrad_record: array<atomic<u32>>;
fn shadegrad_note(slot: u32, count: u32, index: u32) -> u32 {{
    {note}
    return index;
}}
"""


def watched_wgsl(module: Module, watch: Watch) -> str:
    assert isinstance(module.code, str)
    code = without_comments(module.code, nested=True)
    tokens = Tokens(Source(code, (module.name,) * (code.count("\n") + 1)))
    buffers, slots = len(module.buffers), {}
    for at, word in enumerate(tokens.words):
        if word == "binding" and tokens[at - 1] == "@":
            slot = int(tokens[at + 2])
            if slot >= buffers:
                tokens.output[at + 2] = str(slot + 1)
            else:
                slots[tokens[tokens.words.index(":", at) - 1]] = slot
    for name, slot in slots.items():
        for at in _uses(tokens, name):
            opening = _bracket(tokens, at, module.buffers[slot])
            if opening and (watch == "touches" or _stores(tokens, at, opening)):
                array = "".join(tokens.words[at:opening])
                tokens.output[opening] = f"[shadegrad_note({slot}u, arrayLength(&{array}), u32("
                tokens.output[tokens.closing(opening)] = "))]"
    note = _NOTES[watch].format(header=HEADER_WORDS, buffers=buffers)
    return tokens.rewritten().text + _ADDED.format(buffers=buffers, note=note)


def _uses(tokens: Tokens, name: str) -> Iterator[int]:
    """Where functions name a global, and not a local or a parameter that hides it."""
    depth, hidden_from, hidden_depth = 0, math.inf, 0
    for at, word in enumerate(tokens.words):
        depth += (word == "{") - (word == "}")
        if word == "}" and depth < hidden_depth:
            hidden_from, hidden_depth = math.inf, 0
        if word != name or tokens[at - 1] == "." or at > hidden_from:
            continue
        if not depth:
            if tokens[at + 1] == ":" and tokens[at - 1] in "(,)":
                hidden_from, hidden_depth = at, 1
        elif tokens[at - 1] in ("let", "var", "const"):
            # In `let x = x[i];` the second name is still the global.
            hidden_from, hidden_depth = tokens.words.index(";", at), depth
        else:
            yield at


def _bracket(tokens: Tokens, at: int, buffer: Buffer) -> int:
    """Where the index into the array that has the buffer's length opens, or 0 for another use."""
    for each in buffer.types:
        path = [".", each.members[-1].name, "["] if each.members else ["["]
        if each.tail and tokens.words[at + 1 : at + 1 + len(path)] == path:
            return at + len(path)
    return 0


def _stores(tokens: Tokens, at: int, opening: int) -> bool:
    if tokens[at - 1] == "&" and tokens[at - 2] == "(":
        return tokens[at - 3].startswith("atomic") and tokens[at - 3] != "atomicLoad"
    after = opening
    while tokens[after] in ("[", "."):
        after = tokens.closing(after) + 1 if tokens[after] == "[" else after + 2
    return tokens[after] in _ASSIGNMENTS or tokens.words[after : after + 3] == [">", ">", "="]
