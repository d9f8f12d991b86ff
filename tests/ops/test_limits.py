"""Ops split by each kind of limit, for real."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.ops.embedding import ids_input
from shadegrad.ops.scores import mask_input
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.compare import nmse

Q, KV = Input((1, 4, 70, 32)), Input((1, 2, 1100, 32), "f16")
ATTENTION = {"q": Q, "k": KV, "v": KV, "sinks": Input((4,)), "mask": mask_input((70, 1100), "bool", "blocks")}
CASES = {
    "softmax": Case(x=Input((3, 9, 30000)), sinks=Input((3,))),
    "cross_entropy_backward": Case(grad=1.0, logits=Input((21, 30000)), target=ids_input((21,), 30000)),
    "out_prod": Case(a=Input((3000, 160), "q4_0"), b=Input((3000, 132))),
    "attention": Case(**ATTENTION, window=900, return_lse=True),
    "attention_backward": Case(grad=Q, **ATTENTION, out=Q, lse=Input(Q.shape[:3]), window=900),
}
LOOKUPS = {
    "embedding": Case(ids=ids_input((3, 70), 200), weight=Input((200, 256), "f16")),
    "add_id": Case(x=Input((60, 4, 256)), bias=Input((50, 256)), ids=ids_input((60, 4), 50)),
    "embedding_backward": Case(grad=Input((3, 100, 256)), ids=ids_input((3, 100), 2), entries=70),
}
LIMITS = {
    "groups": 3,
    "binding_bytes": 40_000,
    "buffer_bytes": 50_000,
    "dispatch_bytes": 90_000,
    "loop_steps": 200,
    "work": 1_000_000,
}


# A lookup's loops are short whatever its size.
@pytest.mark.parametrize(
    ("op", "limit"),
    [(op, limit) for op in CASES | LOOKUPS for limit in LIMITS if op in CASES or limit != "loop_steps"],
)
def test_split(held, op, limit):
    device, case = held(sg.device("vulkan"), **{limit: LIMITS[limit]}), (CASES | LOOKUPS)[op]
    assert any(len(stage.launches) > 1 for stage in plan_case(OPS[op], case, device.limits, None).stages)
    result = runner.run("test", runner.Job(OPS[op], case, None), device)
    assert result.status == "ok", result.reason


@pytest.mark.heavy
def test_a_600_mb_weight_under_a_128_mib_range(device):
    rng = np.random.default_rng(0)
    rows, cols = 138_000, 4096
    stretch = sg.quantize(rng.normal(size=(1000, cols)), "q8_0", device)
    weight = sg.from_blocks(
        np.tile(stretch.blocks(), (rows // 1000, 1)), "q8_0", sg.device(device, limits="webgpu-default")
    )
    x, grad = rng.normal(size=cols).astype(np.float32), rng.normal(size=(rows, 1)).astype(np.float32)
    values = stretch.numpy().astype(np.float64)
    assert nmse(sg.linear(x, weight).numpy(), np.tile(values @ x, rows // 1000)) <= 1e-9
    assert (
        nmse(sg.out_prod(weight, grad).numpy()[0], grad.reshape(-1, 1000).sum(0, np.float64) @ values) <= 1e-9
    )
