import itertools

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input, normal
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner
from shadegrad.testing.arguments import plan_case


def test_every_set_of_axes():
    values = np.random.default_rng(0).integers(-9, 9, (3, 4, 1, 8)).astype(np.float32)
    x, values = sg.tensor(values).transpose(0, 1), values.swapaxes(0, 1)
    for count in range(5):
        for axes in itertools.combinations(range(4), count):
            np.testing.assert_array_equal(sg.sum(x, list(axes)).numpy(), values.sum(axes), strict=True)


def test_a_broadcast_and_nothing():
    assert sg.sum(sg.tensor([1.0, 2, 3, 4]).broadcast_to(5, 4), 0).numpy().tolist() == [5, 10, 15, 20]
    assert sg.sum(np.ones((0, 4)), 0).numpy().tolist() == [0] * 4
    assert sg.sum(np.ones((0, 4)), 1).shape == (0,)
    assert sg.mean(np.float32(3)).item() == 3


@pytest.mark.parametrize(("shape", "axis"), [((4096, 2048), 0), ((8, 512, 2048), (0, 1))])
@pytest.mark.parametrize("profile", ["nvidia", "webgpu-compat"])
def test_a_bias_gradient_reads_along_memory_and_fills_a_gpu(shape, axis, profile):
    first = plan_case(OPS["sum"], Case(x=Input(shape), axis=axis), PROFILES[profile], None).stages[0]
    assert first.shader.bindings[0].wide and first.launches[0].groups >= PROFILES[profile].busy_groups


@pytest.mark.parametrize("op", ["mean", "argmax"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_reduced_axis_cut_between_launches(held, op, axis):
    device = held(sg.device("vulkan"), binding_bytes=40_000)
    case = Case(x=Input((12000, 32) if axis == 0 else (3, 30000), fill=normal(1, 1)), axis=axis)
    assert len(plan_case(OPS[op], case, device.limits, None).stages[0].launches) > 1
    result = runner.run("test", runner.Job(OPS[op], case, None), device)
    assert result.status == "ok", result.reason


def test_argmax_of_special_values(device):
    inf, nan = np.inf, np.nan
    x = np.array([[-inf] * 4, [inf, -nan, nan, 0], [-0.0, 0, -1, 0], [-1e-45, 0, 1e-45, 0]], np.float32)
    assert sg.argmax(sg.tensor(x, device=device), -1).numpy().tolist() == [0, 1, 0, 2]


def test_indices_and_counts_that_f32_cannot_hold():
    flags = sg.ones(2**24 + 4, "bool")
    assert flags[:-1].sum().item() == 2**24 + 3
    flags[:-3].zero_()
    assert flags.argmax().item() == 2**24 + 1


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda x: sg.sum(x, 2), "sum: axis is 2"),
        (lambda x: sg.sum(x, (0, -2)), "name each axis once"),
        (lambda x: sg.mean(x, 0, "yes"), "mean: keepdims is 'yes'"),
        (lambda x: sg.argmax(x, (0, 1)), r"argmax: axis is \(0, 1\); give an integer"),
        (lambda x: sg.argmax(x[:, :0], 1), "an empty axis has no maximum"),
    ],
)
def test_bad_argument(call, problem):
    with pytest.raises(sg.Error, match=problem):
        call(np.ones((2, 3)))
