"""Exported plans in headless Chromium give what they give on the device. One browser runs them all."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from chromium import run_page

import shadegrad as sg
from shadegrad.core.dtypes import as_dtype
from shadegrad.custom import Op, Shader
from shadegrad.ops.copy import add_copy
from shadegrad.testing.arguments import random_blocks
from shadegrad.testing.compare import nmse

pytestmark = pytest.mark.heavy

KINDS = {"i": "Int32Array", "b": "Uint8Array"}
SCENARIOS = {}
"""Each takes a device, and gives a plan and the inputs of each of its runs."""


def scenario(make):
    SCENARIOS[make.__name__] = make
    return make


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


@scenario
def state(device):
    total = sg.zeros((3,), device=device)

    def add(x):
        total.copy_(total + x)
        return total

    plan = sg.capture(add, sg.zeros((3,), device=device))
    plan(np.array([10.0, 20, 30]))
    return plan, [[normal(3, seed=seed)] for seed in range(4)]


@scenario
def types(device):
    edges = [
        0,
        -0.0,
        1e-8,
        2**-25,
        3 * 2**-25,
        6.1e-5,
        1 + 2**-11,
        1 + 3 * 2**-11,
        65519,
        65520,
        np.inf,
        np.nan,
    ]
    values = np.array([*edges, 1 + 2**-8, 1 + 3 * 2**-8, -3.4e38, *normal(20)], np.float32)
    examples = [sg.zeros(values.shape, dtype, device) for dtype in ("f16", "bf16", "i32", "bool")]

    def function(half, bfloat, whole, flags):
        return (
            half.clone(),
            bfloat.clone(),
            half[1::2],
            whole + 1,
            flags[3:],
            whole > 0,
            sg.where(flags, whole, 0),
        )

    return sg.capture(function, *examples), [[values, values, np.arange(35) - 2**24 - 9, values > 0]]


@scenario
def shapes(device):
    table, unused = sg.tensor(normal(4, 6), device=device), sg.tensor(normal(5), device=device)
    blocks = sg.quantize(normal(2, 64), "q8_0", device=device)

    def function(x, scalar, nothing, empty):
        y = x * scalar
        views = y.mT, y[::-1, 1::2], y[2, 3], table[1:3].mT, unused, x, blocks[1]
        return {
            "views": views,
            "empty": [empty + 1, y[:0]],
            "plain": (None, 3, "text", 0.5),
            "sum": sg.sum(y),
        }

    inputs = [normal(4, 6), np.float32(2.5), None, np.zeros((0, 3), np.float32)]
    return sg.capture(function, table, *inputs[1:]), [inputs]


@scenario
def index_out_of_range(device):
    table = sg.tensor(normal(5, 8), device=device)
    plan = sg.capture(lambda ids: sg.embedding(ids, table), sg.zeros((2,), "i32", device))
    return plan, [[np.array(ids)] for ids in ([0, 4], [1, 7], [2, 3], [-9, 0])]


@scenario
def attention_with_a_cache(device):
    keys, values = (sg.zeros((1, 2, 40, 32), "f16", device) for _ in "kv")
    length = sg.zeros((1,), "i32", device)

    def step(q, k, v):
        sg.write_cache(keys, k, length)
        sg.write_cache(values, v, length)
        length.copy_(length + 9)
        return sg.attention(q, keys, values, causal=True, kv_length=length)

    runs = [[normal(1, h, 9, 32, seed=3 * run + i) for i, h in enumerate((4, 2, 2))] for run in range(3)]
    return sg.capture(step, *(sg.tensor(each, device=device) for each in runs[0])), runs


@scenario
def training(device):
    weights = [sg.tensor(normal(*n) / 4, device=device, requires_grad=True) for n in ((16, 12), (5, 16))]
    optimiser = sg.optim.AdamW(weights, lr=0.05)

    def step(x, target):
        loss = sg.cross_entropy(sg.linear(sg.tanh(sg.linear(x, weights[0])), weights[1]), target)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss, weights[0]

    batch = [normal(10, 12), np.arange(10) % 5]
    plan = sg.capture(step, *(sg.tensor(each, device=device) for each in batch))
    plan(*batch)
    return plan, [batch] * 6


@scenario
def inlined_plan(device):
    weight = sg.quantize(normal(48, 64), "q4_0", device=device)
    inner = sg.capture(lambda x: sg.linear(x, weight) * normal(48), sg.zeros((3, 64), device=device))
    plan = sg.capture(lambda x: inner(x) * 1 + inner(x + 1), sg.zeros((3, 64), device=device))
    return plan, [[normal(3, 64)], [normal(3, 64, seed=1)]]


@scenario
def lookup_grids(device):
    rng = np.random.default_rng(0)
    table, weight = (
        sg.from_blocks(random_blocks(48, as_dtype(each), rng).reshape(48, -1), each, device)
        for each in ("iq4_xs", "iq1_s")
    )
    ids = sg.zeros((2,), "i32", device)
    return sg.capture(lambda ids: sg.linear(sg.embedding(ids, table), weight), ids), [[np.array([3, 47])]]


@scenario
def table_past_a_buffer(device):
    rows = (260 << 20) // 4000
    table = sg.zeros((rows, 1000), device=device)
    chosen = np.array([0, 33000, 34000, 67071, 67072, 67073, rows - 1])
    for row in chosen.tolist():
        table[row].copy_(normal(1000, seed=row))
    ids = sg.tensor(chosen, device=device)
    return sg.capture(lambda ids: (sg.embedding(ids, table), table[67070:67074, :3]), ids), [[chosen]]


@scenario
def no_kernels(device):
    return sg.capture(lambda x: x.mT, sg.zeros((2, 3), device=device)), [[normal(2, 3)]]


@scenario
def dropout(device):
    sg.seed(7)
    plan = sg.capture(lambda x: sg.dropout(x, 0.5), sg.zeros((70,), device=device))
    plan(normal(70))
    return plan, [[normal(70)]] * 3


OWN_SHADER = """
struct Sizes { shape: vec3<u32>, gain: f32 }
@group(1) @binding(4) var<uniform> sizes: Sizes;
@group(0) @binding(7) var<uniform> shift: f32;
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read> unused: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(2, 2, 2) fn add(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = (id.z * sizes.shape.y + id.y) * sizes.shape.x + id.x;
    if (all(id < sizes.shape)) { y[at] += x[at] * sizes.gain + shift; }
}"""


@scenario
def own_shader(_):
    add, y = Shader(source=OWN_SHADER, language="wgsl"), sg.ones((3, 5, 7), device="webgpu")

    def function(x):
        add(x, x, y, groups=(4, 3, 2), shape=(7, 5, 3), gain=2.0, shift=0.5)
        return y

    return sg.capture(function, y), [[normal(3, 5, 7)]] * 2


class Restless(Op):
    """Its result is laid out differently under a browser's limits."""

    name = "restless"

    def plan(self, planner, x):
        flipped = planner.limits.invocations == 256
        y = planner.new(x.shape[::-1]).transpose(0, 1) if flipped else planner.new(x.shape)
        add_copy(planner, x, y)
        return y


