"""What is read from a user's GLSL, SPIR-V or WGSL: blocks, constants, includes and types."""

import codecs
import subprocess

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, LimitError, ShaderError
from shadegrad.custom import Shader
from shadegrad.shaders import glslang

SIZED = """#version 450
layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint LANES = 1;
layout(constant_id = 5) const float GAIN = 1.0;
layout(constant_id = 6) const bool FLIP = false;
layout(binding = 3) buffer Y { float y[]; };
layout(push_constant) uniform P { int add; };
shared float cache[LANES * 2];
void main() {
    uint i = gl_LocalInvocationID.x;
    cache[i] = i * GAIN + add;
    barrier();
    y[i] = cache[FLIP ? LANES - 1 - i : i];
}"""
SIZED_WGSL = """@id(0) override LANES = 1u;
override GAIN: f32;
@id(6) override FLIP = false;
override ROOM = LANES << 1; /* /* nested */ var<storage> hidden: u32; */
@group(0) @binding(3) var<storage, read_write> y: array<f32>;
@group(0) @binding(0) var<uniform> add: i32;
var<workgroup> cache: array<f32, ROOM>;
@compute @workgroup_size(LANES) fn main(@builtin(local_invocation_index) i: u32) {
    cache[i] = f32(i) * GAIN + f32(add);
    workgroupBarrier();
    y[i] = cache[select(i, LANES - 1 - i, FLIP)];
}"""


def run(shader, count, dtype="f32", *inputs, **values):
    y = sg.zeros((count,), dtype, device=shader.backend)
    shader(*inputs, y, groups=1, **values)
    return y.numpy().tolist()


def compiled(folder, source, *flags):
    (folder / "in.comp").write_text(source)
    subprocess.run([glslang.find()[0], "-V", *flags, "in.comp", "-o", "out.spv"], cwd=folder, check=True)
    return folder / "out.spv"


def test_constants_size_the_workgroup_and_shared_memory(either, device, held):
    shader = either(SIZED, SIZED_WGSL, constants={"LANES": 4, "GAIN": 2, 6: True})
    assert shader.workgroup_size == (4, 1, 1) and run(shader, 4, add=-1) == [5, 3, 1, -1]
    with pytest.raises(LimitError, match="needs 32 bytes of shared memory"):
        shader(sg.zeros((4,), device=held(device, shared_bytes=31)), groups=1, add=0)
    for constants, message in ({"WIDTH": 4}, "WIDTH.*LANES"), ({0: -1}, "range of u32"), ({0: 0}, "length 0"):
        with pytest.raises(sg.Error, match=message):
            either(SIZED, SIZED_WGSL, constants={"GAIN": 1, **constants})


def test_an_override_without_a_value_is_named():
    with pytest.raises(ArgumentError, match="GAIN has no value"):
        Shader(source=SIZED_WGSL, language="wgsl")


@pytest.mark.parametrize("target", ["vulkan1.0", "vulkan1.3"])
def test_stripped_spirv_goes_by_numbers(tmp_path, target):
    shader = Shader(compiled(tmp_path, SIZED, "-g0", "--target-env", target), constants={0: 3})
    assert shader.members == {"m0": "i32"} and run(shader, 3, m0=1) == [1, 2, 3]


def test_damaged_spirv_never_reaches_the_driver(tmp_path):
    code = compiled(tmp_path, SIZED).read_bytes()
    words = np.frombuffer(code, np.uint32).copy()
    assert Shader(source=words.byteswap().tobytes(), language="spirv").members == {"add": "i32"}
    store = words.tolist().index(3 << 16 | 62)
    words[store + 2] = 9999
    for damaged in b"", SIZED.encode(), code[:20], code[:-4], code[:-1], code + bytes(4), words.tobytes():
        with pytest.raises(ShaderError, match="SPIR-V"):
            Shader(source=damaged, language="spirv")


def test_blocks_have_their_languages_layouts(either):
    shader = either(
        """#version 450
        layout(local_size_x = 1) in;
        struct Inner { float a; vec3 v; };
        layout(set = 1, binding = 0) uniform U { uint groups; Inner inner; vec4 rows[2]; mat2x4 m; };
        layout(binding = 7) uniform V { float last[2]; };
        layout(push_constant) uniform P { layout(offset = 8) float self; };
        layout(set = 2, binding = 0) buffer Y { float y[]; };
        layout(binding = 4) buffer Unused { float unused[]; };
        void main() {
            y[0] = groups; y[1] = inner.a; y[2] = inner.v.z; y[3] = rows[1].y; y[4] = m[1][2]; y[5] = last[1];
            y[6] = self;
        }""",
        """alias Rows = array<vec4<f32>, 4 / 2>;
        struct Inner { a: f32, v: vec3f }
        struct U { @size(20) groups: u32, inner: Inner, rows: Rows, @align(32) m: mat2x4<f32>, last: vec2f, };
        @group(1) @binding(0) var<uniform> u: U;
        @binding(7) @group(0) var<uniform> gain: f32;
        @group(2) @binding(0) var<storage, read_write> y: array<f32, 7>;
        @group(0) @binding(4) var<storage> unused: array<f32>;
        @compute @workgroup_size(1) fn main() {
            y = array(f32(u.groups), u.inner.a, u.inner.v.z, u.rows[1].y, u.m[1][2], u.last.y, gain);
        }""",
    )
    table, unused = np.arange(8.0).reshape(2, 4), np.zeros(0, np.float32)
    values = {"inner": {"a": 2, "v": (0, 0, 3)}, "rows": table, "m": table, "last": [0, 7]}
    values["self" if shader.backend == "vulkan" else "gain"] = 8
    assert run(shader, 7, "f32", unused, members={"groups": 9}, **values) == [9, 2, 3, 5, 6, 7, 8]
    with pytest.raises(ArgumentError, match=r"members={'groups': "):
        run(shader, 7, "f32", unused, **values)
    with pytest.raises(ArgumentError, match=r"inner\.v is declared as vec3<f32>"):
        run(shader, 7, "f32", unused, members={"groups": 9}, **values | {"inner": {"a": 2, "v": (0, 3)}})


