"""Checks that a body keeps to the typed subset of WGSL, and turns it into GLSL line for line.

The subset leaves out whatever the two languages would silently compute differently.
"""

import re
from collections.abc import Collection, Mapping

from shadegrad.shaders.source import Source, join
from shadegrad.shaders.tokens import Tokens

_SCALARS = {"f32": "float", "u32": "uint", "i32": "int", "bool": "bool"}
_VECTOR_PREFIX = {"f32": "", "u32": "u", "i32": "i", "bool": "b"}
_GENERICS = {"vec2", "vec3", "vec4", "mat4x4", "array"}
_SAME = """abs all any ceil clamp dot exp exp2 floor fma log log2 max min mix sign sqrt step transpose cos sin
    trunc subgroupAdd subgroupMax subgroupMin subgroupBroadcast subgroupShuffle subgroupShuffleXor
    atomicAdd atomicAnd atomicOr atomicMax atomicExchange atomicLoad atomicStore less4 equal4"""
_BUILTINS = {name: name for name in _SAME.split()} | {
    "select": "mix",
    "round": "roundEven",
    "inverseSqrt": "inversesqrt",
    "pack2x16float": "packHalf2x16",
    "unpack2x16float": "unpackHalf2x16",
    "dot4I8Packed": "packed_dot",
    "extractBits": "extract_bits",
    "workgroupBarrier": "barrier",
}
_ADVICE = {
    "tanh": "it is NaN for large arguments on some GPUs; use tanh4",
    "pow": "it is undefined for negative bases; use exp2 and log2",
}
_STATEMENTS = {"if", "for", "while", "return"}
_REFUSED = {"loop", "switch", "alias", "override", "enable", "ptr", "f16", "continuing", "@", "#"}
_GLSL_WORDS = """active attribute barrier buffer cast centroid class coherent common do double external filter
    fixed flat float half in inout input int interface invariant layout length long main
    mat2 mat3 mat4 output out partition patch precise precision readonly resource restrict sample shared
    short smooth uint uniform union unsigned varying void volatile writeonly"""
_GLSL_RESERVED = frozenset(_GLSL_WORDS.split())
_NUMBER = re.compile(r"0x[0-9a-fA-F]+u|(0|[1-9]\d*)u?|(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")


def glsl_name(name: str) -> str:
    return f"{name}_" if name in _GLSL_RESERVED else name


def glsl_type(kind: str) -> str:
    return _Translator(join([(kind, "a declared type")]), {}, ()).type(0)[0]


def to_glsl(
    source: Source, fields: Mapping[str, str], private: Collection[str] = (), matrices: bool = False
) -> Source:
    """`fields` gives the types of the members of `p`; `private` names what only accessors may touch."""
    translator = _Translator(source, fields, private)
    if matrices:
        translator.structs |= {"MatrixA", "MatrixB", "MatrixSum"}
        translator.functions |= {word: "" for word in translator.tokens.words if word.startswith("matrix_")}
    return translator.run()


