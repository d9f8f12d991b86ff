"""Runs the checks on a body, with the names that the prelude declares around it."""

from collections.abc import Iterator, Mapping

from shadegrad.core.errors import ShaderError
from shadegrad.core.launch import Shader, param_fields
from shadegrad.shaders.language import syntax
from shadegrad.shaders.language.calls import ATOMIC, signature
from shadegrad.shaders.language.edges import Edges
from shadegrad.shaders.language.expressions import Symbol
from shadegrad.shaders.language.names import name_problem
from shadegrad.shaders.language.parser import parse
from shadegrad.shaders.language.statements import Statements
from shadegrad.shaders.language.uniformity import Uniformity
from shadegrad.shaders.language.values import BOOL, NOTHING, U32, Type, Value, array, vector
from shadegrad.shaders.source import Source
from shadegrad.shaders.tokens import Tokens


def check(body: Source, shader: Shader, words: Mapping[str, str], *, browser: bool) -> None:
    """Raises a `ShaderError` for the first mistake. `words` gives the element type of each operand's buffer.

    With `browser`, a value that is uniform but that a browser cannot prove so counts as varying.
    """
    for name, _ in (*param_fields(shader), *shader.shared):
        if problem := name_problem(name):
            raise ShaderError(
                f"{shader.template}: among the Kernel's axes, params and shared arrays, {problem}"
            )
    tokens = Tokens(body)
    module = parse(tokens)
    checker = Statements(tokens, _prelude(shader, words), shader)
    checker.module(module)
    functions = [each for each in module if isinstance(each, syntax.Function)]
    for axis in shader.seams.restarting:
        Edges(tokens, checker.symbols, axis).check(functions)
    # Kernels with cooperative matrices branch by subgroup, which Vulkan allows. They are never WGSL.
    if not shader.matrices:
        # Only browsers refuse a subgroup call in a branch. Elsewhere it covers the lanes that are there.
        for subgroup in (False, True) if shader.subgroups and browser else (False,):
            uniformity = Uniformity(checker, subgroup=subgroup, browser=browser)
            for function in functions:
                uniformity.function(function)


def _element(name: str) -> Type:
    if name == ATOMIC.name:
        return ATOMIC
    return vector(name[5:-1], int(name[3])) if name.startswith("vec") else vector(name)


def _prelude(shader: Shader, words: Mapping[str, str]) -> Iterator[Symbol]:
    fields = tuple((name, vector(kind)) for name, kind in param_fields(shader))
    fields += tuple((each.name, array(vector("u32", 4), each.nbytes // 16)) for each in shader.tables)
    yield Symbol("p", "params", Value(Type("Params", members=fields)))
    for name, (kind, length) in shader.shared:
        yield Symbol(name, "shared", Value(array(_element(kind), length)))
    for binding in shader.bindings:
        buffer = Value(array(_element(words[binding.name]), 0))
        yield Symbol(f"{binding.name}_data", "input" if binding.access == "read" else "output", buffer)
    if shader.audit:
        yield Symbol("audit_words", "output", Value(array(ATOMIC, 0)))
    if shader.matrices:
        yield from _matrices(shader)


def _matrices(shader: Shader) -> Iterator[Symbol]:
    """What assembly/matrices.glsl.j2 defines."""
    a, b, total = kinds = Type("MatrixA"), Type("MatrixB"), Type("MatrixSum")
    functions = {
        "zero": signature(total),
        "fresh_zero": signature(total, zeros=total),
        "add_product": signature(total, sum=total, a=a, b=b),
        "multiply": signature(total, sum=total, other=total),
        "anywhere": signature(BOOL, found=BOOL),
        "barrier": signature(NOTHING),
        "halves": signature(vector("u32", 2), values=vector("f32", 4)),
    }
    for name, _ in shader.shared:
        for load, kind in {"a": a, "a_transposed": a, "b": b, "b_transposed": b, "sum": total}.items():
            functions[f"{load}_{name}"] = signature(kind, first=U32, pitch=U32)
        for store in ("store", "store_transposed"):
            functions[f"{store}_{name}"] = signature(NOTHING, first=U32, pitch=U32, matrix=total)
    yield from (Symbol(kind.name, "struct", kind) for kind in kinds)
    yield from (Symbol(f"matrix_{name}", "function", function) for name, function in functions.items())
