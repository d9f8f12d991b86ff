import numpy as np
import pytest

import shadegrad as sg
from shadegrad.runtime.registry import BUILT_IN
from shadegrad.testing.case_text import parse_case, parse_for_any


@pytest.mark.parametrize("op", BUILT_IN.values(), ids=BUILT_IN)
def test_every_printed_case_reads_back(op):
    for case in (*op.cases(), *op.perf_cases()):
        read = parse_case(op, str(case))
        assert str(read) == str(case)
        assert repr(read.options) == repr(
            {k: str(v) if isinstance(v, str) else v for k, v in case.options.items()}
        )


@pytest.mark.parametrize(
    "text",
    [
        "x=f32[8,64],weight=q4_0[16,64]",
        " x = F32[8, 64], weight = Q4_0[16, 64], ",
        "x=[8x64] weight=q4_0[16,64]:dense",
        "x=float32[8,64],\nweight=q4_0[16,64]",
    ],
)
def test_as_people_type_it(text):
    assert str(parse_case(BUILT_IN["linear"], text)) == "x=f32[8,64],weight=q4_0[16,64]"


def test_a_range_gives_the_values():
    case = parse_case(BUILT_IN["embedding"], "weight=f16[50,8]:-2..-1.5,ids=i32[999]:3..49")
    table, ids = (each.fill(np.random.default_rng(0), each.shape) for each in case.inputs.values())
    assert (ids.min(), ids.max()) == (3, 49)
    assert -2 <= table.min() < table.max() <= -1.5


@pytest.mark.parametrize(
    ("op", "text", "name", "length"),
    [
        ("embedding", "ids=i32[999],weight=f32[11,4]", "ids", 11),
        ("embedding_backward", "grad=f32[999,4],ids=i32[999],entries=11", "ids", 11),
        ("cross_entropy", "logits=f32[999,11],target=i32[999]", "target", 11),
        ("linear_cross_entropy", "x=f32[999,4],weight=f32[11,4],target=i32[999]", "target", 11),
        ("linear_id", "x=f32[999,1,32],weight=f32[3,8,32],ids=i32[999,2]", "ids", 3),
        ("gather", "x=f32[11,4],ids=i32[999,4],axis=0", "ids", 11),
        ("gather", "x=f32[4,11],ids=i32[4,999],axis=1", "ids", 11),
    ],
)
def test_indices_fit_the_given_shapes(op, text, name, length):
    ids = parse_case(BUILT_IN[op], text).inputs[name]
    assert set(ids.fill(np.random.default_rng(0), ids.shape).flat) == set(range(length))


def test_other_integers_keep_their_values():
    x = parse_case(BUILT_IN["rope"], "x=f32[1,99,2,8],positions=i32[99],frequencies=f32[4,2]").inputs[
        "positions"
    ]
    assert x.fill(np.random.default_rng(0), x.shape).max() > 99


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "write NAME=VALUE"),
        ("8,64", "write NAME=VALUE"),
        ("x=3", "x is a tensor, not 3"),
        ("x=f32[8],mask=True", "mask is a tensor"),
        ("x=f32[8,-64]", "whole numbers"),
        ("x=f32[8,64", "cannot read x="),
        ("x=f33[8]", "'f33' is not supported"),
        ("x=f32[8]:sideways", "one of dense"),
        ("x=f32[8]:9..1", "a range"),
        ("x=f32[8],x=f32[9]", "x is given twice"),
        ("x=f32[8],scal=2", "scal"),
        ("scale=2", "missing.*'x'"),
        ("x=f32[8],scale=print(1)", "cannot read scale"),
    ],
)
def test_a_bad_case_is_named_beside_a_good_one(text, message):
    with pytest.raises(sg.ArgumentError, match=f"--case for softmax: .*{message}.*One of its own is x="):
        parse_case(BUILT_IN["softmax"], text)


def test_of_several_ops_those_that_fit_are_taken():
    found = parse_for_any([BUILT_IN["softmax"], BUILT_IN["linear"]], "x=f32[2,32],weight=f32[4,32]")
    assert [op.name for op, _ in found] == ["linear"]
