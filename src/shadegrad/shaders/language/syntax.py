"""The syntax tree. Each node has `at`, the index of the token that an error about it points to."""

from dataclasses import dataclass


@dataclass(slots=True)
class TypeName:
    at: int
    name: str
    item: "TypeName | None" = None
    length: "Expression | None" = None


@dataclass(slots=True)
class Expression:
    at: int
    end: int
    """The token after its last."""


@dataclass(slots=True)
class Literal(Expression):
    text: str


@dataclass(slots=True)
class Name(Expression):
    name: str


@dataclass(slots=True)
class Unary(Expression):
    operator: str
    operand: Expression


@dataclass(slots=True)
class Chain(Expression):
    """Operators of one precedence, applied from the left. It is flat because unrolled sums are long."""

    first: Expression
    rest: list[tuple[str, Expression]]


@dataclass(slots=True)
class Index(Expression):
    base: Expression
    index: Expression


@dataclass(slots=True)
class Member(Expression):
    base: Expression
    name: str


@dataclass(slots=True)
class Call(Expression):
    """Of a function, a constructor or `bitcast`."""

    callee: TypeName
    arguments: list[Expression]


@dataclass(slots=True)
class Statement:
    at: int


@dataclass(slots=True)
class Declaration(Statement):
    kind: str
    """let, var, const, private, parameter or member."""
    name: str
    type: TypeName
    value: Expression | None = None


@dataclass(slots=True)
class Assignment(Statement):
    target: Expression
    operator: str
    value: Expression | None
    """None for ++ and --."""


@dataclass(slots=True)
class CallStatement(Statement):
    call: Call


@dataclass(slots=True)
class Jump(Statement):
    kind: str
    """return, break or continue."""
    value: Expression | None


@dataclass(slots=True)
class Block(Statement):
    statements: list[Statement]


@dataclass(slots=True)
class If(Statement):
    branches: list[tuple[Expression, Block]]
    otherwise: Block


@dataclass(slots=True)
class Loop(Statement):
    start: Statement | None
    condition: Expression | None
    step: Statement | None
    body: Block


@dataclass(slots=True)
class Function(Statement):
    name: str
    parameters: list[Declaration]
    result: TypeName | None
    body: Block


@dataclass(slots=True)
class Struct(Statement):
    name: str
    members: list[Declaration]


def root_of(target: Expression) -> Expression:
    """What is left without indices and members: `a` of `a[i].x`."""
    while isinstance(target, Index | Member):
        target = target.base
    return target
