"""Checks a body against the template language: the part of WGSL that means the same in GLSL.

Each backend's compiler lets other mistakes through, and browsers refuse more than either. This check needs
no compiler, so a mistake is the same `ShaderError` everywhere.

    parser        tokens to the tree of `syntax`
    statements    declarations, scopes and control flow
    expressions   the type of each expression, by the rules in `operators`, `calls` and `values`
    uniformity    whether every lane reaches each barrier and subgroup call
"""
