"""Turns a body into GLSL, line for line and token by token.

It relies on the rules that language/ checks, which leave out whatever GLSL would compute differently.
"""

import re
from functools import lru_cache

from shadegrad.shaders.language.names import GENERICS
from shadegrad.shaders.source import Source, join
from shadegrad.shaders.tokens import Tokens

_SCALARS = {"f32": "float", "u32": "uint", "i32": "int", "bool": "bool"}
_VECTOR_PREFIX = {"f32": "", "u32": "u", "i32": "i", "bool": "b"}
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
# What WGSL allows as a name, but GLSL or our prelude has a use for.
_GLSL_WORDS = """atomic_uint barrier buffer centroid double fixed flat float half in inout input int invariant
    length long main out output sample short superp uint uniform unsigned void as_float as_int as_uint equal
    lessThan bitfieldExtract coopmat devicecoherent queuefamilycoherent workgroupcoherent subgroupcoherent
    shadercallcoherent nonprivate nonuniformEXT pervertexEXT pervertexNV VULKAN"""
# A function of the user's may not differ in its qualifiers from a built-in one of GLSL's.
_GLSL_WORDS += """ a?(sin|cos|tan)h? radians degrees pow exp2? log2? sqrt abs sign floor trunc round ceil
    fract modf min max clamp step smoothstep isnan isinf fma frexp ldexp distance dot cross normalize
    faceforward reflect refract transpose determinant inverse outerProduct any all not notEqual bitCount
    (subgroup|atomic|find|pack|unpack)[A-Z]\\w*"""
_GLSL_NAMES = "|".join([*_GLSL_WORDS.split(), *(new for old, new in _BUILTINS.items() if new != old)])
_GLSL_TYPES = (
    r"([bdfhiu]|[fiu]\d+)?(vec[234]|mat[234](x[234])?)|(u?int|float)\d+_t|Binding\d+|Audit|sampler(Shadow)?"
    r"|([iu]|f16)?((sampler|image|texture)([123]D|Cube|Buffer|External)\w*|subpassInput(MS)?)"
)
# Those that end in underscores get one more as well, so that no two names become one.
_GLSL_TAKEN = re.compile(f"({_GLSL_NAMES}|{_GLSL_TYPES})_*")


@lru_cache(maxsize=4096)
def glsl_name(name: str) -> str:
    return f"{name}_" if _GLSL_TAKEN.fullmatch(name) else name


def glsl_type(kind: str) -> str:
    return _Translator(join([(kind, "a declared type")])).type(0)[0]


def to_glsl(source: Source) -> Source:
    return _Translator(source).run()


class _Translator:
    def __init__(self, source: Source) -> None:
        self.tokens = Tokens(source)
        self.defined: set[str] = set()
        """Functions and structs. They hide built-ins of the same name."""

    def run(self) -> Source:
        tokens, at, depth = self.tokens, 0, 0
        while at < len(tokens):
            word, end = tokens.words[at], at + 1
            depth += (word == "{") - (word == "}")
            if word == "fn":
                end = self.function(at)
            elif word in ("let", "var", "const"):
                end = self.declaration(at)
            elif word == "struct":
                end = self.struct(at)
            elif word in _SCALARS or word in GENERICS:
                kind, end = self.type(at)
                tokens.replace(at, end, kind)
            elif word == "bitcast":
                kind, end = self.type(at + 2)
                end += 1
                tokens.replace(at, end, {"u": "as_uint", "i": "as_int"}.get(kind[0], "as_float"))
            elif word.isidentifier():
                built_in = tokens[end] == "(" and word in _BUILTINS and word not in self.defined
                tokens.output[at] = _BUILTINS[word] if built_in else glsl_name(word)
            elif (
                (word == "&" and tokens[at - 1] == "(")
                or (word == "," and tokens[end] == ")")
                or (word == ";" and not depth and tokens[at - 1] in (";", "}", ""))
            ):
                # GLSL's atomics take no pointer, and it allows no spare comma or semicolon.
                tokens.output[at] = ""
            at = end
        text, origins = tokens.rewritten()
        # A backslash at the end of a comment would make the next line part of it.
        return Source(text.replace("\\\n", "\\.\n"), origins)

    def type(self, at: int) -> tuple[str, int]:
        """The GLSL for the type that starts at `at`, and where it ends."""
        tokens, word = self.tokens, self.tokens[at]
        if word not in GENERICS:
            return _SCALARS.get(word) or glsl_name(word), at + 1
        inner, end = self.type(at + 2)
        if word == "array":
            # GLSL writes the outermost length first.
            element, bracket, lengths = inner.partition("[")
            return f"{element}[{glsl_name(tokens[end + 1])}]{bracket}{lengths}", end + 3
        return "mat4" if word == "mat4x4" else _VECTOR_PREFIX[tokens[at + 2]] + word, end + 1

    def typed_name(self, at: int) -> tuple[str, int]:
        kind, end = self.type(at + 2)
        return f"{kind} {glsl_name(self.tokens[at])}", end

    def members(self, at: int, separator: str) -> int:
        """Rewrites the `name: type` list in the brackets at `at`; gives the closing bracket."""
        tokens, close = self.tokens, self.tokens.closing(at)
        at += 1
        while at < close:
            text, end = self.typed_name(at)
            end += tokens[end] == ","
            tokens.replace(at, end, text + (separator if end < close or separator == ";" else ""))
            at = end
        return close

    def function(self, at: int) -> int:
        tokens, name = self.tokens, self.tokens[at + 1]
        self.defined.add(name)
        result, end = "void", self.members(at + 2, ",") + 1
        if tokens[end] == "->":
            result, after = self.type(end + 1)
            tokens.replace(end - 1, after, ")")
            end = after
        tokens.replace(at, at + 2, f"{result} {glsl_name(name)}")
        return end

    def struct(self, at: int) -> int:
        self.defined.add(self.tokens[at + 1])
        self.tokens.output[at + 1] = glsl_name(self.tokens[at + 1])
        close = self.members(at + 2, ";")
        self.tokens.replace(close, close + 1, "};")
        return close + 1

    def declaration(self, at: int) -> int:
        tokens = self.tokens
        text, end = self.typed_name(at + (4 if tokens[at + 1] == "<" else 1))
        tokens.replace(at, end, f"const {text}" if tokens[at] == "const" else text)
        return end
