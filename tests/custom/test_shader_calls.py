"""A user's own shader on tensors: views, grids, captures, safety and refusals."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.errors import ArgumentError, GradientError, LimitError, ShaderError
from shadegrad.custom import Op
from shadegrad.runtime.capture.tracing import trace

VALUES = np.arange(600, dtype=np.float32).reshape(6, 100)


def test_the_interface_is_read_from_the_code(scale, device):
    assert scale.buffers == {"x": "read", "y": "write"} and scale.members == {"n": "u32", "s": "f32"}
    assert (scale.workgroup_size, scale.backend) == ((64, 1, 1), device.backend)


@pytest.mark.parametrize(
    "key", [np.s_[:], np.s_[:1], np.s_[1], np.s_[1:3, 3:], np.s_[::-2, ::3], np.s_[2, 5]]
)
def test_views_are_read_and_written_in_row_major_order(scale, device, key):
    x, y, want = sg.tensor(VALUES, device=device), sg.tensor(-VALUES, device=device), -VALUES
    part = want[key].copy().reshape(-1)
    n = max(part.size - 2, 1)
    scale(x[key], y[key], groups=10, n=n, s=2)
    part[:n] = 2 * VALUES[key].reshape(-1)[:n]
    want[key] = part.reshape(want[key].shape)
    np.testing.assert_array_equal(y.numpy(), want)


def test_one_tensor_may_be_both_input_and_output(scale, device):
    x = sg.tensor(VALUES, device=device)
    scale(x.transpose(0, 1), x, groups=10, n=600, s=1)
    np.testing.assert_array_equal(x.numpy().ravel(), VALUES.T.ravel())


def test_two_outputs_may_share_a_tensor_but_no_element(either, device):
    both = either(
        """#version 450
        layout(local_size_x = 1) in;
        layout(binding = 0) buffer A { float a[]; }; layout(binding = 1) buffer B { float b[]; };
        void main() { a[0] = 1; b[0] += 2; }""",
        """@group(0) @binding(0) var<storage, read_write> a: array<f32>;
        @group(0) @binding(1) var<storage, read_write> b: array<f32>;
        @compute @workgroup_size(1) fn main() { (a[0]) = 1; let p = &b[0]; *p += 2; }""",
    )
    assert both.buffers == {"a": "write", "b": "update"}
    x = sg.zeros((8,), device=device)
    for a, b in (x, x), (x[:5], x[4:]), (x[::2], x[::-3]):
        with pytest.raises(ArgumentError, match="both written"):
            both(a, b, groups=1)
    both(x[:4], x[4:], groups=1)
    both(x[::2], x[::-2], groups=1)
    sg.capture(lambda: both(x[2:3], x[4:], groups=1))()
    assert x.tolist() == [1, 0, 1, 0, 4, 0, 0, 2]


def test_stores_out_of_range_harm_no_other_tensor(scale, device):
    x, parent = sg.ones((4096,), device=device), sg.zeros((3, 64), device=device)
    for row in 0, 1:
        scale(x, parent[row, :61], groups=64, n=4096, s=1)
    assert parent.numpy().sum(1).tolist() == [61, 61, 0]


def test_a_captured_output_shares_its_buffer_with_nothing_alive(scale, device):
    def step(x):
        # The large temporary leaves an arena with room for all the small ones.
        small = (x * 2).sum(0)[:64].clone()
        kept, y = small + 1, small * 0
        scale(x, y, groups=64, n=4096, s=3)
        return (kept * 1).clone() + y.sum() / 64

    x = sg.ones((64, 256), device=device)
    np.testing.assert_array_equal(sg.capture(step, x)(x).numpy(), np.full(64, 132))
    # Lavapipe drops stray stores, so only the layout shows what another driver could reach.
    executable = trace(step, x).executable
    (output,) = [command.windows[1] for command in executable.commands if command.shader.module]
    assert (output.offset, executable.allocations[output.slot].sizes) == (0, (output.size,))


def test_empty_buffers_can_be_bound(scale, device):
    parent = sg.ones((4,), device=device)
    scale(parent[:0], parent[2:2], groups=1, n=4, s=5)
    sg.capture(lambda: scale(parent[:0], parent[2:2], groups=1, n=4, s=5))()
    assert parent.numpy().tolist() == [1] * 4


def test_captures_keep_writes_in_their_order(scale, device):
    state = sg.zeros((6, 100), device=device)

    def step(x):
        y = x + 1
        before = y * 2
        scale(x, y, groups=10, n=300, s=5)
        scale(y, state, groups=10, n=600, s=1)
        return y * 2 - before

    plan = sg.capture(step, sg.tensor(VALUES, device=device))
    for values in VALUES, VALUES[::-1]:
        y = np.concatenate([5 * values[:3], values[3:] + 1])
        np.testing.assert_array_equal(plan(values).numpy(), 2 * y - 2 * (values + 1))
        np.testing.assert_array_equal(state.numpy(), y)


def test_an_op_can_dispatch_it(scale, device):
    class Twice(Op):
        name, cases, draw = "twice", None, None

        def plan(self, planner, x):
            y = planner.new(x.shape, x.dtype)
            planner.add(scale.dispatch(x, y, groups=(x.size + 63) // 64, n=x.size, s=2.0))
            planner.add(scale.dispatch(y, y, groups=(x.size + 63) // 64, n=x.size, s=2.0))
            return y

    x = sg.tensor(VALUES, device=device)
    with sg.profile() as profile:
        y = Twice().run({"x": x[:, 1:]})
    np.testing.assert_array_equal(y.numpy(), 4 * VALUES[:, 1:])
    assert ("twice", "scale", 2) in [(row.op, row.kernel, row.calls) for row in profile.rows]
    assert Twice().run({"x": x[:0]}).shape == (0, 100)


def test_the_tape_sees_a_write(scale, device):
    w, y = sg.tensor(VALUES, device=device, requires_grad=True), sg.ones((6, 100), device=device)
    loss = (w * y).sum()
    scale(VALUES, y, groups=10, n=600, s=2)
    with pytest.raises(GradientError, match="overwritten"):
        loss.backward()


def test_a_grid_has_three_axes_and_lengths_are_true(either, device):
    place = either(
        """#version 450
        layout(local_size_x = 2, local_size_y = 1, local_size_z = 2) in;
        layout(binding = 0) buffer Y { int y[]; };
        void main() { uvec3 g = gl_GlobalInvocationID; y[(g.z * 3 + g.y) * 2 + g.x] += y.length(); }""",
        """@group(0) @binding(0) var<storage, read_write> y: array<i32>;
        @compute @workgroup_size(2, 1, 2) fn main(@builtin(global_invocation_id) g: vec3u) {
            y[(g.z * 3 + g.y) * 2 + g.x] += i32(arrayLength(&y));
        }""",
    )
    y = sg.zeros((25,), "i32", device=device)
    for groups in 0, (1, 0), (1, 3, 2):
        place(y, groups=groups)
    sg.capture(lambda: place(y, groups=[1, 3, 2]))()
    assert y.numpy().tolist() == [50] * 24 + [0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": -1}, "negative"),
        ({"groups": 1.5}, "give an integer"),
        ({"groups": None}, "give an integer"),
        ({"groups": (1, 1, 1, 1)}, "one to three"),
        ({"groups": 2**32}, "X axis"),
        ({"groups": (1, 1, 2**32)}, "Z axis"),
        ({"n": -1}, "outside the range of u32"),
        ({"n": 2**32}, "outside the range of u32"),
        ({"n": 4.0}, "declares u32"),
        ({"s": 1e39}, "outside the range of f32"),
        ({"s": "2"}, "give a number"),
        ({"size": 4}, "no member size.*n: u32, s: f32"),
        ({"members": {"n": 4}}, "both as a keyword"),
    ],
)
def test_a_wrong_grid_or_member_runs_nothing(scale, device, change, message):
    y = sg.zeros((4,), device=device)
    with pytest.raises(sg.Error, match=f"^scale: .*{message}"):
        scale(VALUES, y, **{"groups": 1, "n": 4, "s": 1, **change})
    assert not y.numpy().any()


def test_wrong_buffers_are_refused(scale, device):
    x = sg.ones((4,), device=device)
    other = sg.ones((4,), device="webgpu" if device.backend == "vulkan" else "vulkan")
    for buffers, message in (
        ((x,), "got 1 buffers.*x, y"),
        ((x.astype("f16"), x), "x, is given f16.*declares f32"),
        ((x, x.astype("i32")), "y, is given i32"),
        ((x, np.ones(4, np.float32)), "y is given ndarray"),
        ((x, x[:1].broadcast_to((4,))), "broadcast"),
    ):
        with pytest.raises(sg.Error, match=message):
            scale(*buffers, groups=1, n=4, s=1)
    with pytest.raises(ArgumentError, match="no value was given for the member s"):
        scale(x, x, groups=1, n=4)
    with pytest.raises(ShaderError, match=f"SHADEGRAD_DEVICE={device.backend}"):
        scale(other, other, groups=1, n=4, s=1)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"invocations": 32}, "64 invocations"),
        ({"groups_yz": 2}, "3 workgroups on the Y axis"),
        ({"storage_buffers": 1}, "2 storage buffers"),
        ({"binding_bytes": 1024}, "x takes 2400 bytes"),
        ({"dispatch_bytes": 4096}, "4800 bytes at once"),
    ],
)
def test_a_profile_holds_it_to_its_limits(scale, device, held, limit, message):
    x, y = (sg.tensor(VALUES, device=small) for small in [held(device, **limit)] * 2)
    with pytest.raises(LimitError, match=message):
        scale(x, y, groups=(1, 3), n=4, s=1)


def test_indices_stay_inside_shared_and_local_arrays(either, device):
    wild = either(
        """#version 450
        layout(local_size_x = 2) in;
        layout(binding = 0) buffer Y { float y[]; };
        layout(push_constant) uniform P { int far; };
        shared float cache[2][64];
        void main() {
            int i = int(gl_LocalInvocationID.x); float own[100];
            own[i * far] = 2; cache[i][i * far] = 1; barrier();
            y[i] = cache[i][i * far] + own[i * far];
        }""",
        """@group(0) @binding(0) var<storage, read_write> y: array<f32>;
        @group(0) @binding(1) var<uniform> far: i32;
        var<workgroup> cache: array<array<f32, 64>, 2>;
        @compute @workgroup_size(2) fn main(@builtin(local_invocation_index) lane: u32) {
            let i = i32(lane); var own: array<f32, 100>;
            own[i * far] = 2; cache[i][i * far] = 1; workgroupBarrier();
            y[i] = cache[i][i * far] + own[i * far];
        }""",
    )
    for far in 63, 10**8, -(10**8):
        wild(y := sg.zeros((2,), device=device), groups=1, far=far)
        assert y.numpy().tolist() == [3, 3]
