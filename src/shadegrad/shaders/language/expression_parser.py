"""Parses types and expressions. WGSL ranks few of its operators, and wants brackets between the others."""

from collections.abc import Callable, Collection
from typing import TypeVar

from shadegrad.core.errors import ShaderError
from shadegrad.shaders.language import syntax
from shadegrad.shaders.language.names import GENERICS, LEFT_OUT, SCALARS, name_problem
from shadegrad.shaders.language.syntax import Expression, TypeName
from shadegrad.shaders.tokens import Tokens

T = TypeVar("T")

COMPARISONS = frozenset({"<", ">", "<=", ">=", "==", "!="})
_BINARY = COMPARISONS | {"+", "-", "*", "/", "%", "<<", ">>", "&", "|", "^", "&&", "||"}
_ADVICE = {
    "?": "there is no ?: in WGSL; write select(if_false, if_true, condition)",
    "++": "++ is a statement of its own, and gives no value",
    "--": "-- is a statement of its own, and gives no value",
    "": "the text ends too early; is a '}' missing?",
}


class ExpressionParser:
    def __init__(self, tokens: Tokens) -> None:
        self.tokens, self.words = tokens, tokens.words
        self.at, self.word = 0, tokens.words[0]

    def advance(self) -> int:
        """Moves on by a token, and gives where it was."""
        self.at += 1
        self.word = self.tokens[self.at]
        return self.at - 1

    def accept(self, word: str) -> bool:
        if found := self.word == word:
            self.advance()
        return found

    def expect(self, word: str) -> None:
        if not self.accept(word):
            # What is missing belongs on the line of the token before.
            raise self.unexpected(f"'{word}'", self.at - 1)

    def error(self, problem: str, at: int | None = None) -> ShaderError:
        return self.tokens.error(self.at if at is None else at, problem)

    def unexpected(self, wanted: str, at: int | None = None) -> ShaderError:
        if self.word in LEFT_OUT:
            return self.error(f"'{self.word}' is not in the subset")
        return self.error(_ADVICE.get(self.word, f"expected {wanted} before '{self.word}'"), at)

    def name(self) -> str:
        if not self.word.isidentifier():
            raise self.unexpected("a name")
        if problem := name_problem(self.word):
            raise self.error(problem)
        return self.words[self.advance()]

    def listed(self, item: Callable[[], T], closer: str) -> list[T]:
        items = []
        while not self.accept(closer):
            items.append(item())
            if self.word != closer and not self.accept(","):
                raise self.unexpected(f"',' or '{closer}'", self.at - 1)
        return items

    def type_name(self) -> TypeName:
        if not self.word.isidentifier() or self.word in LEFT_OUT:
            raise self.unexpected("a type")
        found = TypeName(self.at, self.words[self.advance()])
        if found.name in GENERICS or found.name == "bitcast":
            if not self.accept("<"):
                raise self.error(
                    f"write {found.name} with its element type, as in {found.name}<f32>", found.at
                )
            found.item = self.type_name()
            if found.name == "array":
                if not self.accept(","):
                    raise self.error("an array needs a length, as in array<f32, 4>")
                if self.tokens[self.at + 1] != ">":
                    raise self.error("an array's length is one number or the name of a const")
                found.length = self.primary()
            self.expect(">")
        elif self.word == "<":
            raise self.error(f"'{found.name}<...>' is not a type of the subset", found.at)
        return found

    def operator(self) -> str:
        """The operator that starts here. Those that start with `>` are a token for each character."""
        if self.word != ">":
            return self.word
        text = ">"
        for following in ">=":
            at = self.at + len(text)
            if self.tokens[at] == following and not self.tokens.gaps[at]:
                text += following
        return text

    def skip(self, operator: str) -> None:
        for _ in range(len(operator) if operator[0] == ">" else 1):
            self.advance()

    def expression(self) -> Expression:
        start, first = self.at, self.unary()
        if self.operator() not in _BINARY:
            return first
        if self.word in ("&", "|", "^"):
            found = self.chain(first, (self.word,), self.unary)
        else:
            found = self.comparison(first)
            if self.word in ("&&", "||"):
                found = self.chain(found, (self.word,), lambda: self.comparison(self.unary()))
        if (operator := self.operator()) in _BINARY:
            raise self.error(
                f"WGSL does not rank '{operator}' against the operator before it; add brackets, "
                f"as in ({self.tokens.text(start, self.at)}) {operator} ..."
            )
        return found

    def chain(
        self,
        first: Expression,
        operators: Collection[str],
        operand: Callable[[], Expression],
        once: bool = False,
    ) -> Expression:
        rest: list[tuple[str, Expression]] = []
        while (operator := self.operator()) in operators and not (once and rest):
            self.skip(operator)
            rest.append((operator, operand()))
        return syntax.Chain(first.at, self.at, first, rest) if rest else first

    def comparison(self, first: Expression) -> Expression:
        left = self.arithmetic(first)
        if self.word == "<" and self.words[self.at - 1].isidentifier():
            self.refuse_template_list()
        return self.chain(left, COMPARISONS, lambda: self.arithmetic(self.unary()), once=True)

    def arithmetic(self, first: Expression) -> Expression:
        if self.operator() in ("<<", ">>"):
            return self.chain(first, ("<<", ">>"), self.unary, once=True)
        return self.chain(self.product(first), ("+", "-"), lambda: self.product(self.unary()))

    def product(self, first: Expression) -> Expression:
        return self.chain(first, ("*", "/", "%"), self.unary)

    def refuse_template_list(self) -> None:
        """WGSL reads `a < b, c > d` and `a < b >> c` as it reads `array<f32, 4>`."""
        at, open_types = self.at + 1, 0
        while (word := self.tokens[at]) not in (")", "]", ";", "{", "&&", "||", ""):
            open_types += (word in GENERICS or word == "bitcast") - (word == ">")
            if open_types < 0:
                raise self.error("WGSL reads this '<' and the next '>' as a type's; bracket one of the two")
            at = (self.tokens.closing(at) if word in "([" else at) + 1

    def unary(self) -> Expression:
        at, word = self.at, self.word
        if word in ("-", "!", "~", "&"):
            self.advance()
            operand = self.unary()
            return syntax.Unary(at, self.at, word, operand)
        found = self.primary()
        while self.word in ("[", "."):
            if self.words[self.advance()] == ".":
                name = self.name()
                found = syntax.Member(at, self.at, found, name)
            else:
                index = self.expression()
                self.expect("]")
                found = syntax.Index(at, self.at, found, index)
        return found

    def primary(self) -> Expression:
        at, word = self.at, self.word
        if self.accept("("):
            found = self.expression()
            self.expect(")")
            found.at, found.end = at, self.at
            return found
        if word in ("true", "false") or word.lstrip(".")[:1].isdigit():
            return syntax.Literal(self.advance(), self.at, word)
        if not word.isidentifier() or word in LEFT_OUT:
            raise self.unexpected("a value")
        if self.tokens[at + 1] == "(" or word in GENERICS or word in SCALARS or word == "bitcast":
            callee = self.type_name()
            self.expect("(")
            arguments = self.listed(self.expression, ")")
            return syntax.Call(at, self.at, callee, arguments)
        name = self.name()
        return syntax.Name(at, self.at, name)
