"""For `--load`: an op with a shader that crashes its compiler, one that is invalid, and a sound one."""

import os
import runpy
import signal
from array import array
from pathlib import Path

from shadegrad.custom import Case, Input
from shadegrad.runtime.execution import connection

OP_EXTENSION, OP_CAPABILITY, HEADER_WORDS = 10, 17, 5

op = runpy.run_path(Path(__file__).parents[3] / "examples/l2_normalize.py")["L2_NORMALIZE"]
op.cases = lambda: [Case(x=Input((2, 8), dtype)) for dtype in ("bf16", "f16", "f32")]
compile_shader, compile_glsl = connection.Connection._compile, connection.compile_glsl


def with_an_extension(text):
    """The device is opened without it. Extensions follow the capabilities."""
    words, at = array("I", compile_glsl(text)), HEADER_WORDS
    while words[at] == 2 << 16 | OP_CAPABILITY:
        at += 2
    name = array("I", b"SPV_AMD_gcn_shader\0\0")
    words[at:at] = array("I", [(1 + len(name)) << 16 | OP_EXTENSION, *name])
    return words.tobytes()


def compile_badly(self, shader, *arguments):
    dtype = str(shader.bindings[0].dtype)
    if dtype == "bf16":
        os.kill(os.getpid(), signal.SIGSEGV)
    connection.compile_glsl = with_an_extension if dtype == "f16" else compile_glsl
    return compile_shader(self, shader, *arguments)


connection.Connection._compile = compile_badly
