"""What attention promises beyond its values: skipping, sharing, the cache, and the same bits each run."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.core.planner import Target
from shadegrad.core.profiles import PROFILES
from shadegrad.ops.attention import reference
from shadegrad.ops.attention.backward import BACKWARD
from shadegrad.ops.attention.forward import ATTENTION
from shadegrad.testing.arguments import plan_for
from shadegrad.testing.compare import nmse

TOKENS = 200
INDEX = np.arange(TOKENS)
BAND = (INDEX[:, None] >= INDEX) & (INDEX[:, None] - 40 < INDEX)
DOCUMENTS = INDEX[:, None] // 75 == INDEX // 75
BOUNDS = np.stack([INDEX // 75 * 75, np.minimum(INDEX // 75 * 75 + 75, TOKENS)], -1)


def arrays(queries=TOKENS, keys=TOKENS, batch=1):
    rng = np.random.default_rng(0)
    shapes = [(batch, 2, queries, 32), (batch, 1, keys, 32), (batch, 1, keys, 32), (batch, 2, queries, 32)]
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def both_passes(device, q, k, v, grad, **options):
    q = sg.tensor(q, device=device)
    out, lse = sg.attention(q, k, v, return_lse=True, **options)
    return [
        each.numpy() for each in (out, lse, *sg.attention_backward(grad, q, k, v, out, lse, **options)[:3])
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window": 40},
        {"mask": BAND},
        {"mask": DOCUMENTS, "causal": True},
        {"bounds": BOUNDS},
    ],
    ids=["causal", "window", "band", "documents", "bounds"],
)
def test_skipping_changes_no_bit(device, held, options):
    skipping = both_passes(held(device), *arrays(), **options)
    for fast, thorough in zip(
        skipping, both_passes(held(device, "mask_skipping"), *arrays(), **options), strict=True
    ):
        assert_array_equal(fast, thorough)


@pytest.mark.parametrize("options", [{"window": 40}, {"mask": BAND}], ids=["window", "band"])
def test_hidden_tiles_are_never_visited(device, options):
    # A visited key multiplies its values by a weight of 0, which would spread the NaN.
    q, k, v, grad = arrays()
    v[:, :, 0], grad[:, :, -1] = np.nan, np.nan
    out, _, dq, dk, _ = both_passes(device, q, k, v, grad, **options)
    assert np.isfinite([out[:, :, 96:-1], dq[:, :, 96:-1]]).all()
    assert np.isfinite(dk[:, :, 96:128]).all()


def test_bounds_agree_with_the_mask_that_they_stand_for(device):
    by_mask = both_passes(device, *arrays(), mask=DOCUMENTS, causal=True)
    for got, expected in zip(
        both_passes(device, *arrays(), bounds=BOUNDS, causal=True), by_mask, strict=True
    ):
        assert nmse(got, expected) < 1e-12


def test_other_examples_are_never_visited(device):
    inputs = arrays()
    for each in inputs:
        each[:, :, [0, -1]] = np.nan
    # No tile that holds these tokens reaches into another example's first or last block.
    middle = BOUNDS.copy()
    middle[:64], middle[64:128], middle[128:] = (0, 64), (64, 128), (128, TOKENS)
    for result in both_passes(device, *inputs, bounds=middle):
        assert np.isfinite(result[:, :, 64:128]).all()


@pytest.mark.parametrize(
    ("token", "bad"),
    [(0, (-1, 75)), (199, (150, 201)), (199, (-(2**31), 2**31 - 1)), (199, (199, 200)), (199, (0, 0))],
)
def test_bounds_that_are_not_of_examples_are_errors(device, token, bad):
    q, k, v, grad = arrays()
    q, bounds = sg.tensor(q, device=device), BOUNDS.copy()
    bounds[token] = bad
    with pytest.raises(sg.OutOfRangeError, match=f"bounds is wrong at token ({token}|{token + 1});"):
        sg.attention(q, k, v, bounds=bounds, return_lse=True)[0].numpy()
    out, lse = sg.attention(q, k, v, return_lse=True)
    assert all(
        np.isfinite(each).all() for each in sg.attention_backward(grad, q, k, v, out, lse, bounds=bounds)[:3]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": BOUNDS, "mask": BAND}, "both bounds and mask"),
        ({"bounds": BOUNDS, "kv_length": 9}, "both bounds and kv_length"),
        ({"bounds": BOUNDS[:, :1]}, "bounds has shape"),
        ({"bounds": BOUNDS * 1.0}, "bounds is f32"),
    ],
)
def test_bounds_of_the_wrong_kind_are_refused(device, options, message):
    q, k, v, _ = arrays()
    with pytest.raises(sg.Error, match=message):
        sg.attention(sg.tensor(q, device=device), k, v, **options)


def test_calls_share_a_masks_classification_until_it_changes(device, monkeypatch):
    q, k, v, _ = arrays()
    mask = sg.tensor(BAND, device=device)
    queue, dispatched = device._connection.queue, []
    record = queue.record
    monkeypatch.setattr(
        queue, "record", lambda steps, *rest: (dispatched.extend(steps), record(steps, *rest))
    )

    def dispatches(expected_mask):
        dispatched.clear()
        assert (
            nmse(sg.attention(q, k, v, mask=mask).numpy(), reference.forward(q, k, v, mask=expected_mask)[0])
            < 1e-9
        )
        return len(dispatched)

    first = dispatches(BAND)
    assert dispatches(BAND) == 1 < first
    mask[100:].copy_(DOCUMENTS[100:])
    assert dispatches(np.concatenate([BAND[:100], DOCUMENTS[100:]])) == first


def test_the_backward_gives_the_same_bits_on_every_run(device):
    runs = [both_passes(device, *arrays(), causal=True) for _ in range(4)]
    assert len({b"".join(each.tobytes() for each in run) for run in runs}) == 1


@pytest.mark.parametrize(("k_type", "v_type"), [("f16", "bf16"), ("q8_0", "q4_0")])
def test_one_plan_serves_a_growing_cache_full_of_nan(device, k_type, v_type):
    q, k, v, _ = arrays(queries=40, keys=40, batch=2)
    nan = sg.tensor(np.full((2, 1, 300, 32), np.nan), device=device)
    keys, values = nan.astype(k_type), nan.astype(v_type)
    sg.write_cache(keys, k[:, :, :30], 0)
    sg.write_cache(values, v[:, :, :30], 0)
    positions, sinks, plans = sg.tensor([30, 11], device=device), np.array([0.5, 3.0]), set()
    for step in range(30, 40):
        new = slice(step, step + 1)
        sg.write_cache(keys, k[:, :, new], positions)
        sg.write_cache(values, v[:, :, new], positions)
        positions += 1
        out = sg.attention(q[:, :, new], keys, values, kv_length=positions, sinks=sinks).numpy()
        plans.add(len(device._plans))
        stored = keys.numpy().astype(np.float64), values.numpy().astype(np.float64)
        assert (
            nmse(
                out, reference.forward(q[:, :, new], *stored, kv_length=[step + 1, step - 18], sinks=sinks)[0]
            )
            < 1e-9
        )
    assert len(plans) == 1
    assert_array_equal(keys[0, :, :40], sg.tensor(k[0], k_type, device))


@pytest.mark.parametrize("bad", [-1, 9])
def test_lengths_and_positions_out_of_range_are_errors(device, bad):
    q, k, v, _ = arrays(queries=1, keys=8)
    cache, where = sg.tensor(k, device=device), sg.tensor([bad], device=device)
    with pytest.raises(sg.OutOfRangeError, match=f"kv_length holds {bad}"):
        sg.attention(q, cache, v, kv_length=where).numpy()
    with pytest.raises(sg.OutOfRangeError, match=f"position holds {bad}"):
        sg.write_cache(cache, v[:, :, :2], where).numpy()
    assert_array_equal(cache, k)


@pytest.mark.parametrize("profile", PROFILES)
def test_large_heads_can_be_planned_on_every_device(profile):
    limits = PROFILES[profile]
    for (dk, dv), queries in product([(257, 3), (20, 449), (576, 512), (576, 576)], (1, 70)):
        shapes = {"q": (1, 8, queries, dk), "k": (1, 1, 300, dk), "v": (1, 1, 300, dv)}
        inputs, out = {name: Input(shape) for name, shape in shapes.items()}, Input((1, 8, queries, dv))
        backward = Case(**inputs, grad=out, out=out, lse=Input((1, 8, queries)))
        for target in (Target(limits, "fast"), Target(limits, schedule="portable")):
            assert plan_for(ATTENTION, Case(**inputs), target).stages
            assert plan_for(BACKWARD, backward, target).stages


@pytest.mark.heavy
@pytest.mark.parametrize("profile", ["webgpu-compat", "apple-m"])
def test_values_that_are_part_of_large_keys_in_a_gpus_teams(profile):
    device, rng = sg.device("vulkan")._hold_to("test", PROFILES[profile]), np.random.default_rng(0)
    q, rows, grad = (rng.normal(size=shape) for shape in [(1, 2, 9, 576), (1, 1, 41, 576), (1, 2, 9, 512)])
    cache = sg.zeros((1, 1, 41, 576), "q8_0", device)
    sg.write_cache(cache, rows, 0)
    got, k = both_passes(device, q, cache, cache[..., :512], grad), cache.numpy().astype(np.float64)
    want = reference.forward(q, k, k[..., :512])
    want += reference.backward(grad, q, k, k[..., :512], want[0])[:3]
    assert max(map(nmse, got, want)) < 1e-9
    assert nmse(sg.attention(q[:, :, :1], cache, cache[..., :512]).numpy(), want[0][:, :, :1]) < 1e-9
