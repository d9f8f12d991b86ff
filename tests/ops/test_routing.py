import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input, integers, normal
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner
from shadegrad.testing.arguments import plan_case

INF, NAN = np.inf, np.nan


def test_special_values_get_distinct_ids(device):
    x = [[-INF] * 4, [NAN] * 4, [1, INF, -NAN, -INF], [-0.0, 0, -1, -0.0]]
    values, ids = sg.top_k(sg.tensor(x, device=device), 3)
    assert ids.numpy().tolist() == [[0, 1, 2], [0, 1, 2], [2, 1, 0], [0, 1, 3]]
    np.testing.assert_array_equal(values.numpy(), [[-INF] * 3, [NAN] * 3, [NAN, INF, 1], [0, 0, 0]])


@pytest.mark.parametrize("normalize", [True, False])
def test_hidden_experts_weigh_nothing_and_nan_spreads(device, normalize):
    logits = sg.tensor([[-INF] * 4, [-INF, -INF, -1e30, -INF], [0, NAN, 1, 2]], device=device)
    weights, ids = sg.route_experts(logits, 2, normalize=normalize)
    assert ids.numpy().tolist() == [[0, 1], [2, 0], [1, 3]]
    np.testing.assert_array_equal(weights.numpy(), [[0, 0], [1, 0], [NAN, NAN]])


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("top_k", Case(x=Input((1, 1028), fill=lambda _, shape: np.full(shape, -INF)), k=512)),
        ("top_k", Case(x=Input((1, 262144), fill=integers(0, 5000)), k=256)),
        ("route_experts", Case(logits=Input((2, 3100), fill=normal(3)), k=400, normalize=False)),
    ],
    ids=str,
)
def test_rows_of_several_chunks_with_a_gpus_tiles(op, case):
    result = runner.run("test", runner.Job(OPS[op], case, None), sg.device("vulkan", limits="nvidia"))
    assert result.status == "ok", result.reason


def test_cost():
    def stages(op, **arguments):
        return plan_case(OPS[op], Case(**arguments), PROFILES["webgpu-compat"], None).stages

    (routing,) = stages("route_experts", logits=Input((2, 2048, 512)), k=16, normalize=False)
    assert len(routing.launches) == 1
    small, large = (
        sum(stage.launches[0].groups for stage in stages("top_k", x=Input((n,)), k=256))
        for n in (2**15, 2**18)
    )
    assert large <= 8 * small


def test_k_of_zero():
    x = sg.ones((2, 4), requires_grad=True)
    values, ids = sg.top_k(x, 0)
    values.sum().backward()
    assert (ids.shape, x.grad.numpy().tolist()) == ((2, 0), [[0] * 4] * 2)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: sg.top_k(np.ones(4), 5), "top_k: k is 5; it must be from 0 to 4"),
        (lambda: sg.top_k(np.ones(999), 513), "from 0 to 512"),
        (lambda: sg.top_k(np.ones(()), 1), r"x has shape \(\)"),
        (lambda: sg.route_experts(np.ones(4, int), 1), "route_experts: logits is i32"),
    ],
)
def test_bad_argument(call, problem):
    with pytest.raises(sg.Error, match=problem):
        call()
