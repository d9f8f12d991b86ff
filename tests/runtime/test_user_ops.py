"""What a newcomer writes: an inline template, no cases, and the usual slips in `plan`."""

import random

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.profiles import PROFILES
from shadegrad.custom import Case, Input, Kernel, Op, Reduction, Tiling, integers, read, update, write
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.fuzz.choices import Chooser

SCALE = """
fn compute(lane: u32, tile: Tile) {
    let i: u32 = tile.cols + lane;
    if (i < p.cols) { store_y(i, load_x(i) * f32(p.times)); }
}"""
TILING = Tiling(64, {"cols": 64})


def op_of(plan, reference=lambda x: x, **members):
    methods = {"plan": plan, "reference": staticmethod(reference)}
    return type("Mine", (Op,), {"name": "mine", **methods, **members})()


def scaling(source, result, **changes):
    operands = {"x": read(source, "... cols"), "y": write(result, "... cols")}
    fields = {"template": SCALE, "tiling": TILING, "operands": operands, "params": {"times": 2}}
    return Kernel(**fields | changes)


def scale(self, planner, x, times=2):
    y = planner.new(x.shape)
    planner.add(scaling(x, y, params={"times": np.int64(times)}))
    return y


def test_an_op_is_called_like_a_function_and_profiled_by_a_short_name(device):
    op, x = op_of(scale), sg.ones((2, 3), device=device)
    with sg.profile() as profile:
        assert op(x, 3).numpy().tolist() == op(times=3, x=x).numpy().tolist() == [[3] * 3] * 2
    assert {row.kernel for row in profile.rows} == {"inline"}
    with pytest.raises(sg.ArgumentTypeError, match="each of its arguments once: x, times"):
        op(x, x=x)


@pytest.mark.parametrize("line", ["let a = 1;", "{% if %}", "{{ missing }}"])
def test_an_error_in_an_inline_template_shows_its_line(line):
    def plan(self, planner, x):
        y = planner.new(x.shape)
        planner.add(scaling(x, y, template=SCALE.replace("    if", f"    {line}\n    if")))
        return y

    with pytest.raises(sg.ShaderError, match="inline:3: ") as error:
        op_of(plan)(np.ones(3)).numpy()
    assert line in str(error.value) and "fn compute" not in str(error.value)


def axes(x_axes, y_axes, **more):
    return lambda x, y: scaling(x, y, operands={"x": read(x, x_axes), "y": write(y, y_axes)}, **more)


def reaching(reach):
    return lambda x, y: scaling(x, y, operands={"x": read(x, "t cols", reach=reach), "y": write(y, "t cols")})


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (
            lambda x, y: axes("rows cols", "rows")(x, y.index((..., 0))),
            "lacks the tiled axis 'cols'.*Reduction",
        ),
        (lambda x, y: axes("... cols", "cols")(x, y.index(0)), "lacks the batch axes.*reshape"),
        (
            lambda x, y: axes("rows cols", "rows cols")(x, y.index(slice(1))),
            "broadcast along the axis 'rows'",
        ),
        (lambda x, y: scaling(x, y.index(slice(1))), "broadcast along the batch axes"),
        (axes("cols", "cols"), r"x has shape \(2, 3\).*start them with '...'"),
        (axes("a b cols", "... cols"), "which name 3; name fewer"),
        (axes("rows cols", "cols rows"), "axis 'cols' is 2 long in y but 3 in x"),
        (axes("rows col", "rows col"), "no operand has the axis 'cols'.*which are rows, col"),
        (axes("rows, cols", "rows cols"), "plain names with spaces"),
        (axes(["rows", "cols"], "rows cols"), "give one string"),
        (axes("cols cols", "rows cols"), "the axis 'cols' twice"),
        (reaching({"time": (3, 0)}), "a reach on 'time', but its axes are 't cols'"),
        (reaching({"t": 3}), r"a pair \(before, after\)"),
        (reaching({"t": (-3, 0)}), "give an int from 0 on"),
        (reaching((3, 0)), "give a dict"),
        (lambda x, y: scaling(sg.ones(3), y), "x is a value of type Tensor, not a View"),
        (lambda x, y: scaling(x, y, operands={"x": x, "y": write(y, "... cols")}), "wrap its view"),
        (lambda x, y: scaling(x, y, operands=[read(x, "... cols")]), "give a dict"),
        (lambda x, y: scaling(x, y, operands={"x": read(x, "... cols")}), "no operand is an output"),
        (lambda x, y: scaling(x, y, tiling=64), "give one such as Tiling"),
        (lambda x, y: scaling(x, y, tiling=Tiling(64, ["cols"])), "tile is a value of type list"),
        (lambda x, y: scaling(x, y, tiling=Tiling(64, {}, {"sums": 64})), "give a type and a length"),
        (lambda x, y: scaling(x, y, reduction="cols"), "steps=lambda"),
        (lambda x, y: scaling(x, y, reduction=Reduction("cols", 5)), "steps=lambda"),
        (lambda x, y: scaling(x, y, params={"times": x}), "the parameter times is a tensor"),
        (lambda x, y: scaling(x, y, constants={"TAPS": [1, 2]}), "the constant TAPS"),
        (lambda x, y: [scaling(x, y)], "planner.add: got .*; give a Kernel"),
        (lambda x, y: scaling(y, x), "reads x, which no earlier kernel stores"),
        (lambda x, y: x.T, "a View has no T"),
        (lambda x, y: x.reshape((-1, 4)), "must hold 6 elements"),
        (lambda x, y: x.reshape((-1, -1)), "at most one -1"),
        (lambda x, y: x.reshape((6 / 2, 2)), "give integers"),
        (lambda x, y: x.transpose(0, 2), "no axis 2; give one from -2 to 1"),
        (lambda x, y: x.transpose("rows", 1), "give integers"),
        (lambda x, y: x.permute((0, 0)), "each of the 2 axes once"),
        (lambda x, y: x.transpose((1, 0)), "missing 1 required positional argument: 'b'"),
        (lambda x, y: read(x), "missing 1 required positional argument: 'axes'"),
        (lambda x, y: x[:, 3], "3 is outside axis 1"),
        (lambda x, y: x.insert(3), "no axis 3"),
        (lambda x, y: y.transpose(0, 1).reshape(-1), "do not allow"),
    ],
)
def test_a_slip_in_a_kernel_names_its_cure(kernel, message):
    def plan(self, planner, x):
        y = planner.new(x.shape)
        planner.add(kernel(x, y))
        return y

    with pytest.raises(sg.Error, match=message):
        op_of(plan)(np.ones((2, 3)))


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (lambda self, planner, x: None, "must return the views of its results"),
        (lambda self, planner, x: scaling(x, x), "it returned Kernel"),
        (lambda self, planner, x: sg.ones(3), "it returned Tensor"),
        (lambda self, planner, x: planner.new(x.shape), r"no kernel stores the result f32\[2, 3\]"),
        (lambda self, planner, x: planner.new((-1, 3)), "give every length"),
        (lambda self, planner, x: planner.new(x), "give an integer"),
    ],
)
def test_a_slip_in_the_results_names_its_cure(plan, message):
    with pytest.raises(sg.Error, match=message):
        op_of(plan)(np.ones((2, 3)))


