"""The layouts of WGSL's types, and the values of the constants that size them."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shadegrad.core.errors import ShaderError
from shadegrad.core.integers import round_up
from shadegrad.core.module import Member, Type
from shadegrad.shaders.reading.wgsl_syntax import Declaration, Token, attributes_at, spelled, split

_SCALAR_BYTES = {"f32": 4, "i32": 4, "u32": 4, "f16": 2, "bool": 4}
_SUFFIXES = {"f": "f32", "i": "i32", "u": "u32", "h": "f16"}
_PYTHON = {"&&": "and", "||": "or", "!": "not", "true": "True", "false": "False"}


def _divide(a: Any, b: Any) -> Any:
    return int(a / b) if isinstance(a, int) and isinstance(b, int) else a / b


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda a, b: a - b * int(a / b),
    ast.LShift: lambda a, b: a << (b & 63),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("u32", "i32"), int),
    **dict.fromkeys(("f32", "f16"), float),
    "bool": bool,
    "min": min,
    "max": max,
    "abs": abs,
    "sqrt": math.sqrt,
    "ceil": lambda x: float(math.ceil(x)),
    "floor": lambda x: float(math.floor(x)),
    "clamp": lambda x, low, high: min(max(x, low), high),
    "select": lambda no, yes, condition: yes if condition else no,
}


class Scope:
    """A module's declarations by name."""

    def __init__(self, declared: Mapping[str, Declaration]) -> None:
        self.declared = declared
        self._values: dict[str, Any] = {}

    def value(self, tokens: Sequence[Token]) -> Any:
        """Python's parser reads the expression, and nothing of it is run."""
        words = [each._replace(text=_as_python(each.text)) for each in tokens]
        text = " ".join(each.text for each in words).replace("> >", ">>").replace("> =", ">=")
        try:
            return self._evaluate(
                ast.parse(re.sub(r"(_vec\d) < \w+ >", r"\1", text).strip(), mode="eval").body
            )
        except (SyntaxError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError):
            raise ShaderError(
                f"cannot compute `{spelled(tokens)}`; write it with constants and arithmetic"
            ) from None

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                if name not in self._values:
                    declared = self.declared[name[1:]]
                    found, convert = self.value(declared.value), _FUNCTIONS.get(spelled(declared.type))
                    self._values[name] = convert(found) if convert else found
                return self._values[name]
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](self._evaluate(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](self._evaluate(left), self._evaluate(right))
            case ast.BoolOp(op, operands):
                return (all if isinstance(op, ast.And) else any)(map(self._evaluate, operands))
            case ast.Call(ast.Name(name), arguments):
                values = tuple(map(self._evaluate, arguments))
                if name.startswith("_vec"):
                    return values * int(name[4]) if len(values) == 1 else values
                return _FUNCTIONS[name[1:]](*values)
            case ast.Attribute(vector, component):
                return self._evaluate(vector)["xyzw".index(component[1:])]
            case ast.Subscript(vector, index):
                return self._evaluate(vector)[self._evaluate(index)]
        raise TypeError

    def scalar_type(self, constant: Declaration) -> str:
        """Where it is not written, that of the first part of its value that has a type."""
        if constant.type:
            return self.type(constant.type).name
        value = self.value(constant.value)
        if isinstance(value, bool):
            return "bool"
        kinds = ("f32", "f16") if isinstance(value, float) else ("i32", "u32")
        return next((kind for kind in self._types_in(constant) if kind in kinds), kinds[0])

    def _types_in(self, constant: Declaration) -> list[str]:
        found = []
        for text, _ in (*constant.type, *constant.value):
            if text in self.declared:
                found += self._types_in(self.declared[text])
            else:
                found.append(_SUFFIXES.get(text[-1], "") if text[0] in ".0123456789" else text)
        return found

    def type(self, tokens: Sequence[Token]) -> Type:
        return self._laid_out(tokens)[0]

    def _laid_out(self, tokens: Sequence[Token]) -> tuple[Type, int]:
        """With its alignment."""
        name, arguments = tokens[0].text, split(tokens[2:-1])
        if declared := self.declared.get(name):
            return self._struct(declared) if declared.keyword == "struct" else self._laid_out(declared.value)
        if name in _SCALAR_BYTES:
            return Type(name, _SCALAR_BYTES[name]), _SCALAR_BYTES[name]
        if name == "atomic":
            return self._laid_out(arguments[0])
        if name == "array":
            item, alignment = self._laid_out(arguments[0])
            stride, length = round_up(item.size, alignment), self.value(arguments[1]) if arguments[1:] else 0
            if arguments[1:] and not (isinstance(length, int) and length > 0):
                raise ShaderError(f"`{spelled(tokens)}` has the length {length}")
            return Type(spelled(tokens), stride * (length or 1), item, length, stride), alignment
        if not (found := re.fullmatch(r"(?:vec|mat([234])x)([234])([fiuh]?)", name)):
            raise ShaderError(f"there is no type `{spelled(tokens)}`")
        scalar = self.type([Token(_SUFFIXES[found[3]], 0)] if found[3] else arguments[0])
        rows, columns = int(found[2]), int(found[1] or 0)
        vector = Type(f"vec{rows}<{scalar.name}>", rows * scalar.size, scalar, rows, scalar.size)
        alignment = (rows + rows % 2) * scalar.size
        return Type(
            spelled(tokens), columns * alignment, vector, columns, alignment
        ) if columns else vector, alignment

    def _struct(self, declared: Declaration) -> tuple[Type, int]:
        members, end, widest = [], 0, 1
        for tokens in split(declared.tokens[3:-1]):
            attributes, at = attributes_at(tokens, 0)
            kind, alignment = self._laid_out(tokens[at + 2 :])
            given = {name: self.value(attributes[name][0]) for name in attributes.keys() & {"align", "size"}}
            alignment = given.get("align", alignment)
            members.append(Member(tokens[at].text, round_up(end, alignment), kind))
            end, widest = members[-1].offset + given.get("size", kind.size), max(widest, alignment)
        return Type(declared.name, round_up(end, widest), members=tuple(members)), widest


def _as_python(text: str) -> str:
    if text in _PYTHON:
        return _PYTHON[text]
    if text[:2].lower() == "0x":
        return text.rstrip("iu")
    if text[0].isdigit() or (text[0] == "." and len(text) > 1):
        return repr(float(text[:-1])) if text[-1] in "fh" else text.rstrip("iu")
    # No name can then be one of Python's keywords.
    return f"_{text}" if text.isidentifier() else text