@scenario
def layout_that_depends_on_limits(device):
    plan = sg.capture(lambda x: Restless().run({"x": x}).reshape(-1)[1:], sg.zeros((2, 3), device=device))
    return plan, [[normal(2, 3)]]


def leaves(tree):
    if isinstance(tree, dict | tuple | list):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(item)]
    return [tree]


def as_json(array):
    if array is None:
        return None
    kind, values = KINDS.get(array.dtype.kind, "Float32Array"), np.ravel(array).astype(float).tolist()
    return {"kind": kind, "values": [json.dumps(each) for each in values]}


def on_device(plan, inputs, ports):
    halves = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
    with np.errstate(over="ignore"):
        given = [
            x.astype(halves[p["dtype"]]) if p.get("dtype") in halves else x
            for x, p in zip(inputs, ports, strict=True)
        ]
    try:
        return [each.numpy() if isinstance(each, sg.Tensor) else each for each in leaves(plan(*given))]
    except sg.OutOfRangeError as error:
        return f"RangeError: shadegrad: {error}"


def spoil(root):
    """Copies of an export, each with something wrong."""

    def copy(name, pattern):
        return next(shutil.copytree(root / "state", root / name).glob(pattern))

    def edit(name, change):
        manifest = json.loads((path := copy(name, "manifest.json")).read_text())
        path.write_text(json.dumps(manifest | change(manifest)))

    edit("newer", lambda _: {"version": 2})
    edit("large", lambda old: {"limits": old["limits"] | {"maxStorageBuffersPerShaderStage": 9}})
    copy("cut", "*.bin").write_bytes(b"\0" * 8)
    copy("no_shader", "*.wgsl").unlink()
    copy("bad_shader", "*.wgsl").write_text("fn main( {")


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    root, job, expected = tmp_path_factory.mktemp("exports"), {}, {}
    for name, make in SCENARIOS.items():
        plan, runs = make(sg.device("vulkan"))
        plan.export(root / name)
        ports = json.loads((root / name / "manifest.json").read_text())["inputs"]
        job[name] = [[as_json(each) for each in inputs] for inputs in runs]
        expected[name] = [on_device(plan, inputs, ports) for inputs in runs]
    spoil(root)
    return run_page(root, "exports.html", job) | {"expected": expected}


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_browser_gives_the_values_of_the_device(outcome, name):
    played = outcome["played"][name]
    assert isinstance(played, list), played
    for results, expected in zip(played, outcome["expected"][name], strict=True):
        if isinstance(expected, str) or isinstance(results, str):
            assert results == expected
            continue
        for got, want in zip(results, expected, strict=True):
            if not isinstance(want, np.ndarray):
                assert got == want
                continue
            assert got["kind"] == KINDS.get(want.dtype.kind, "Float32Array")
            values, want = np.array(got["values"], float).reshape(want.shape), want.astype(float)
            if name == "types" or not want.size:
                np.testing.assert_array_equal(values, want)
                np.testing.assert_array_equal(np.signbit(values[want == 0]), np.signbit(want[want == 0]))
            else:
                assert nmse(values, want) < 1e-7


