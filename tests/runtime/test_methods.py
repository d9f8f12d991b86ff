"""A tensor's NumPy methods, its type's equality, and its text."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shadegrad as sg
from shadegrad.runtime.executors.dry import dry_run

VALUES = np.arange(24, dtype=np.float32).reshape(2, 1, 3, 4)


def test_views():
    x = sg.tensor(VALUES)
    for got, want in (
        (x.T, VALUES.T),
        (x.flatten(), VALUES.flatten()),
        (x.flatten(1, -2), VALUES.reshape(2, 3, 4)),
        (x[0, 0, 0, 1].flatten(), VALUES[0, 0, 0, 1:2]),
        (x[:1].squeeze(), VALUES[0, 0]),
        (x[:1].squeeze(-3), VALUES[:1, 0]),
        (x.unsqueeze(-1), VALUES[..., None]),
    ):
        assert got.tolist() == want.tolist()
    with pytest.raises(sg.ArgumentError, match="only axes of length 1"):
        x.squeeze(0)


@pytest.mark.parametrize("name", ["max", "min", "var", "std", "argmin", "any", "all", "cumsum"])
def test_numpys_functions_work_on_the_host(name):
    function = getattr(np, name)
    assert_array_equal(function(sg.tensor(VALUES), axis=2), function(VALUES, axis=2), strict=True)


def test_functions_of_one_tensor_are_methods_too():
    x = sg.tensor(VALUES - 5)
    plain = "abs exp log sqrt rsqrt sin cos tanh sigmoid relu isnan isinf isfinite"
    calls = dict.fromkeys(plain.split(), ())
    calls |= {"tril": (1,), "triu": (-1,), "softmax": (2,), "log_softmax": (0,), "logsumexp": ([0, 2], True)}
    calls["gather"] = (-1, [[[[3, 0]]]])
    for name, arguments in calls.items():
        got, want = getattr(x, name)(*arguments), getattr(sg, name)(x, *arguments)
        assert_array_equal(got.numpy(), want.numpy(), strict=True)


@pytest.mark.parametrize(("length", "sizes"), [(8, [2] * 4), (7, [2, 2, 2, 1]), (5, [2, 2, 1]), (0, [0] * 4)])
def test_chunks_are_pytorchs(length, sizes):
    chunks = sg.tensor([range(length)]).chunk(4, -1)
    assert [each.shape for each in chunks] == [(1, size) for size in sizes]
    assert [value for each in chunks for value in each.tolist()[0]] == [*range(length)]


def test_a_tensor_given_as_an_axis_is_named_by_its_shape():
    x = sg.tensor(VALUES)
    with pytest.raises(
        sg.ArgumentTypeError, match=r"axis is an array of shape \(2, 1, 3, 4\); give an integer"
    ):
        sg.max(x, x)


@pytest.mark.parametrize("make", [sg.zeros, sg.rand, sg.randn])
def test_a_shape_given_as_several_arguments_names_the_cure(make):
    with pytest.raises(sg.ArgumentTypeError, match="give a shape as one tuple"):
        make(2, 3)


def test_to_takes_a_type_or_a_device():
    x = sg.tensor(VALUES, device="vulkan", requires_grad=True)
    assert x.to("f32") is x.to(x.device) is x.to("vulkan", np.float32) is x
    x.to(np.float16).backward(2)
    assert (x.grad.numpy() == 2).all()
    moved = x.detach().to("webgpu", dtype="i32")
    assert (moved.device, moved.dtype, moved.tolist()) == (sg.device("webgpu"), "i32", VALUES.tolist())
    assert (x.detach().to(moved).device, x.detach().to(moved).dtype) == (moved.device, "i32")
    with pytest.raises(sg.GradientError, match="between devices"):
        x.to("webgpu")
    with pytest.raises(sg.ArgumentError, match="no backend 'cuda'"):
        x.to("cuda")


def test_a_type_equals_its_numpy_type_and_no_other():
    kinds = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "i32": np.int32, "bool": bool}
    for name in (*kinds, "q8_0"):
        dtype = sg.tensor(np.ones(32), name).dtype
        assert {name: 1}[dtype] and isinstance(dtype, str) and dtype not in (None, 3, str)
        for kind in (*kinds.values(), np.float64, np.int64):
            same = kind is kinds.get(name)
            assert [dtype == kind, kind == dtype, dtype == np.dtype(kind)] == [same] * 3
            assert (dtype == np.dtype(kind).name) == same
            assert [dtype != kind, kind != dtype, dtype != np.dtype(kind)] == [not same] * 3
            assert (np.dtype(kind) == dtype) == same or name == "f16"


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (2000,), (7, 6, 50), (3, 700)])
def test_text_is_numpys(shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    x = sg.tensor(values).T
    assert repr(x).startswith(f"<shadegrad tensor f32{list(x.shape)} on {x.device.spec}:")
    assert repr(x).endswith(np.array2string(values.T, separator=", ") + ">")


def test_text_of_narrow_types_and_sparse_views():
    assert "[1.5, 2. ]" in repr(sg.tensor([1.5, 2], "bf16"))
    assert "[False, False, False, ..., False, False,  True]" in repr(sg.tensor(np.arange(1001) == 1000))
    assert "[0., 0.]" in repr(sg.zeros((2, 1 << 17), "q8_0")[:, 33])


def test_text_without_values():
    x, inside = sg.ones(4), []
    heading = f"<shadegrad tensor f32[4] on {x.device.spec}>"

    def double(y):
        inside.append(y + y)
        assert repr(x) == repr(inside[0]) == heading
        return inside[0] + y

    sg.capture(double, x)
    with dry_run():
        assert repr(placeholder := x + x) == heading
    assert repr(inside[0]) == repr(placeholder) == heading


@pytest.mark.heavy
def test_text_on_a_device_that_only_compiles(python):
    shown = python("print(sg.ones(4))", SHADEGRAD_COMPILE_ONLY="1").stdout
    assert shown.strip() == f"<shadegrad tensor f32[4] on {sg.device().spec}>"