def test_includes_and_defines_in_files_as_people_save_them(tmp_path):
    (tmp_path / "lib").mkdir()
    main = """// größe
        #version 450
        #extension GL_GOOGLE_include_directive : require
        #include "near.glsl" // beside it
        #ifdef NEVER
        #include "absent.glsl"
        #endif
        /* #include "absent.glsl" */
        layout(local_size_x = 1) in;
        layout(binding = 0) buffer Y { TYPE y[]; };
        void main() { y[0] = FAR + OFFSET; }"""
    (tmp_path / "a.comp").write_bytes(codecs.BOM_UTF8 + main.replace("\n", "\r\n").encode())
    (tmp_path / "near.glsl").write_text(
        '#ifndef NEAR\n#define NEAR\n#include "far.glsl"\n#include "near.glsl"\n#endif'
    )
    options = {"defines": {"TYPE": "int", "OFFSET": 10}, "include_dirs": [tmp_path / "lib"]}
    for far in 1, 2:
        (tmp_path / "lib/far.glsl").write_text(f"const int FAR = {far};", encoding="utf-16")
        assert run(Shader(tmp_path / "a.comp", **options), 1, "i32") == [far + 10]
    with pytest.raises(ShaderError, match=r"near\.glsl:3(.|\n)*include_dirs"):
        Shader(tmp_path / "a.comp", defines=options["defines"])
    with pytest.raises(ShaderError, match=r"^a\.comp:11(.|\n)*OFFSET"):
        Shader(tmp_path / "a.comp", **options | {"defines": {"TYPE": "int"}})
    with pytest.raises(ArgumentError, match="past its line"):
        Shader(tmp_path / "a.comp", defines={"TYPE": "int\n#define FAR"})


def test_wgsl_entry_points_and_errors():
    source = """@group(0) @binding(0) var<storage, read_write> y: array<T>;
        @compute @workgroup_size(1) fn one() { y[0] = main(); }
        @compute @workgroup_size(2) fn two() {
            y[0] = unknown;
        }
        fn main() -> i32 { return 7; }"""
    assert run(Shader(source=source, language="wgsl", entry="one", defines={"T": "i32"}), 1, "i32") == [7]
    with pytest.raises(ArgumentError, match="one, two"):
        Shader(source=source, language="wgsl")
    with pytest.raises(ShaderError, match="wgsl:4:"):
        run(Shader(source=source, language="wgsl", entry="two", defines={"T": "i32"}), 1, "i32")


def test_quantised_blocks_through_aliased_bindings():
    shader = Shader(
        source="""#version 450
        #extension GL_EXT_shader_explicit_arithmetic_types : require
        #extension GL_EXT_shader_16bit_storage : require
        #extension GL_EXT_shader_8bit_storage : require
        layout(local_size_x = 96) in;
        struct Block { float16_t d; int8_t qs[32]; };
        struct Packed { float16_t d; int16_t qs[16]; };
        layout(binding = 0) readonly buffer A { Block a[]; };
        layout(binding = 0) readonly buffer B { Packed b[]; };
        layout(binding = 1) writeonly buffer Y { float y[]; };
        void main() { uint i = gl_LocalInvocationID.x; y[i] = float(b[i / 32].d) * a[i / 32].qs[i % 32]; }""",
        language="glsl",
    )
    values = np.random.default_rng(0).normal(size=(4, 32)).astype(np.float32)
    weights = sg.quantize(values, "q8_0", device="vulkan")
    assert run(shader, 96, "f32", weights[1:]) == weights.numpy()[1:].ravel().tolist()
    with pytest.raises(ArgumentTypeError, match=r"q4_0.*Packed"):
        run(shader, 96, "f32", sg.quantize(values, "q4_0", device="vulkan"))


