"""The fused loss with a low-rank term, as an adapter of the head gives it."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.registry import OPS
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.compare import nmse


@pytest.mark.parametrize(
    ("reduction", "wanted"),
    [("sum", (0, 1, 2)), ("sum", (1, 2)), ("none", (0, 1, 2)), ("none", (0, 1))],
    ids=str,
)
def test_gradients_over_several_chunks_of_a_quantised_head(monkeypatch, reduction, wanted):
    monkeypatch.setattr("shadegrad.ops.linear_cross_entropy_chunks._CHUNK_BYTES", 64_000)
    rng, device = np.random.default_rng(0), sg.device("vulkan")
    values = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in ((2, 51, 64), (2, 51, 4), (300, 4))]
    weight, target = sg.quantize(rng.normal(size=(300, 64)), "q4_0", device), rng.integers(0, 300, (2, 51))
    target[:, ::5] = -100
    grad = rng.normal(size=(2, 51) if reduction == "none" else ())
    x, low_x, low_weight = (each.astype(float) for each in values)
    d_x, _, *d_low_rank = OPS["linear_cross_entropy_backward"].reference(
        grad, x, weight.numpy(), target, low_x=low_x, low_weight=low_weight, reduction=reduction
    )
    runs = []
    for _ in range(2):
        leaves = [sg.tensor(x, device=device, requires_grad=at in wanted) for at, x in enumerate(values)]
        loss = sg.linear_cross_entropy(leaves[0], weight, target, low_rank=leaves[1:], reduction=reduction)
        loss.backward(grad)
        runs.append([leaves[at].grad.numpy() for at in wanted])
    for at, first, second in zip(wanted, *runs, strict=True):
        assert nmse(first, [d_x, *d_low_rank][at]) <= 1e-9 and first.tobytes() == second.tobytes()


def test_it_holds_no_logits():
    inputs = {
        "x": Input((512, 1152)),
        "weight": Input((262144, 1152), "q8_0"),
        "target": Input((512,), "i32"),
    }
    case = Case(**inputs, low_x=Input((512, 16)), low_weight=Input((262144, 16)), with_gradient=True)
    assert plan_case(OPS["linear_cross_entropy"], case, PROFILES["nvidia"], None).scratch_bytes < 100 << 20


@pytest.mark.parametrize(
    ("low_rank", "cause"),
    [
        (np.ones((2, 4)), "must be a pair"),
        ((np.ones((2, 4)), None), "needs both"),
        ((np.ones((2, 4)), np.ones((4, 12))), "low_weight has shape"),
        ((np.ones((2, 3)), np.ones((12, 4))), "low_x has shape"),
    ],
)
def test_a_term_that_does_not_fit_is_refused(low_rank, cause):
    with pytest.raises(sg.Error, match=cause):
        sg.linear_cross_entropy(np.ones((2, 8)), np.ones((12, 8)), np.array([0, 1]), low_rank=low_rank)
