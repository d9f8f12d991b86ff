"""An op may change several views of one tensor, such as keys and values that lie in one cache."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.custom import Op
from shadegrad.ops.copy import add_copy

NEW = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


class StoreBoth(Op):
    name = "store_both"

    def plan(self, planner, keys, values, new):
        add_copy(planner, new, keys)
        add_copy(planner, new, values)
        return keys, values


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_no_write_is_lost(device, axis):
    want = np.stack([NEW, NEW + 1], axis)
    cache = sg.zeros(want.shape, device=device)
    keys, values = (cache[(slice(None),) * axis + (index,)] for index in (0, 1))
    _, stored = StoreBoth()(keys, values, NEW)
    stored += 1
    np.testing.assert_array_equal(cache.numpy(), want)


def test_views_that_overlap_are_refused_and_left_alone(device):
    cache = sg.zeros((3, 3), device=device)
    with pytest.raises(sg.Error, match="keys and values are both written, and overlap"):
        StoreBoth()(cache[:2], cache[1:], NEW)
    assert not cache.numpy().any()
