"""What a capture moves into a matmul or a norm, and what it must leave alone."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input, normal
from shadegrad.core.dtypes import as_dtype
from shadegrad.core.profiles import PROFILES
from shadegrad.ops.fused.matmul import FUSED_MATMUL
from shadegrad.runtime.capture.tracing import trace
from shadegrad.runtime.device import planning_device
from shadegrad.runtime.executors.dry import dry_run
from shadegrad.runtime.tensor import empty
from shadegrad.testing import runner
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.compare import nmse

SHAPES = {"x": (2, 24, 64), "w": (64, 64), "a": (8, 64), "b": (64, 8), "c": (64,)}
FUSED = "fused_matmul"


def twice(x, w, **_):
    y = sg.linear(x, w)
    return y + y


def also_returned(x, w, **_):
    y = sg.linear(x, w)
    return y + x, y


def overwritten(x, w, **_):
    own = sg.tanh(x)
    y = sg.linear(own, w)
    own.copy_(x)
    return y + own


def by_heads(rows):
    return rows.reshape(2, 24, 4, 16).permute((2, 0, 1, 3))


PROGRAMS = {
    "permuted": (lambda x, w, **_: sg.tanh(by_heads(x @ w) * 0.1 + by_heads(x)), [FUSED, "tanh"]),
    "permuted adapter": (
        lambda x, w, a, b, **_: sg.tanh(by_heads(x @ w) + by_heads(x @ a.mT @ b.mT)) + by_heads(x),
        ["matmul", FUSED, "tanh", "add"],
    ),
    "permuted result": (lambda x, w, **_: by_heads(x @ w) + by_heads(x), ["matmul", "add"]),
    "scaled residual": (lambda x, w, c, **_: x + 0.5 * sg.linear(x, w, c), [FUSED]),
    "broadcast residual": (lambda x, w, c, **_: x @ w + c, [FUSED]),
    "scaled sum": (lambda x, w, **_: (sg.linear(x, w) + x) * 2, [FUSED, "mul"]),
    "two residuals": (lambda x, w, c, **_: sg.linear(x, w) + x + c, [FUSED, "add"]),
    "heads": (lambda x, w, **_: sg.linear(x, w).reshape(48, 4, 16) + x.reshape(48, 4, 16), [FUSED]),
    "adapter": (
        lambda x, w, a, b, **_: x + (sg.linear(x, w) + sg.linear(sg.linear(x, a), b) * 3),
        ["linear", FUSED],
    ),
    "adapter first": (lambda x, w, a, b, **_: x + x @ a.mT @ b.mT + x @ w, ["matmul", FUSED]),
    "transposed": (lambda w, **_: (w @ w).mT + w, ["matmul", "add"]),
    "slice": (lambda x, w, **_: sg.linear(x, w)[1] + x[0], ["linear", "add"]),
    "broadcast matmul": (lambda x, w, **_: sg.linear(x[0], w) + x, ["linear", "add"]),
    "batch of weights": (lambda x, **_: (x @ x.mT) * 2, ["matmul", "mul"]),
    "twice": (twice, ["linear", "add"]),
    "also returned": (also_returned, ["linear", "add"]),
    "overwritten": (overwritten, ["tanh", "linear", "copy", "add"]),
    "norm": (lambda x, c, **_: x + sg.rms_norm(x, c), ["rms_norm_add"]),
}


def traced(program, shapes, limits=PROFILES["nvidia"], precision="exact"):
    with dry_run(), sg.precision(precision):
        device = planning_device(limits)
        tensors = {name: empty(device, shape, as_dtype("f32")) for name, shape in shapes.items()}
        return trace(lambda *given: program(**dict(zip(shapes, given, strict=True))), *tensors.values())


def ops(found):
    return [call.op.name for call in found.graph.calls]


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_calls_that_are_left(name):
    program, expected = PROGRAMS[name]
    assert ops(traced(program, SHAPES)) == expected


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.heavy] * (name != "adapter")) for name in PROGRAMS]
)
def test_a_capture_gives_what_eager_calls_do(name):
    rng, device, (program, _) = np.random.default_rng(0), sg.device("vulkan"), PROGRAMS[name]
    tensors = {key: sg.tensor(rng.normal(size=shape), "f32", device) for key, shape in SHAPES.items()}
    plan = sg.capture(lambda x: program(**tensors | {"x": x}), tensors["x"])
    got, want = (np.asarray(each) for each in (plan(tensors["x"]), program(**tensors)))
    assert nmse(got, want) < 1e-12


def test_a_matmul_does_not_hold_a_large_input_across_other_work():
    def program(x, w):
        narrow = sg.linear(sg.tanh(x), w)
        return narrow + sg.exp(x)[:, :64]

    shapes = {"x": (512, 4096), "w": (64, 4096)}
    fused, plain = (traced(program, shapes, PROFILES["nvidia"].without(*off)) for off in ((), ("fusion",)))
    assert ops(fused) == ops(plain)


LARGE = {"x": (512, 1024), "w": (1024, 1024), "v": (1024, 1024)}


def test_matmuls_share_one_rounding_which_the_norm_before_them_does():
    def program(x, w, v):
        normalised = sg.rms_norm(x)
        return sg.linear(sg.swiglu(sg.linear(normalised, w), sg.linear(normalised, v)), w)

    assert ops(traced(program, LARGE, precision="fast")) == [
        "rms_norm_halves",
        FUSED,
        FUSED,
        "gated_halves",
        FUSED,
    ]
    assert ops(traced(program, LARGE)) == ["rms_norm", "linear", "linear", "swiglu", "linear"]


def test_an_exact_matmul_never_reads_the_rounded_copy():
    def program(x, w, v):
        normalised = sg.rms_norm(x)
        with sg.precision("exact"):
            thin = sg.linear(normalised, v[:16])
        return thin, sg.linear(normalised, w)

    assert ops(traced(program, LARGE, precision="fast")) == ["rms_norm", "linear", "to_halves", FUSED]


def test_a_changed_input_is_rounded_again():
    def program(x, w, v):
        first = sg.linear(x, w)
        x.copy_(first)
        return sg.linear(x, v)

    assert ops(traced(program, LARGE, precision="fast")) == ["linear", "copy", "linear"]


def test_a_quantised_left_operand_is_left_to_its_matmul():
    def program(w, **_):
        return empty(w.device, (512, 1024), as_dtype("q8_0")) @ w

    assert ops(traced(program, LARGE, precision="fast")) == ["matmul"]


@pytest.mark.heavy
@pytest.mark.needs("matrices")
def test_tensor_cores_add_each_term_once_where_inner_is_split_and_cut(held):
    case = Case(
        left=Input((16, 4096)),
        right=Input((4096, 40), "f16", layout="transposed"),
        bias=Input((40,), fill=normal(60)),
        residual=Input((16, 40), fill=normal(60)),
        low_left=Input((16, 5), fill=normal(30)),
        low_right=Input((5, 40)),
        scale=0.5,
    )
    device = held(sg.device("vulkan"), work=3_000_000)
    launches = plan_case(FUSED_MATMUL, case, device.limits, "matrix").stages[1].launches
    assert len(launches) > 2
    result = runner.run("test", runner.Job(FUSED_MATMUL, case, "matrix"), device)
    assert result.status == "ok", result.reason


def test_an_exact_update_does_not_join_a_fast_matmul():
    def program(x, w, t):
        with sg.precision("exact"):
            update = sg.linear(t, empty(w.device, (1024, 16), as_dtype("f16")))
        return sg.linear(x, w) + update

    found = traced(program, {"x": (24, 1024), "w": (1024, 1024), "t": (24, 16)}, precision="fast")
    templates = [stage.kernel.template for call in found.graph.calls for stage in call.plan.stages]
    assert "matmul/matrix.wgsl.j2" not in templates


def test_a_matmul_that_is_forced_off_tensor_cores_never_reads_the_rounded_copy():
    def program(x, w, v):
        normalised = sg.rms_norm(x)
        with sg.schedule("portable"):
            thin = sg.linear(normalised, v[:16])
        return thin, sg.linear(normalised, w)

    assert ops(traced(program, LARGE, precision="fast")) == ["rms_norm", "linear", "to_halves", FUSED]


@pytest.mark.parametrize(("size", "factor"), [(1e20, 1e-19), (1e-30, 1e20)])
@pytest.mark.parametrize("adapted", [False, True])
def test_scales_stay_apart_where_their_product_is_not_a_normal_f32(size, factor, adapted):
    device = sg.device("vulkan")
    t, b = (
        sg.tensor(np.full(shape, each), "f32", device) for shape, each in (((1, 4), size), ((4, 4), 0.25))
    )
    x, w = sg.zeros((1, 64), device=device), sg.zeros((4, 64), device=device)

    def program():
        update = sg.linear(t, b) * factor
        return (sg.linear(x, w) + update if adapted else update) * factor

    np.testing.assert_allclose(sg.capture(program)().numpy(), size * factor * factor, rtol=1e-6)
