"""Parses declarations and statements, by WGSL's grammar."""

import re

from shadegrad.shaders.language import syntax
from shadegrad.shaders.language.expression_parser import ExpressionParser
from shadegrad.shaders.language.syntax import Block, Declaration, Expression, Statement
from shadegrad.shaders.tokens import Tokens

_ASSIGNMENTS = frozenset({"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="})
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
# Only WGSL nests block comments, and only WGSL ends a line at these characters.
_ENDS_ELSEWHERE = re.compile(r"/\*.*/\*|//.*[\v\f\r\x85\u2028\u2029]", re.DOTALL)


def parse(tokens: Tokens) -> list[Statement]:
    """The declarations at the top level."""
    for at, gap in enumerate(tokens.gaps):
        for comment in _COMMENT.finditer(gap) if "/" in gap else ():
            if _ENDS_ELSEWHERE.match(comment[0]):
                problem = "WGSL and GLSL end this comment in different places; use // and plain line breaks"
                raise tokens.error(at, problem, lines_before=gap.count("\n", comment.start()))
    parser = _Parser(tokens)
    try:
        return parser.module()
    except RecursionError:
        raise parser.error("this is nested too deeply; name some of its parts with let") from None


class _Parser(ExpressionParser):
    def module(self) -> list[Statement]:
        found: list[Statement] = []
        while self.word:
            if self.word == "fn":
                found.append(self.function())
            elif self.word == "struct":
                at, name = self.advance(), self.name()
                found.append(syntax.Struct(at, name, self.typed_names("member", "{", "}")))
            elif self.word in ("let", "var", "const"):
                declaration = self.declaration()
                if declaration.kind in ("let", "var"):
                    raise self.error("outside a function, write const or var<private>", declaration.at)
                found.append(declaration)
                self.expect(";")
            elif not self.accept(";"):
                raise self.unexpected("fn, struct, const or var<private>")
        return found

    def function(self) -> syntax.Function:
        at, name = self.advance(), self.name()
        parameters = self.typed_names("parameter", "(", ")")
        result = self.type_name() if self.accept("->") else None
        return syntax.Function(at, name, parameters, result, self.block())

    def typed_name(self, kind: str) -> Declaration:
        at, name = self.at, self.name()
        if not self.accept(":"):
            raise self.error(f"give {name} a type, as in {name}: f32", at)
        return Declaration(at, kind, name, self.type_name())

    def typed_names(self, kind: str, opener: str, closer: str) -> list[Declaration]:
        self.expect(opener)
        return self.listed(lambda: self.typed_name(kind), closer)

    def declaration(self) -> Declaration:
        kind = self.words[self.advance()]
        if kind == "var" and self.accept("<"):
            if not self.accept("private"):
                raise self.error("shared memory is declared in the Tiling, buffers as operands")
            self.expect(">")
            kind = "private"
        declaration = self.typed_name(kind)
        # wgpu does not zero a variable again in each iteration of a loop, and GLSL never does.
        if not self.accept("="):
            raise self.error(f"give {declaration.name} an initial value", declaration.at)
        declaration.value = self.expression()
        return declaration

    def block(self) -> Block:
        block = Block(self.at, [])
        self.expect("{")
        while not self.accept("}"):
            if not self.accept(";"):
                block.statements.append(self.statement())
        return block

    def statement(self) -> Statement:
        at, word = self.at, self.word
        if word == "{":
            return self.block()
        if word == "if":
            return self.conditional()
        if word == "for":
            return self.for_loop()
        if word == "while":
            condition, body = self.guarded()
            return syntax.Loop(at, None, condition, None, body)
        if word in ("return", "break", "continue"):
            self.advance()
            value = self.expression() if word == "return" and self.word not in (";", "}") else None
            statement: Statement = syntax.Jump(at, word, value)
        else:
            statement = self.simple()
        self.expect(";")
        return statement

    def simple(self, declares: bool = True) -> Statement:
        """A declaration, an assignment or a call."""
        at = self.at
        if declares and self.word in ("let", "var", "const"):
            return self.declaration()
        if self.word == "_":
            raise self.error("'_ =' is not in the subset; call the function alone")
        if self.word in ("++", "--"):
            raise self.error(f"write {self.word} after the variable")
        if self.word in ("fn", "struct"):
            raise self.error(f"{self.word} cannot stand inside a function; is a '}}' missing above?")
        target, operator = self.unary(), self.word
        if operator in ("++", "--"):
            self.advance()
            return syntax.Assignment(at, target, operator, None)
        if (operator := self.operator()) in _ASSIGNMENTS:
            self.skip(operator)
            return syntax.Assignment(at, target, operator, self.expression())
        if not isinstance(target, syntax.Call):
            raise self.error("a statement must be an assignment or a call, or start with let or var", at)
        return syntax.CallStatement(at, target)

    def guarded(self) -> tuple[Expression, Block]:
        at = self.advance()
        if self.word != "(" or self.tokens[self.tokens.closing(self.at) + 1] != "{":
            raise self.error(f"write {self.words[at]} (condition) {{ ... }}", at)
        return self.primary(), self.block()

    def conditional(self) -> syntax.If:
        at, branches = self.at, [self.guarded()]
        while self.accept("else"):
            if self.word != "if":
                return syntax.If(at, branches, self.block())
            branches.append(self.guarded())
        return syntax.If(at, branches, Block(at, []))

    def for_loop(self) -> syntax.Loop:
        at = self.advance()
        self.expect("(")
        start = None if self.word == ";" else self.simple()
        self.expect(";")
        condition = None if self.word == ";" else self.expression()
        self.expect(";")
        step = None if self.word == ")" else self.simple(declares=False)
        self.expect(")")
        return syntax.Loop(at, start, condition, step, self.block())
