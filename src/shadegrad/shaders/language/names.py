"""Which words may name something."""

import re

SCALARS = frozenset({"f32", "u32", "i32", "bool"})
GENERICS = frozenset({"vec2", "vec3", "vec4", "mat4x4", "array"})
LEFT_OUT = frozenset(
    {"loop", "switch", "alias", "override", "enable", "ptr", "f16", "continuing", "const_assert", "@", "#"}
)
_KEYWORDS = """break case const continue default diagnostic discard else false fn for if let requires return
    struct true var while bitcast _"""
# The table "Reserved Words" of the WGSL specification.
_RESERVED = """NULL Self abstract active alignas alignof as asm asm_fragment async attribute auto await become
    cast catch class co_await co_return co_yield coherent column_major common compile compile_fragment concept
    const_cast consteval constexpr constinit crate debugger decltype delete demote demote_to_helper do
    dynamic_cast enum explicit export extends extern external fallthrough filter final finally friend from
    fxgroup get goto groupshared highp impl implements import inline instanceof interface layout lowp macro
    macro_rules match mediump meta mod module move mut mutable namespace new nil noexcept noinline
    nointerpolation non_coherent noncoherent noperspective null nullptr of operator package packoffset
    partition pass patch pixelfragment precise precision premerge priv protected pub public readonly ref
    regardless register reinterpret_cast require resource restrict self set shared sizeof smooth snorm static
    static_assert static_cast std subroutine super target template this thread_local throw trait try type
    typedef typeid typename typeof union unless unorm unsafe unsized use using varying virtual volatile wgsl
    where with writeonly yield"""
_TAKEN = frozenset([*_KEYWORDS.split(), *_RESERVED.split()]) | SCALARS | GENERICS | LEFT_OUT
_PLAIN = re.compile(r"(?!__|gl_|GL_)[A-Za-z_]\w*", re.ASCII)


def name_problem(word: str) -> str | None:
    """Why this cannot be a name, if it cannot."""
    if word in _TAKEN:
        return f"'{word}' is a reserved word in WGSL; choose another name, such as my_{word}"
    if not _PLAIN.fullmatch(word):
        return (
            f"'{word}' cannot be a name; use ASCII letters, digits and '_', and do not start with __ or gl_"
        )
    return None
