import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import shadegrad as sg
from shadegrad.core.dtypes import BF16, BOOL, F16, F32, I32, Q4_0, Q8_0, as_dtype, promote
from shadegrad.core.profiles import PROFILES
from shadegrad.core.view import View, buffer_sizes, dense_strides, fresh_view, merge_axes

SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)


def addresses(view):
    grid = np.indices(view.shape)
    return view.offset + sum(
        (index * s for index, s in zip(grid, view.strides, strict=True)), np.zeros(view.shape)
    )


@st.composite
def views(draw):
    shape = draw(SHAPES)
    order = draw(st.permutations(range(len(shape))))
    array = np.arange(math.prod(shape)).reshape(shape).transpose(order)
    key = draw(hnp.basic_indices(array.shape, allow_newaxis=True))
    return View(F32, shape, dense_strides(shape)).permute(order).index(key), np.asarray(array[key])


@given(views())
def test_indexing_reaches_the_elements_that_numpy_does(pair):
    view, array = pair
    np.testing.assert_array_equal(addresses(view), array)
    assert view.shape == array.shape


@given(views(), st.data())
def test_reshape_keeps_the_order_and_copies_no_more_than_numpy(pair, data):
    view, array = pair
    first = data.draw(st.sampled_from([n for n in range(1, array.size + 1) if array.size % n == 0] or [3]))
    shape = (first, 1, array.size // first)
    reshaped = view.reshape(shape)
    if reshaped is None:
        assert not np.shares_memory(array.reshape(shape), array)
    else:
        np.testing.assert_array_equal(addresses(reshaped), array.reshape(shape))


@given(views())
def test_merging_axes_keeps_the_order(pair):
    view, array = pair
    np.testing.assert_array_equal(addresses(merge_axes([view])[0]).ravel(), array.ravel())


@pytest.mark.parametrize("dtype", [F32, F16, BOOL, Q8_0, Q4_0])
def test_large_storage_is_cut_between_rows(dtype):
    limits = PROFILES["webgpu-default"]
    view = fresh_view((300_000, 4128), dtype, limits)
    assert view.cut % 4128 == 0
    assert max(buffer_sizes(view)) <= limits.buffer_bytes
    assert sum(buffer_sizes(view)) == dtype.nbytes(view.size)


@pytest.mark.parametrize(
    ("given_type", "name"),
    [
        ("F16", "f16"),
        ("Q8_0", "q8_0"),
        (np.float64, "f32"),
        (np.dtype(">f2"), "f16"),
        ("int64", "i32"),
        (bool, "bool"),
    ],
)
def test_type_names(given_type, name):
    assert as_dtype(given_type) == name


def test_a_number_is_taken_for_a_misplaced_length():
    with pytest.raises(sg.ArgumentTypeError, match="shape as one tuple"):
        as_dtype(3)


@pytest.mark.parametrize("bad", ["q8_k", "i8", "f8", np.complex64, None, object])
def test_unknown_types_are_refused(bad):
    with pytest.raises(sg.ArgumentTypeError, match="q8_0"):
        as_dtype(bad)


def test_promotion_loses_nothing():
    assert [promote(*pair) for pair in [(F16, BF16), (I32, F16), (BOOL, F16), (Q8_0, Q8_0), (F16, F16)]] == [
        F32,
        F32,
        F16,
        F32,
        F16,
    ]
