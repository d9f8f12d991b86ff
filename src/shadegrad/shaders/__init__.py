"""From a template to WGSL, GLSL and SPIR-V.

language/ checks a body, and `translate` turns it into GLSL.

Each file at the top of templates/ is a kernel's body. Its folders hold:

    assembly/    what `assemble` puts around every body
    frames/      what bodies of one shape extend
    include/     functions and macros that a body takes in by name
    attention/, grouping/, matmul/    families of kernels, with the parts that only they use
"""
