#version 450
// y = s * x, an element to an invocation.
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Y { float y[]; };
layout(push_constant) uniform Params { uint n; float s; };

void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < n) {
        y[i] = s * x[i];
    }
}