def test_halves_and_subgroups(either, device, held):
    shader = either(
        """#version 450
        #extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
        #extension GL_KHR_shader_subgroup_arithmetic : require
        layout(local_size_x = 2, local_size_y = 2) in;
        layout(binding = 0) buffer X { f16vec2 x[]; };
        layout(binding = 1) buffer Y { float16_t y[]; };
        void main() { uint i = gl_LocalInvocationIndex; y[i] = float16_t(subgroupAdd(float(x[i].y))); }""",
        """enable f16;
        enable subgroups;
        @group(0) @binding(0) var<storage> x: array<vec2<f16>>;
        @group(0) @binding(1) var<storage, read_write> y: array<f16>;
        @compute @workgroup_size(4) fn main(@builtin(local_invocation_index) i: u32) {
            y[i] = f16(subgroupAdd(f32(x[i].y)));
        }""",
    )
    x = np.arange(8, dtype=np.float16)
    assert run(shader, 5, "f16", x) == [16, 16, 16, 16, 0]
    with pytest.raises(LimitError, match="subgroup"):
        shader(x, sg.zeros((4,), "f16", device=held(device, "subgroups")), groups=1)


def test_a_capability_that_the_device_lacks_is_refused(tmp_path):
    code = compiled(tmp_path, SIZED).read_bytes()
    geometry = np.array([2 << 16 | 17, 2], np.uint32).tobytes()
    with pytest.raises(LimitError, match="capability 2"):
        run(Shader(source=code[:20] + geometry + code[20:], language="spirv"), 1, add=0)


@pytest.mark.parametrize(
    ("language", "source", "message"),
    [
        (
            "glsl",
            "layout(binding = 0, r32f) uniform image2D i; void main() { imageStore(i, ivec2(0), vec4(0)); }",
            "image",
        ),
        (
            "glsl",
            "layout(binding = 0) buffer B { float x[]; } b[2]; void main() { b[1].x[0] = 1; }",
            "array of buffers",
        ),
        ("glsl", "layout(binding = 0) uniform U { vec4 table[65]; }; void main() {}", "1040 bytes"),
        (
            "glsl",
            "#extension GL_EXT_buffer_reference : require\nlayout(buffer_reference) buffer R { float x; };"
            "layout(push_constant) uniform P { R r; }; void main() { r.x = 1; }",
            "device addresses",
        ),
        (
            "wgsl",
            "@group(0) @binding(0) var t: texture_2d<f32>; @compute @workgroup_size(1) fn f() { _ = t; }",
            "texture",
        ),
        ("wgsl", "fn f() {}", "no compute entry point"),
        ("wgsl", "@compute @workgroup_size(1) fn f() {", "never closed"),
        ("hlsl", "", "glsl, spirv or wgsl"),
    ],
)
def test_what_cannot_be_bound_is_refused(language, source, message):
    with pytest.raises(sg.Error, match=message):
        Shader(source="#version 450\n" * (language == "glsl") + source, language=language)


@pytest.mark.parametrize(("kind", "shape", "message"), [(4, (10,), "whole number"), (3, (4, 3), "room of 4")])
def test_vectors_must_match_the_tensor(kind, shape, message):
    source = f"""@group(0) @binding(0) var<storage, read_write> y: array<vec{kind}f>;
        @compute @workgroup_size(1) fn main() {{ y[0].x = 1; }}"""
    with pytest.raises(ArgumentError, match=message):
        Shader(source=source, language="wgsl")(sg.zeros(shape, device="webgpu"), groups=1)


def test_wgsl_takes_conditions_macros_and_includes(tmp_path):
    (tmp_path / "step.wgsl").write_text("#pragma once\nconst STEP = BASE * 2;")
    (tmp_path / "a.wgsl").write_text("""#define BASE (SEED + 1) // nested
        #if defined(SEED) && SEED >= 2
        #include "step.wgsl"
        #include "step.wgsl"
        #elif !defined(SEED)
        #include "absent.wgsl"
        #else
        const STEP = -1;
        #endif
        @group(0) @binding(0) var<storage, read_write> y: array<i32>;
        @compute @workgroup_size(1) fn main() { y[0] = STEP; }""")
    assert [run(Shader(tmp_path / "a.wgsl", defines={"SEED": n}), 1, "i32") for n in (1, 2)] == [[-1], [6]]
    with pytest.raises(ShaderError, match=r"a\.wgsl:6(.|\n)*absent\.wgsl was not found"):
        Shader(tmp_path / "a.wgsl")


def test_floats_may_be_added_by_compare_and_exchange(either):
    shader = either(
        """#version 450
        layout(local_size_x = 4) in;
        layout(binding = 0) buffer Y { uint y[]; };
        void main() {
            uint was;
            do { was = atomicOr(y[0], 0); }
            while (atomicCompSwap(y[0], was, floatBitsToUint(uintBitsToFloat(was) + 0.5)) != was);
        }""",
        """@group(0) @binding(0) var<storage, read_write> y: array<atomic<u32>>;
        @compute @workgroup_size(4) fn main() {
            loop {
                let was = atomicLoad(&y[0]);
                let sum = bitcast<u32>(bitcast<f32>(was) + 0.5);
                if (atomicCompareExchangeWeak(&y[0], was, sum).exchanged) { break; }
            }
        }""",
    )
    assert run(shader, 1) == [2]
