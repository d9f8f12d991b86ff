"""The fuzzer and the runner tell wrong gradients from right ones, also at kinks and ties."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.custom import Case, Input, Op, integers, normal
from shadegrad.ops.scores import mask_input
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner
from shadegrad.testing.fuzz.choices import Chooser
from shadegrad.testing.fuzz.trials import Trial, campaign

RULES = {
    "right": lambda grad, a, b: {"a": grad * b, "b": grad * a},
    "doubled": lambda grad, a, b: {"a": grad * b * 2, "b": grad * a},
    "first_row_only": lambda grad, a, b: {"a": grad * b, "b": (grad * a)[: b.shape[0]]},
    "omitted": lambda grad, a, b: {"a": grad * b} | ({"b": grad * a} if a.shape == b.shape else {}),
    "wrong_when_long": lambda grad, a, b: {"a": grad * b * (1 + 0.01 * (a.shape[1] > 32)), "b": grad * a},
    "raises": lambda grad, a, b: {"a": grad * b / (1 / (a.shape[1] < 5)), "b": grad * a},
}


class Product(Op):
    name = "product"

    def __init__(self, rule):
        self.gradient = RULES[rule]

    def plan(self, planner, a, b):
        return OPS["mul"].plan(planner, a, b)

    def reference(self, a, b):
        return a * b

    def cases(self):
        yield Case(a=Input((3, 7)), b=Input((3, 7)))
        yield Case(a=Input((300, 700)), b=Input((300, 700)))

    def draw(self, draw):
        rows, cols = draw.length("rows", 5), draw.length("cols", 50)
        return Case(a=Input((rows, cols)), b=Input((1 if draw.flag("broadcast") else rows, cols)))


def trial(op):
    return Trial(op, "portable", sg.device("vulkan"), sg.device("vulkan").limits)


@pytest.mark.parametrize(
    ("rule", "case", "problem"),
    [
        ("doubled", "a=f32[1,1],b=f32[1,1]", "the gradient of a has NMSE 1.0e+00"),
        ("first_row_only", "a=f32[2,1],b=f32[1,1]", "the gradient of b has NMSE"),
        ("omitted", "a=f32[0,0],b=f32[1,0]", "the gradient of b is missing"),
        ("wrong_when_long", "a=f32[1,33],b=f32[1,33]", "the gradient of a has NMSE"),
        ("raises", "a=f32[0,5],b=f32[0,5]", "the gradient rule raises ZeroDivisionError"),
    ],
)
def test_a_wrong_rule_is_caught_shrunk_and_replayed(rule, case, problem):
    (failure,) = campaign(trial(Product(rule)), 10).others
    assert (failure.status, failure.layer, failure.case) == ("failed", "gradient", case)
    assert problem in failure.problem
    assert trial(Product(rule)).run(Chooser(given=failure.choices)).problem == failure.problem


def test_a_right_rule_passes():
    assert campaign(trial(Product("right")), 10) == (10, [])


@pytest.mark.parametrize(("rule", "status"), [("right", "ok"), ("doubled", "fail")])
def test_an_op_without_grad_cases_is_checked_on_its_small_cases(rule, status):
    (job,) = runner.jobs("grad", [Product(rule)])
    assert runner.run("grad", job, sg.device("vulkan")).status == status


def ties(shape=(6, 40), dtype="f32"):
    return Input(shape, dtype, integers(-2, 2))


AWKWARD = [
    ("relu", Case(x=ties())),
    ("abs", Case(x=ties(dtype="bf16"))),
    ("maximum", Case(a=ties(), b=ties((40,)))),
    ("clip", Case(x=ties(), low=ties(), high=ties())),
    ("clip", Case(x=Input((64, 400), "bf16"), low=-0.3, high=0.7)),
    ("top_k", Case(x=ties(), k=12)),
    ("softmax", Case(x=Input((6, 40), "f16", normal(3)), mask=mask_input((6, 40), "f16", "empty_row"))),
    ("softmax", Case(x=Input((6, 40)), mask=mask_input((6, 40), "f32", "lowest_row"))),
]


@pytest.mark.parametrize(("name", "case"), AWKWARD, ids=[f"{name}({case})" for name, case in AWKWARD])
def test_kinks_ties_and_masks_neither_raise_an_alarm_nor_hide_one(monkeypatch, name, case):
    op, device = OPS[name], sg.device("vulkan")
    result = runner.run("grad", runner.Job(op, case, None), device)
    assert result.status == "ok", result.reason
    rule = op.gradient
    monkeypatch.setattr(op, "gradient", lambda grad, **arguments: rule(grad * 2, **arguments))
    assert "the gradient of" in runner.run("grad", runner.Job(op, case, None), device).reason


class TwoResults(Op):
    """Its rule is right for either result alone."""

    name = "two_results"

    def plan(self, planner, x):
        return OPS["mul"].plan(planner, x, x), OPS["add"].plan(planner, x, x)

    def reference(self, x):
        return np.square(x), 2 * x

    def gradients(self, grads, x):
        return {"x": grads[1] * 2 if grads[0] is None else grads[0] * x * 2}


def test_the_gradients_of_several_results_are_also_given_together():
    job = runner.Job(TwoResults(), Case(x=Input((3, 7))), None)
    assert "the gradient of x" in runner.run("grad", job, sg.device("vulkan")).reason
