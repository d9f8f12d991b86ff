"""Checks declarations, assignments and control flow."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from shadegrad.shaders.language import calls, operators, syntax
from shadegrad.shaders.language.calls import Signature
from shadegrad.shaders.language.expressions import Expressions, Symbol
from shadegrad.shaders.language.values import (
    BOOL,
    NOTHING,
    U32,
    RuleError,
    Type,
    Value,
    convert,
)

Exits = frozenset[str]
"""The ways in which a statement may end: next, return, break and continue. WGSL calls them behaviours."""
NEXT = frozenset({"next"})

_FIXED = {
    "let": "it is a let; declare it with var",
    "const": "it is a const; copy it into a var",
    "parameter": "it is a parameter; copy it into a var",
    "params": "parameters are read-only; copy the value into a var",
}
_PRELUDE = ("main", "Params", "less4", "equal4")


class Statements(Expressions):
    function: syntax.Function
    result = NOTHING
    loops = 0

    def module(self, declarations: Iterable[syntax.Statement]) -> None:
        self.exits: dict[int, Exits] = {}
        """Those of each statement, by its `id`."""
        for declaration in declarations:
            self.statement(declaration)

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.scopes.append({})
        yield
        self.scopes.pop()

    def declare(
        self, node: syntax.Statement, name: str, kind: str, meaning: Value | Signature | Type
    ) -> None:
        scope = self.scopes[-1]
        # At the top level, a WGSL name also counts above its declaration.
        if len(self.scopes) == 1 and (name in _PRELUDE or name in self.builtins_called):
            raise self.tokens.error(node.at, f"{name} is built in; choose another name")
        if name in scope:
            problem = f"{name} is already declared, by {scope[name].origin}; rename one of the two"
            raise self.tokens.error(node.at, problem)
        scope[name] = self.symbols[id(node)] = Symbol(name, kind, meaning, self.tokens.origin(node.at))

    def sequence(self, statements: Iterable[syntax.Statement | None]) -> Exits:
        exits = NEXT
        for statement in filter(None, statements):
            following = self.statement(statement)
            if "next" in exits:
                exits = exits - NEXT | following
        return exits

    def statement(self, node: syntax.Statement) -> Exits:
        exits = NEXT
        try:
            match node:
                case syntax.Declaration():
                    self.declaration(node)
                case syntax.Assignment():
                    self.assignment(node)
                case syntax.CallStatement():
                    self.call_statement(node.call)
                case syntax.Jump():
                    self.jump(node)
                    exits = frozenset({node.kind})
                case syntax.Block():
                    with self.scope():
                        exits = self.sequence(node.statements)
                case syntax.If():
                    exits = frozenset()
                    for condition, block in node.branches:
                        convert(self.value(condition), BOOL, "a condition")
                        exits |= self.statement(block)
                    exits |= self.statement(node.otherwise)
                case syntax.Loop():
                    exits = self.loop(node)
                case syntax.Function():
                    self.definition(node)
                case syntax.Struct():
                    self.struct(node)
        except RuleError as error:
            raise self.tokens.error(node.at, str(error)) from None
        except RecursionError:
            raise self.tokens.error(node.at, "this is nested too deeply; split it up") from None
        self.exits[id(node)] = exits
        return exits

    def declaration(self, node: syntax.Declaration) -> None:
        value = Value(self.type(node.type))
        if node.kind == "private" and len(self.scopes) > 1:
            raise RuleError("var<private> belongs outside functions; write var")
        if node.value:
            self.constant_kind = node.kind if node.kind in ("const", "private") else ""
            given = convert(self.value(node.value), value.type, f"the value of {node.name}")
            if self.constant_kind and not given.constant:
                raise RuleError(
                    f"the value of {node.name} is not constant; use let or var, inside a function"
                )
            self.constant_kind = ""
            value = given if node.kind == "const" else value
        self.declare(node, node.name, node.kind, value)

    def assignment(self, node: syntax.Assignment) -> None:
        target, root = self.value(node.target), syntax.root_of(node.target)
        if not isinstance(root, syntax.Name):
            raise RuleError(f"cannot assign to {target.text()}: it is not a variable")
        if reason := _FIXED.get(self.symbols[id(root)].kind):
            raise RuleError(f"cannot assign to {root.name}: {reason}")
        part = node.target
        while isinstance(part, syntax.Index | syntax.Member):
            if isinstance(part, syntax.Member) and len(part.name) > 1 and self.value(part.base).type.scalar:
                raise RuleError(f"cannot assign to .{part.name}; assign one component, or the whole vector")
            part = part.base
        if node.value is None:
            if target.type.name not in ("u32", "i32"):
                raise RuleError(
                    f"{node.operator} takes u32 or i32, not {target.type}; write {node.operator[0]}= 1"
                )
            return
        value = self.value(node.value)
        if node.operator != "=":
            result = operators.binary(node.operator[:-1], target, value)
            value = Value(result.type, text=value.text)
        convert(value, target.type, f"the value for {target.text()}")

    def call_statement(self, node: syntax.Call) -> None:
        name, symbol = node.callee.name, self.lookup(node.callee.name)
        has_value = self.value(node, needed=False).type != NOTHING
        if has_value and not (symbol.kind == "function" if symbol else name in calls.ATOMICS):
            raise RuleError(f"the result of {name} is not used; assign it, since {name} changes nothing")

    def jump(self, node: syntax.Jump) -> None:
        name = self.function.name
        if node.kind != "return":
            if not self.loops:
                raise RuleError(f"{node.kind} is outside any loop")
        elif node.value is None:
            if self.result != NOTHING:
                raise RuleError(f"{name} must return {self.result}; give return a value")
        elif self.result == NOTHING:
            raise RuleError(f"{name} returns no value; write `return;`, or give it a result with ->")
        else:
            convert(self.value(node.value), self.result, f"the result of {name}")

    def loop(self, node: syntax.Loop) -> Exits:
        # GLSL has one scope for a loop's counter and its body.
        with self.scope():
            self.sequence([node.start])
            if node.condition:
                convert(self.value(node.condition), BOOL, "a condition")
            self.sequence([node.step])
            self.loops += 1
            inner = self.sequence(node.body.statements)
            self.loops -= 1
        if not (node.condition or inner & {"break", "return"}):
            raise RuleError("this loop never ends; give it a condition or a break")
        # wgpu wants a return after any loop, even one that only a return can leave.
        return inner & {"return"} | NEXT

    def definition(self, node: syntax.Function) -> None:
        self.function, self.result = node, self.type(node.result) if node.result else NOTHING
        parameters = tuple((parameter.name, self.type(parameter.type)) for parameter in node.parameters)
        if node.name == "compute":
            tile = self.type(syntax.TypeName(node.at, "Tile"))
            if [kind for _, kind in parameters] != [U32, tile]:
                raise RuleError("write fn compute(lane: u32, tile: Tile)")
        with self.scope():
            exits = self.sequence([*node.parameters, *node.body.statements])
        if self.result != NOTHING and "next" in exits:
            raise RuleError(
                f"{node.name} may reach its end without returning {self.result}; add a return there"
            )
        self.declare(node, node.name, "function", Signature(parameters, self.result))

    def struct(self, node: syntax.Struct) -> None:
        if not node.members:
            raise RuleError("a struct needs members")
        members = tuple((member.name, self.type(member.type)) for member in node.members)
        with self.scope():
            self.sequence(node.members)
        self.declare(node, node.name, "struct", Type(node.name, members=members))
