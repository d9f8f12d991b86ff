"""Reads a whole GLSL, SPIR-V or WGSL shader of the user's into a `Module`."""