def test_the_browser_trains(outcome):
    losses = [float(loss["values"][0]) for loss, _ in outcome["played"]["training"]]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("misuse", "words"),
    {
        "count": "TypeError: shadegrad: run got 0 inputs; the plan takes 1",
        "length": "is f32 of shape [3]; give 3 values, not 4",
        "type": "give Float32Array, not Int32Array",
        "array": "give Float32Array, not Array",
        "destroyed": "has been destroyed",
        "lostInRun": "device was lost",
        "lost": "device was lost",
        "lostAtLoad": "device was lost",
        "aborted": "AbortError",
        "noDevice": "no GPUDevice",
        "absent": "absent/manifest.json: HTTP status 404",
        "large": "maxStorageBuffersPerShaderStage of 9 (it has 8)",
        "raised": "loaded",
        "cut": ".bin is shorter than its 12 bytes",
        "newer": "version 2",
        "no_shader": ".wgsl: HTTP status 404",
        "bad_shader": "compiling ",
    }.items(),
)
def test_misuse_is_named(outcome, misuse, words):
    assert words in outcome["misused"][misuse]


def test_a_refused_run_leaves_the_state_alone(outcome):
    assert outcome["misused"]["afterwards"] == [{"kind": "Float32Array", "values": ["11", "22", "33"]}]


def test_loading_reports_its_progress(outcome):
    assert outcome["misused"]["progress"] == {"loaded": 12, "total": 12}
