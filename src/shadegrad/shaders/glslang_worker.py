"""Compiles one shader after another with glslang's library, as `glslang --target-env vulkan1.1` does.

The program spends 0.2 s on its table of built-in functions each time, which the library builds once. It gets
a process of its own, since its C++ runtime and SPIRV-Tools may clash with a driver's.
"""

import ctypes
import os
import pickle
import sys
from contextlib import suppress
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import NoReturn

# From glslang_c_shader_types.h.
_GLSL = _VULKAN = _SPIRV = _NO_PROFILE = 1
_COMPUTE = 5
_VULKAN_1_1, _SPIRV_1_3 = 1 << 22 | 1 << 12, 1 << 16 | 3 << 8
_SPIRV_AND_VULKAN_RULES = 1 << 3 | 1 << 4


class _Input(ctypes.Structure):
    """`glslang_input_t`."""

    _fields_ = (
        ("source_and_target", c_int * 6),
        ("code", c_char_p),
        ("defaults_and_messages", c_int * 5),
        ("resource", c_void_p),
        ("include_callbacks", c_void_p * 4),
    )


class _Compiler:
    def __init__(self, library: str, limits: str) -> None:
        self._library = glslang = ctypes.CDLL(library)
        default_resource = ctypes.CDLL(limits).glslang_default_resource
        for function in (
            default_resource,
            glslang.glslang_shader_create,
            glslang.glslang_program_create,
            glslang.glslang_program_SPIRV_get_ptr,
        ):
            function.restype = c_void_p
        glslang.glslang_program_SPIRV_get_size.restype = c_size_t
        self._resource = default_resource()
        glslang.glslang_initialize_process()

    def compile(self, text: bytes) -> bytes | None:
        """None if the text has an error."""
        glslang = self._library
        given = _Input(
            (_GLSL, _COMPUTE, _VULKAN, _VULKAN_1_1, _SPIRV, _SPIRV_1_3),
            text,
            (100, _NO_PROFILE, False, False, _SPIRV_AND_VULKAN_RULES),
            self._resource,
        )
        shader = c_void_p(glslang.glslang_shader_create(ctypes.byref(given)))
        program = c_void_p(glslang.glslang_program_create())
        try:
            # The program does not preprocess apart either.
            glslang.glslang_shader_set_preprocessed_code(shader, text)
            if not glslang.glslang_shader_parse(shader, ctypes.byref(given)):
                return None
            glslang.glslang_program_add_shader(program, shader)
            linked = glslang.glslang_program_link(program, _SPIRV_AND_VULKAN_RULES)
            if not (linked and glslang.glslang_program_map_io(program)):
                return None
            # Zeros turn every option off, however many a version has.
            options = ctypes.create_string_buffer(256)
            glslang.glslang_program_SPIRV_generate_with_options(program, _COMPUTE, options)
            words = glslang.glslang_program_SPIRV_get_size(program)
            return ctypes.string_at(glslang.glslang_program_SPIRV_get_ptr(program), 4 * words)
        finally:
            glslang.glslang_program_delete(program)
            glslang.glslang_shader_delete(shader)


def _serve() -> NoReturn:
    replies = os.fdopen(sys.stdout.fileno(), "wb")
    compilers, reply = cache(_Compiler), None
    # These errors mean that the parent is gone, or that the library is not usable.
    with suppress(EOFError, OSError, pickle.UnpicklingError, AttributeError):
        while True:
            pickle.dump(reply, replies)
            replies.flush()
            *libraries, text = pickle.load(sys.stdin.buffer)
            reply = compilers(*libraries).compile(text)
    os._exit(0)


if __name__ == "__main__":
    _serve()
