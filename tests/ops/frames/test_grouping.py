"""The sort and each group's sum, through an op that returns all they make."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.ops.frames.grouping import add_group_sums, most_keys, sort_by_key
from shadegrad.runtime.op import Op
from shadegrad.testing.compare import nmse


class Group(Op):
    name = "group"
    cases = draw = None

    def plan(self, planner, keys, rows, count):
        groups = sort_by_key(planner, keys, count)
        sums = planner.new((count, rows.shape[1]))
        add_group_sums(planner, rows, groups, sums)
        return (*groups, sums)


GROUP = Group()


def group(device, keys, rows, count):
    inputs = {"keys": sg.tensor(keys, "i32", device), "rows": sg.tensor(rows, "f32", device)}
    return [each.numpy() for each in GROUP.run(inputs, count=count)]


def check(device, keys, count, cols=4):
    # Sums of small whole numbers are exact, so one row missed or taken twice shows.
    rows = np.random.default_rng(1).integers(1, 9, (len(keys), cols))
    order, bounds, sums = group(device, keys, rows, count)
    clamped = np.where((keys < 0) | (keys >= count), count, keys)
    np.testing.assert_array_equal(order, np.argsort(clamped, kind="stable"))
    np.testing.assert_array_equal(bounds, np.searchsorted(clamped[order], np.arange(count + 1)))
    expected = np.zeros((count + 1, cols))
    np.add.at(expected, clamped, rows)
    np.testing.assert_array_equal(sums, expected[:count])


@pytest.mark.parametrize("count", [0, 1, 3, 700])
@pytest.mark.parametrize("length", [0, 1, 32, 33, 128, 129, 256, 257, 2049, 20_000])
def test_against_numpy(device, length, count):
    check(device, np.random.default_rng(length).integers(-1, count + 1, length), count)


def test_the_ends_of_i32_go_last(device):
    check(device, np.array([2**31 - 1, 1, -(2**31), 0, 2, -1, 1]), 2)


@pytest.mark.parametrize(
    "sizes", [(64, 64, 128), (63, 1, 65, 127), (1, 126, 4096 * 2, 4095), (4096, 4097, 191)]
)
def test_groups_that_end_at_or_beside_a_block(sizes):
    keys = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    check(sg.device("vulkan"), keys, len(sizes))


def test_nan_stays_in_its_own_group():
    keys = np.arange(9000) % 3
    rows = np.where(keys == 1, np.nan, 1.0)[:, None].repeat(4, 1)
    np.testing.assert_array_equal(group(sg.device("vulkan"), keys, rows, 3)[2][:, 0], [3000, np.nan, 3000])


@pytest.mark.parametrize(
    "limit", [{"groups": 3}, {"binding_bytes": 40_000}, {"buffer_bytes": 40_000}], ids=str
)
def test_every_level_of_sums_may_be_cut(held, limit):
    keys = np.random.default_rng(0).choice([0, 150, 299, 300], 9000, p=[0.02, 0.95, 0.02, 0.01])
    check(held(sg.device("vulkan"), **limit), keys, 300, cols=100)


def test_more_keys_than_a_binding_holds_are_refused(held):
    device = held(sg.device("vulkan"), binding_bytes=4100)
    assert most_keys(device.limits) == 1024
    check(device, np.arange(1024) % 5, 5)
    with pytest.raises(sg.Error, match="has 1025 ids; the device sorts 1024"):
        check(device, np.arange(1025) % 5, 5)


@pytest.mark.heavy
def test_one_key_with_a_million_rows_does_not_drift():
    rows = np.full((1_000_000, 4), 0.1, np.float32)
    sums = group(sg.device("vulkan", limits="lavapipe-22"), np.ones(len(rows)), rows, 2)[2]
    assert nmse(sums, [[0] * 4, rows.sum(0, np.float64)]) <= 1e-11
