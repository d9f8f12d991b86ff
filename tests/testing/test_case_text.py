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
    ("text", "message"),
    [
        ("", "write NAME=VALUE"),
        ("8,64", "write NAME=VALUE"),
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