class _Translator:
    def __init__(self, source: Source, fields: Mapping[str, str], private: Collection[str]) -> None:
        self.tokens = tokens = Tokens(source)
        self.private = private
        self.fields = {name: _SCALARS[kind] for name, kind in fields.items()}
        self.structs = {tokens[at + 1] for at, word in enumerate(tokens.words) if word == "struct"}
        self.functions: dict[str, str] = {}
        self.variables: dict[str, str] = {}

    def run(self) -> Source:
        tokens, at = self.tokens, 0
        while at < len(tokens):
            word = tokens.words[at]
            if word == "fn":
                at = self.function(at)
            elif word in ("let", "var", "const"):
                at = self.declaration(at)
            elif word == "struct":
                at = self.struct(at)
            elif word in _SCALARS or word in _GENERICS:
                kind, end = self.type(at)
                tokens.replace(at, end, kind)
                at = end
            elif word == "bitcast":
                kind, end = self.type(at + 2)
                tokens.replace(at, end + 1, {"u": "as_uint", "i": "as_int"}.get(kind[0], "as_float"))
                at = end + 1
            else:
                self.other(at)
                at += 1
        return tokens.rewritten()

    def expect(self, at: int, word: str, problem: str) -> int:
        if self.tokens[at] != word:
            raise self.tokens.error(at - 1, problem)
        return at + 1

    def type(self, at: int) -> tuple[str, int]:
        """The GLSL for the type that starts at `at`, and where it ends."""
        tokens, word = self.tokens, self.tokens[at]
        if word in _SCALARS or word in self.structs:
            return _SCALARS.get(word, word), at + 1
        if word not in _GENERICS:
            raise tokens.error(at, f"'{word}' is not a type of the subset")
        inner, end = self.type(self.expect(at + 1, "<", f"write {word} with its element type"))
        if word == "array":
            self.expect(end, ",", "an array needs a length")
            kind, end = f"{inner}[{tokens[end + 1]}]", end + 2
        elif tokens[at + 2] not in _SCALARS:
            raise tokens.error(at, f"{word} cannot hold {tokens[at + 2]}")
        else:
            kind = "mat4" if word == "mat4x4" else _VECTOR_PREFIX[tokens[at + 2]] + word
        return kind, self.expect(end, ">", "'>' is missing after a type")

    def typed_name(self, at: int, scope: dict[str, str]) -> tuple[str, int]:
        name = self.tokens[at]
        scope[name], end = self.type(self.expect(at + 1, ":", f"give {name} a type"))
        return f"{scope[name]} {glsl_name(name)}", end

    def members(self, at: int, scope: dict[str, str], separator: str) -> int:
        """Rewrites the `name: type` list in the brackets at `at`; gives the closing bracket."""
        tokens, close = self.tokens, self.tokens.closing(at)
        at += 1
        while at < close:
            text, end = self.typed_name(at, scope)
            end += tokens[end] == ","
            tokens.replace(at, end, text + (separator if end < close or separator == ";" else ""))
            at = end
        return close

    def function(self, at: int) -> int:
        tokens, name = self.tokens, self.tokens[at + 1]
        self.expect(at + 2, "(", f"{name} needs a parameter list")
        end = self.members(at + 2, self.variables, ",") + 1
        self.functions[name] = "void"
        if tokens[end] == "->":
            self.functions[name], after = self.type(end + 1)
            tokens.replace(end - 1, after, ")")
            end = after
        tokens.replace(at, at + 2, f"{self.functions[name]} {glsl_name(name)}")
        return end

    def struct(self, at: int) -> int:
        self.expect(at + 2, "{", "a struct needs members")
        close = self.members(at + 2, self.fields, ";")
        self.tokens.replace(close, close + 1, "};")
        return close + 1

    def declaration(self, at: int) -> int:
        tokens, start = self.tokens, at + 1
        if tokens[start] == "<":
            self.expect(start + 1, "private", "shared memory is declared in the Tiling, buffers as operands")
            start += 3
        text, end = self.typed_name(start, self.variables)
        # wgpu does not zero a variable again in each iteration of a loop, and GLSL never does.
        self.expect(end, "=", f"give {tokens[start]} an initial value")
        tokens.replace(at, end, f"const {text}" if tokens[at] == "const" else text)
        return end

    def other(self, at: int) -> None:
        tokens, word = self.tokens, self.tokens.words[at]
        if word in _REFUSED:
            raise tokens.error(at, f"'{word}' is not in the subset")
        if word in ("%", "%="):
            if not self.unsigned(at + 1):
                raise tokens.error(at, "'%' differs between WGSL and GLSL on signed values; use u32")
        elif word == "&" and tokens[at - 2].startswith("atomic"):
            tokens.replace(at, at + 1, "")
        elif word in ("if", "while"):
            if tokens[at + 1] != "(" or tokens[tokens.closing(at + 1) + 1] != "{":
                raise tokens.error(at, f"write {word} (condition) {{ ... }}")
        elif word[:1].isdigit():
            if not _NUMBER.fullmatch(word):
                raise tokens.error(at, f"write numbers as 1, 1u, 0x1u or 1.0, not {word}")
        elif word.isidentifier():
            self.identifier(at)

    def identifier(self, at: int) -> None:
        tokens, word = self.tokens, self.tokens.words[at]
        if word in self.private and not self.in_accessors(at):
            raise tokens.error(at, f"reach {word} through its load_ and store_ functions")
        if tokens[at + 1] != "(" or word in self.functions or word in self.structs or word in _STATEMENTS:
            tokens.output[at] = glsl_name(word)
        elif word in _BUILTINS:
            tokens.output[at] = _BUILTINS[word]
        else:
            reason = _ADVICE.get(word, "it is neither defined above nor a built-in of the subset")
            raise tokens.error(at, f"cannot call {word}: {reason}")

    def in_accessors(self, at: int) -> bool:
        return self.tokens.origin(at).startswith("assembly/accessors.wgsl.j2:")

    def unsigned(self, at: int) -> bool:
        """Whether the operand at `at` is visibly unsigned; WGSL then holds the other side to that type."""
        tokens, word = self.tokens, self.tokens[at]
        if word == "(":
            return self.unsigned(at + 1)
        if word[:1].isdigit():
            return word.endswith("u")
        if word in _SCALARS or word in _GENERICS:
            kind = self.type(at)[0]
        elif tokens[at + 1] == "." and not self.variables.get(word, "").startswith(("vec", "uvec", "ivec")):
            kind = self.fields.get(tokens[at + 2], "")
        else:
            kind = (self.functions if tokens[at + 1] == "(" else self.variables).get(word, "")
        return kind.startswith(("uint", "uvec"))
