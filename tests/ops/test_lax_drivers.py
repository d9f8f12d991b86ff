"""Results on a driver that treats subnormals and infinities as freely as Vulkan and WebGPU allow."""

import pytest

LAX_DRIVER = """
    import gguf
    from shadegrad.core.dtypes import as_dtype
    from shadegrad.runtime.execution import connection
    from shadegrad.runtime.host import scale_fields

    LIBERTIES = '''
        vec2 flushed(vec2 x) { return mix(x, vec2(0.0), lessThan(abs(x), vec2(6.1e-5))); }
        vec4 lax(vec4 x) { return mix(exp(x), vec4(1.0), equal(floatBitsToUint(x), uvec4(0xff800000u))); }
        float lax(float x) { return lax(vec4(x)).x; }
        #define unpackHalf2x16(word) flushed(unpackHalf2x16(word))
        #define exp lax
        #define less4'''
    compile_glsl = connection.compile_glsl
    connection.compile_glsl = lambda text: compile_glsl(text.replace("#define less4", LIBERTIES))
    rng = np.random.default_rng(0)
    close = np.testing.assert_allclose

    def softmax(z):
        weights = np.exp(z.astype(float))
        return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
"""


@pytest.fixture
def lax(python):
    def run(script):
        done = python(LAX_DRIVER + script, SHADEGRAD_DEVICE="vulkan")
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_subnormal_scales_decode_exactly(lax):
    lax("""
    for dtype in map(as_dtype, ["q8_0", "q5_1", "q4_k", "iq4_xs", "q6_k"]):
        data = rng.integers(0, 256, (4, dtype.nbytes(256)), np.uint8)
        for scales in scale_fields(data, dtype):
            scales[:] = rng.integers(-1023, 1024, scales.shape) * 2.0**-24
        want = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[dtype.upper()])
        weight = sg.from_blocks(data, dtype)
        np.testing.assert_array_equal(weight.astype("f32").numpy(), want)
    close(sg.linear(np.ones(256, np.float32), weight).numpy(), want.sum(1), rtol=1e-4)
    """)


def test_every_f16_value_is_exact_once_the_checks_have_found_the_flushing(lax, monkeypatch):
    monkeypatch.setenv("SHADEGRAD_CHECKS", "1")
    done = lax("""
    from shadegrad.runtime.vetting import CHECKS
    CHECKS[:] = [check for check in CHECKS if check.name == "subnormal f16 values"]
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(sg.tensor(values).astype("f32").numpy(), values.astype(np.float32))
    """)
    assert "f16_unpacking" in done.stderr


def test_hiding_needs_no_arithmetic_on_infinities(lax):
    lax("""
    q, k, v, grad = rng.normal(size=(4, 1, 2, 20, 8)).astype(np.float32)
    mask = np.where(rng.random((20, 20)) < 0.5, -np.inf, 0).astype(np.float32)
    mask[3] = -np.inf
    options = dict(mask=mask, causal=True, sinks=np.full(2, -np.inf, np.float32))
    weights = softmax(q @ k.swapaxes(2, 3) / 8**0.5 + mask + np.triu(np.full((20, 20), -np.inf), 1))
    out, lse = sg.attention(q, k, v, return_lse=True, **options)
    close(out.numpy(), weights @ v, atol=1e-5)
    dv = sg.attention_backward(grad, q, k, v, out, lse, **options)[2]
    close(dv.numpy(), weights.swapaxes(2, 3) @ grad, atol=1e-5)

    x = rng.normal(size=(20, 19)).astype(np.float32)
    mask = mask[:, :19].copy()
    close(sg.softmax(x, mask=mask).numpy(), softmax(x + mask), atol=1e-6)
    close(sg.softmax(x + mask).numpy(), softmax(x + mask), atol=1e-6)
    mask[:, 0] = 0
    targets, first = np.zeros(20, np.int32), np.eye(19)[0]
    close(sg.cross_entropy(x + mask, targets).item(), -np.log(softmax(x + mask)[:, 0]).mean(), rtol=1e-5)
    close(sg.cross_entropy_backward(20.0, x + mask, targets).numpy(), softmax(x + mask) - first, atol=1e-6)
    drawn = sg.sample(x + mask, np.full(20, 0.999, np.float32)).numpy()
    assert (mask[np.arange(20), drawn] == 0).all()
    """)
