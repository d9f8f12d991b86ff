"""Refuses a test for the tensor's edge on an axis whose indices start again in each launch.

There a guard such as `t >= 3u` also holds at each seam, and hides the neighbours that a reach has bound.
Values are followed through variables and parameters, in no particular order.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Flag, auto
from functools import reduce
from operator import or_
from typing import Any

from shadegrad.shaders.language import syntax
from shadegrad.shaders.language.expression_parser import COMPARISONS
from shadegrad.shaders.language.expressions import Symbol
from shadegrad.shaders.language.values import Value
from shadegrad.shaders.tokens import Tokens


class _Part(Flag):
    """What a value is made of, as far as the axis goes."""

    NONE = 0
    INDEX = auto()
    LENGTH = auto()
    BASE = auto()
    """`p.AXIS_base`, with which a body can tell a seam from an edge."""
    ELEMENT = auto()
    """The counter of a loop over single elements. One over blocks needs its `first + i < p.AXIS`."""
    SHIFTED = auto()


def _walk(node: Any) -> Iterator[Any]:
    if isinstance(node, list | tuple):
        for each in node:
            yield from _walk(each)
    elif is_dataclass(node):
        yield node
        yield from _walk([getattr(node, field.name) for field in fields(node)])


class Edges:
    def __init__(self, tokens: Tokens, symbols: Mapping[int, Symbol], axis: str) -> None:
        self.tokens, self.symbols, self.axis = tokens, symbols, axis
        self.parts: dict[Symbol, _Part] = defaultdict(lambda: _Part.NONE)

    def check(self, functions: list[syntax.Function]) -> None:
        own = {
            each.name: each for each in functions if not self.tokens.origin(each.at).startswith("assembly/")
        }
        nodes, before = list(_walk(list(own.values()))), None
        while before != self.parts:
            before = dict(self.parts)
            for node in nodes:
                for name, parts in self.flows(node, own):
                    if symbol := self.symbols.get(id(name)):
                        self.parts[symbol] |= parts
        for node in nodes:
            if self.is_guard(node):
                raise self.tokens.error(
                    node.at,
                    f"this tests for an end of {self.axis!r}, but the kernel is cut into launches along that "
                    "axis and its indices start again in each, so the test would also hold at each seam. "
                    "Leave it out, as a load within its reach gives 0 outside the tensor; or give the Kernel "
                    f"positions=({self.axis!r},) and test the index plus p.{self.axis}_base",
                )

    def flows(self, node: Any, functions: Mapping[str, syntax.Function]) -> Iterator[tuple[Any, _Part]]:
        """The names and declarations to which a node gives a value, with that value's parts."""
        match node:
            case syntax.Declaration():
                yield node, self.of(node.value)
            case syntax.Assignment():
                yield syntax.root_of(node.target), self.of(node.value)
            case syntax.Call() if node.callee.name in functions:
                parameters = functions[node.callee.name].parameters
                yield from zip(parameters, map(self.of, node.arguments), strict=True)
            case syntax.Loop(condition=syntax.Chain(first=syntax.Name() as counter, rest=[(_, bound)])):
                if self.of(bound) & ~_Part.SHIFTED == _Part.LENGTH:
                    single = not isinstance(bound, syntax.Chain) and self.takes_elements(node)
                    yield counter, _Part.INDEX | _Part.ELEMENT if single else _Part.INDEX

    def takes_elements(self, loop: syntax.Loop) -> bool:
        """Whether it steps by 1, or its lanes start next to each other."""
        if isinstance(loop.start, syntax.Declaration) and self.text(loop.start.value) == "lane":
            return True
        return isinstance(loop.step, syntax.Assignment) and self.text(loop.step.value) in ("", "1", "1u")

    def text(self, node: syntax.Expression | None) -> str:
        return self.tokens.text(node.at, node.end) if node else ""

    def of(self, node: syntax.Expression | None) -> _Part:
        match node:
            case syntax.Name():
                return self.parts[self.symbols[id(node)]]
            case syntax.Member(base=syntax.Name() as base):
                meaning = self.symbols[id(base)].meaning
                known = {
                    ("Tile", self.axis): _Part.INDEX,
                    ("Params", self.axis): _Part.LENGTH,
                    ("Params", f"{self.axis}_base"): _Part.BASE,
                }
                kind = meaning.type.name if isinstance(meaning, Value) else ""
                return known.get((kind, node.name), self.of(base))
            case syntax.Call() if node.callee.name in ("u32", "i32", "min", "max", "clamp"):
                return reduce(or_, map(self.of, node.arguments))
            case syntax.Chain():
                total = self.of(node.first)
                for operator, operand in node.rest:
                    total = _combined(total, operator, self.of(operand))
                return total
        return _Part.NONE

    def is_guard(self, node: Any) -> bool:
        match node:
            case syntax.Chain(rest=[(operator, other)]) if operator in COMPARISONS:
                sides = [self.of(node.first), self.of(other)]
                both = sides[0] | sides[1]
                return _against_a_number(sides) or (_Part.LENGTH | _Part.SHIFTED in both and _is_local(both))
            case syntax.Call() if node.callee.name in ("min", "max", "clamp"):
                sides = [self.of(argument) for argument in node.arguments]
                clamped = any(_Part.ELEMENT | _Part.SHIFTED in side and _is_local(side) for side in sides)
                return clamped or _against_a_number(sides)
            case syntax.Loop(start=syntax.Declaration() as counter):
                if not _is_local(self.parts[self.symbols[id(counter)]]):
                    return False
                # A loop that starts late is a guard too.
                start = self.text(counter.value)
                if isinstance(counter.value, syntax.Literal):
                    return start not in ("0", "0u")
                back = f"{counter.name} - {start}"
                return any(isinstance(each, syntax.Chain) and self.text(each) == back for each in _walk(node))
        return False


def _combined(left: _Part, operator: str, right: _Part) -> _Part:
    both = left | right
    if operator in ("*", "/", "<<", ">>"):
        return both & ~(_Part.ELEMENT | _Part.SHIFTED)
    if operator not in ("+", "-") or (operator == "-" and _Part.INDEX in left & right):
        return _Part.NONE
    if _Part.INDEX | _Part.LENGTH in both and _Part.ELEMENT not in both:
        return both
    return both | _Part.SHIFTED if _Part.ELEMENT in both or (operator == "-" and left) else both


def _is_local(parts: _Part) -> bool:
    return _Part.INDEX in parts and _Part.BASE not in parts


def _against_a_number(sides: list[_Part]) -> bool:
    return _Part.NONE in sides and any(_is_local(side) and _Part.LENGTH not in side for side in sides)
