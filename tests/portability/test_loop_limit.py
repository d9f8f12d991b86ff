"""Long reductions on lavapipe 22.3, which silently ends an invocation's loops after 65,535 iterations."""

import pytest

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("schedule", ["portable", "subgroup"])
@pytest.mark.parametrize(
    "case",
    [
        "attention/one_query",
        "attention/many_queries",
        "attention_backward/one_query",
        "attention_backward/many_queries",
        "out_prod",
        "softmax",
        "cross_entropy",
        "cross_entropy_backward",
    ],
)
def test_a_long_reduction_comes_out_right(python, case, schedule):
    result = python.on_driver("OLD_LAVAPIPE").script("long_case.py", case, schedule)
    assert result["loop_steps"] == 65535
    assert result["status"] == "ok", result["reason"]
