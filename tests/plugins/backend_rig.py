"""Drives a backend without the runtime, with one tiny shader."""

import importlib
import inspect
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

from shadegrad.runtime.backends.base import MAX_BATCH, MAX_IN_FLIGHT, READ_BYTES, Dispatch
from shadegrad.shaders.glslang import compile_glsl

BACKENDS = ["vulkan", "webgpu"]
LANES = 64
ROW = 4 * LANES

# out = step(a + b, rounds) + the block's last word, where one round is a linear congruential step.
GLSL = """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer A { uint a[]; };
layout(binding = 1) readonly buffer B { uint b[]; };
layout(binding = 2) writeonly buffer Out { uint result[]; };
layout(binding = 3) uniform Params { uvec4 words[VECTORS]; } p;
void main() {
    uint i = gl_GlobalInvocationID.x;
    uint value = a[i] + b[i];
    for (uint n = 0u; n < p.words[0].x; n++) { value = value * 1664525u + n; }
    result[i] = value + p.words[VECTORS - 1].w;
}"""
WGSL = """struct Params { words: array<vec4<u32>, VECTORS> }
@group(0) @binding(0) var<storage, read> a: array<u32>;
@group(0) @binding(1) var<storage, read> b: array<u32>;
@group(0) @binding(2) var<storage, read_write> result: array<u32>;
@group(0) @binding(3) var<uniform> p: Params;
@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    var value = a[id.x] + b[id.x];
    for (var n = 0u; n < p.words[0].x; n++) { value = value * 1664525u + n; }
    result[id.x] = value + p.words[VECTORS - 1].w;
}"""


def adapters(name):
    return importlib.import_module(f"shadegrad.runtime.backends.{name}").adapters()


class Rig:
    """An open backend with the adding shader."""

    def __init__(self, name, without=()):
        self.adapter = adapters(name)[0]
        self.backend = self.adapter.open(self.adapter.limits.without(*without))
        self.pipelines = {}

    def upload(self, values):
        values = np.asarray(values, np.uint32)
        buffer = self.backend.allocate(values.nbytes)
        self.backend.write(buffer, 0, values.data)
        return buffer

    def filled(self, value, count=LANES):
        return self.upload(np.full(count, value))

    def download(self, buffer, count=LANES, offset=0):
        assert self.backend.wait(60)
        values = np.empty(count, np.uint32)
        for start in range(0, count, READ_BYTES // 4):
            self.read(buffer, offset + 4 * start, values[start:][: READ_BYTES // 4])
        return values

    def read(self, buffer, offset, into):
        self.backend.start_read(0, [(buffer, offset, into.nbytes)])
        assert self.backend.finish_read(0, into.data, 60)

    def add(self, a, b, out, constant=0, *, barrier=True, rounds=0, groups=1, params_bytes=16):
        if params_bytes not in self.pipelines:
            source = (WGSL if self.backend.language == "wgsl" else GLSL).replace(
                "VECTORS", str(params_bytes // 16)
            )
            code = source if self.backend.language == "wgsl" else compile_glsl(source)
            self.pipelines[params_bytes] = self.backend.compile(code, [False, False, True])
        bindings = tuple(item if isinstance(item, tuple) else (item, 0, groups * ROW) for item in (a, b, out))
        params = struct.pack(f"<I{params_bytes - 8}xI", rounds, constant)
        return Dispatch(self.pipelines[params_bytes], bindings, params, groups, barrier)

    def submit(self, *dispatches, timed=False):
        assert self.backend.wait(60, MAX_IN_FLIGHT - 1)
        self.backend.submit(dispatches, timed)

    def start_slow_work(self):
        a, b = self.filled(1, 8 * LANES), self.filled(1, 8 * LANES)
        pair = [self.add(x, x, y, rounds=10_000, groups=8) for x, y in ((a, b), (b, a))]
        self.submit(*pair * (MAX_BATCH // 2))


def every_call(backend, buffer, dispatch):
    return [
        lambda: backend.allocate(4),
        lambda: backend.write(buffer, 0, memoryview(bytes(4))),
        lambda: backend.start_read(0, [(buffer, 0, 4)]),
        lambda: backend.finish_read(0, memoryview(bytearray(4)), 60),
        lambda: backend.compile("", [True]),
        lambda: backend.submit([dispatch]),
        lambda: backend.record([dispatch]),
        lambda: backend.wait(60),
    ]


def play(scenario, *arguments, **environment):
    """Runs a function of a test module, which must call it when run as a script, in a process of its own."""
    command = [sys.executable, inspect.getfile(scenario), scenario.__name__, *arguments]
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done
