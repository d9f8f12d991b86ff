"""Comparisons, logical operators and tests for special values, against NumPy."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shadegrad as sg

RELATIONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
WHOLE = np.array([0, 1, -1, 2049, 2**24, 2**24 + 1, -(2**24) - 1, 2**31 - 1, -(2**31), 2**31 - 128], np.int32)
REAL = [0.1, -0.0, 0.5, -1.5, 1e-45, 2048.0, 2.0**24, -(2.0**24), 2.0**31, -(2.0**31), 1e30, np.inf, np.nan]


@pytest.mark.parametrize("relation", RELATIONS)
def test_integers_against_float_tensors(relation):
    whole, real = WHOLE[:, None], np.array(REAL, np.float32)
    assert_array_equal(relation(sg.tensor(whole), sg.tensor(real)), relation(whole, real))
    assert_array_equal(relation(sg.tensor(real), sg.tensor(whole)), relation(real, whole))


@pytest.mark.parametrize("relation", RELATIONS)
@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.float16])
def test_against_numbers(relation, dtype):
    numbers = [*REAL, -np.inf, 1e300, 2**24 + 0.5, 2049, 2**24 + 1, 2**31, -(2**40)]
    numbers += [np.float64(0.1), np.float32(0.1), np.int64(2**24 + 1), np.float64(1e300), np.float64(-1e-300)]
    with np.errstate(over="ignore"):
        values = WHOLE if dtype is np.int32 else np.array(REAL).astype(dtype)
        x = sg.tensor(values)
        for number in numbers:
            assert_array_equal(relation(x, number), relation(values, number), repr(number))
            assert_array_equal(relation(number, x), relation(number, values), repr(number))


def test_logical_and_bitwise_operators():
    for a, b in ((WHOLE[2:], WHOLE[:-2]), (WHOLE[2:] > 0, WHOLE[2:] < 9)):
        x = sg.tensor(a)
        for function in (operator.and_, operator.or_, operator.xor):
            assert_array_equal(function(x, sg.tensor(b)).numpy(), function(a, b), strict=True)
            assert_array_equal(function(b, x).numpy(), function(a, b), strict=True)
        assert_array_equal((~x).numpy(), ~a, strict=True)
        alias = x[:]
        x &= b
        assert_array_equal(alias, a & b)


@pytest.mark.parametrize("call", [lambda x: x & x, lambda x: True | x, lambda x: ~x, lambda x: (x > 0) ^ 1.0])
def test_floats_have_no_bits(call):
    with pytest.raises(sg.ArgumentTypeError, match="use bool or i32"):
        call(sg.ones(4))