def test_lists_and_numpy_integers_serve_as_tuples_and_ints():
    def plan(self, planner, x):
        y = planner.new([np.int64(2), 3])
        tiling = Tiling(np.int64(64), {"cols": np.int32(64)}, {"unused": ["f32", 4]})
        planner.add(scaling(x.reshape([-1, np.int64(3)]), y, tiling=tiling, positions=["cols"]))
        return [y]

    assert op_of(plan)(np.ones(6)).numpy().tolist() == [[2] * 3] * 2


def test_reshape_copies_an_input_whose_strides_call_for_it():
    op = op_of(lambda self, planner, x: scale(self, planner, x.reshape((-1, 2))))
    values = np.arange(12.0).reshape(3, 4)
    np.testing.assert_array_equal(op(sg.tensor(values).transpose(0, 1)).numpy(), 2 * values.T.reshape(-1, 2))


def test_but_not_one_that_is_changed_in_place():
    def plan(self, planner, x):
        planner.add(Kernel(SCALE, TILING, {"x": update(x.reshape(-1), "cols")}))
        return x

    with pytest.raises(sg.ShaderError, match="x is changed in place"):
        op_of(plan)(sg.ones((2, 3)).transpose(0, 1))


def lookup(self, planner, table, ids, gain, bias=None):
    y = planner.new((*ids.shape, table.shape[1]))
    operands = {"table": read(table, "words cols"), "ids": read(ids, "rows"), "y": write(y, "rows cols")}
    operands |= {"bias": read(bias, "cols")} if bias else {}
    planner.add(Kernel(SCALE, TILING, operands, params={"gain": float(gain)}))
    return y


def looked_up(table, ids, gain, bias=0):
    return np.log(table[ids]) * gain + bias


def test_cases_are_found_from_what_plan_and_reference_accept():
    first, *_, last = op_of(lookup, looked_up).cases()
    table, ids = first.inputs["table"], first.inputs["ids"]
    assert (len({*table.shape, *ids.shape}), ids.dtype, first.options) == (3, "i32", {"gain": 0.5})
    assert table.fill(np.random.default_rng(0), (99,)).min() > 0
    assert last.inputs["bias"].shape == last.inputs["table"].shape[1:]


def test_where_none_is_found_the_error_says_what_to_add():
    def plan(self, planner, x):
        raise sg.ArgumentError("x must be 13 long")

    with pytest.raises(sg.ArgumentError, match=r"(?s)must be 13 long.*def cases.*Case\(x=Input"):
        list(op_of(plan).cases())
    with pytest.raises(sg.ArgumentError, match="nothing to draw from"):
        op_of(scale, cases=lambda self: []).draw(Chooser())


def test_draws_vary_the_lengths_of_cases_consistently():
    case = Case(table=Input((50, 9)), ids=Input((4,), "i32", integers(0, 49)), gain=2.0, bias=Input((9,)))
    op, rng = op_of(lookup, looked_up, cases=lambda self: [case]), random.Random(0)
    drawn = [op.draw(Chooser(rng)) for _ in range(40)]
    for each in drawn:
        plan_case(op, each, PROFILES["nvidia"], None)
        assert each.inputs["table"].shape[0] >= 50 and each.options == {"gain": 2.0}
    assert len({each.inputs["bias"].shape for each in drawn}) > 10
    assert len({each.inputs["table"].layout for each in drawn}) > 3


def test_cases_come_from_draw_and_are_never_empty():
    op = op_of(scale, draw=lambda self, draw: Case(x=draw.tensor("x", draw.shape())))
    cases = list(op.cases())
    assert len(cases) > 3 and all(0 not in each.inputs["x"].shape for each in cases)
    assert list(map(str, cases)) == list(map(str, op.cases()))
