import pytest

from shadegrad.custom import Shader

SCALE = {
    "vulkan": """#version 450
        layout(local_size_x = 64) in;
        layout(binding = 0) buffer X { float x[]; };
        layout(binding = 1) buffer Y { float y[]; };
        layout(push_constant) uniform P { uint n; float s; };
        void main() { uint i = gl_GlobalInvocationID.x; if (i < n) y[i] = x[i] * s; }""",
    "webgpu": """struct P { n: u32, s: f32 }
        @group(0) @binding(0) var<storage, read_write> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        @group(0) @binding(2) var<uniform> p: P;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
            if (id.x < p.n) { y[id.x] = x[id.x] * p.s; }
        }""",
}


@pytest.fixture
def either(device):
    """Of a GLSL and a WGSL text, the shader that runs on the device."""

    def make(glsl, wgsl, **options):
        if device.backend == "vulkan":
            return Shader(source=glsl, language="glsl", **options)
        return Shader(source=wgsl, language="wgsl", **options)

    return make


@pytest.fixture
def scale(either):
    """y[i] = x[i] * s for i < n. It declares both buffers writable."""
    return either(*SCALE.values(), name="scale")
