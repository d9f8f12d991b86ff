import copy
import operator
import pickle

import gguf
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shadegrad as sg

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.bool_])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (5, 7), (2, 0, 3)])
def test_round_trip(device, dtype, shape):
    array = np.asarray(RNG.integers(0, 3, shape)).astype(dtype)
    back = sg.tensor(array, device=device).numpy()
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, shape, array.tobytes())


def test_one_quantised_block_round_trips(device):
    blocks = gguf.quants.quantize(RNG.normal(size=32).astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
    tensor = sg.from_blocks(blocks, "Q8_0", device)
    assert (tensor.shape, tensor.dtype, tensor.blocks().tobytes()) == ((32,), "q8_0", blocks.tobytes())


def test_wide_types_narrow_or_say_why_not(device):
    assert sg.tensor(np.ones(2), device=device).dtype == "f32"
    assert sg.tensor([1, 2**31 - 1], device=device).numpy().tolist() == [1, 2**31 - 1]
    assert sg.tensor(np.arange(3, dtype=">f4")[::-1], device=device).numpy().tolist() == [2, 1, 0]
    for values in ([2**31], np.array([2**32 - 1], np.uint32), [-(2**31) - 1]):
        with pytest.raises(ValueError, match="does not fit i32"):
            sg.tensor(values, device=device)
    with pytest.raises(ValueError, match="does not fit i32"):
        sg.tensor([np.nan], "i32", device)


@pytest.mark.parametrize("dtype", ["f32", "f16", "q8_0", "q4_0"])
def test_views_agree_with_numpy(device, dtype):
    tensor = sg.tensor(RNG.normal(size=(3, 4, 64)), dtype, device)
    array = tensor.numpy()
    for key in [1, (slice(1, None), slice(None, None, 2)), (..., slice(None, None, -3)), (None, -1, ..., 5)]:
        assert_array_equal(tensor[key], array[key])
        assert_array_equal(tensor[key].astype("f32"), array[key])
    assert_array_equal(tensor.mT.reshape(-1, 6), array.swapaxes(1, 2).reshape(-1, 6))
    assert_array_equal(tensor.transpose(0, 1).reshape((12, 64)), array.swapaxes(0, 1).reshape(12, 64))


def test_views_share_storage(device):
    tensor = sg.tensor(np.zeros((3, 5), np.float16), device=device)
    tensor.reshape(15)[1::2] = 1
    tensor[2] += np.float16(2)
    expected = (np.arange(15) % 2).reshape(3, 5) + np.array([[0], [0], [2]])
    assert_array_equal(tensor, expected)


def test_overlapping_copies_read_before_they_write(device):
    tensor = sg.tensor(np.arange(5000.0), device=device)
    tensor[1:].copy_(tensor[:-1])
    tensor.copy_(tensor[::-1])
    assert_array_equal(tensor, np.maximum(np.arange(5000) - 1, 0)[::-1])


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_casts_round_as_numpy_does(device, name, dtype):
    with np.errstate(all="ignore"):
        every = np.arange(65536, dtype=np.uint16).view(dtype).astype(np.float32)
        halfway = (every[:-1].astype(np.float64) + every[1:]) / 2
        values = np.concatenate([every, halfway, halfway * (1 + 1e-7), [65519.9, 65520, 1e30]]).astype(
            np.float32
        )
        expected = values.astype(dtype).astype(np.float32)
    narrowed = sg.tensor(values, device=device).astype(name)
    assert_array_equal(narrowed.numpy().astype(np.float32), expected)
    assert_array_equal(narrowed.astype("f32"), expected)


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_quantising_on_the_device_gives_ggmls_bytes(device, dtype):
    values = RNG.normal(size=(50, 96)).astype(np.float32)
    values[0, :32] = 0
    assert_array_equal(
        sg.tensor(values, device=device).astype(dtype).blocks(), sg.quantize(values, dtype, device).blocks()
    )


def test_arithmetic_promotes(device):
    half, whole = sg.tensor([1, 2], "f16", device), sg.tensor([2**30 + 1, 3], device=device)
    results = [half * 2.0, half + np.ones(2), whole - 1, whole / 2, 3 - half, -half, np.ones(2) * half]
    assert [each.dtype for each in results] == ["f16", "f32", "i32", "f32", "f16", "f16", "f32"]
    assert [each.numpy().tolist() for each in results] == [
        [2, 4],
        [2, 3],
        [2**30, 2],
        [2**29, 1.5],
        [2, 1],
        [-1, -2],
        [1, 2],
    ]


def test_equal_numbers_of_different_kinds_do_not_share_a_plan(device):
    whole = sg.tensor([1], device=device)
    assert [(whole + 1).dtype, (whole + 1.0).dtype] == ["i32", "f32"]
    assert [(whole / 0.0).item(), (whole / -0.0).item()] == [np.inf, -np.inf]


def test_storage_across_buffers(device, held):
    small = held(device, buffer_bytes=4096, binding_bytes=2048)
    array = RNG.normal(size=(100, 67)).astype(np.float32)
    tensor = sg.tensor(array, device=small)
    assert len(tensor._storage.buffers) > 5
    assert_array_equal(tensor.mT + 1, array.T + 1)
    assert_array_equal(
        tensor.reshape(67, 100)[::-1].astype("f16"), array.reshape(67, 100)[::-1].astype(np.float16)
    )


def test_a_column_of_a_large_tensor_is_gathered_on_the_device(device):
    array = RNG.normal(size=(1000, 1000)).astype(np.float32)
    assert_array_equal(sg.tensor(array, device=device)[:, 7], array[:, 7])


def test_copies_are_independent_and_pickling_is_refused(device):
    tensor = sg.tensor([1.0], device=device)
    twins = [copy.deepcopy(tensor), sg.tensor(tensor), sg.tensor(tensor, device="webgpu")]
    tensor.copy_(5)
    assert [twin.item() for twin in twins] == [1, 1, 1]
    assert copy.deepcopy({"on": device})["on"] is copy.copy(device) is device
    with pytest.raises(sg.Error, match="numpy"):
        pickle.dumps(tensor)


@pytest.mark.parametrize(
    ("call", "kind", "problem"),
    [
        (lambda t: t.reshape(4), ValueError, "does not hold the 6"),
        (lambda t: t.reshape(-1, -1), ValueError, "does not hold"),
        (lambda t: t.reshape(-2, -3), ValueError, "does not hold"),
        (lambda t: t[2], IndexError, "outside axis 0"),
        (lambda t: t[0, 0, 0], IndexError, "at most 2"),
        (lambda t: t[[0.5]], TypeError, "use integers"),
        (lambda t: t[::0], ValueError, "step"),
        (lambda t: t.transpose(0, 2), ValueError, "has 2 axes"),
        (lambda t: t.permute(0, -2), ValueError, "each of the 2 axes once"),
        (lambda t: t.broadcast_to(3), ValueError, "does not broadcast"),
        (lambda t: t[0].broadcast_to(2, 3).copy_(t), ValueError, "cannot be written"),
        (lambda t: t.sum(dim=0), TypeError, "sum: got the argument dim; it takes axis"),
        (lambda t: np.add.at(t, 0, 1), TypeError, "NumPy cannot write"),
        (lambda t: sg.tensor(t, requires_grad="no"), TypeError, "True or False"),
        (lambda t: t.item(), ValueError, "one element"),
        (lambda t: t.astype("q8_0"), ValueError, "multiple of 32"),
        (lambda t: t.copy_(np.ones(2)), ValueError, "broadcast"),
        (lambda t: t + "text", TypeError, "add: b is str"),
        (lambda t: t + None, TypeError, "add: "),
        (lambda t: t + 1j, TypeError, "add: b is complex"),
        (lambda t: t + sg.tensor(1.0, device=sg.device(t.device, limits="mali-g76")), ValueError, "is on"),
        (lambda t: sg.quantize(np.full(32, np.inf), "q4_0", t.device), ValueError, "infinity"),
        (lambda t: sg.quantize(np.ones(32), "q4_k", t.device), ValueError, "q8_0, q4_0"),
        (lambda t: sg.from_blocks(np.zeros(33, np.uint8), "q8_0", t.device), ValueError, "34 bytes"),
        (lambda t: sg.quantize(np.ones(64), "q8_0", t.device)[1:33].copy_(0), ValueError, "cuts through"),
        (lambda t: sg.tensor([[1], [1, 2]], device=t.device), TypeError, "array of numbers"),
    ],
)
def test_bad_arguments(device, call, kind, problem):
    with pytest.raises(kind, match=problem) as caught:
        call(sg.tensor(np.ones((2, 3)), device=device))
    assert isinstance(caught.value, sg.Error)


def test_comparisons_are_elementwise(device):
    values = np.array([0.1, -0.0, np.nan, np.inf], np.float32)
    tensor = sg.tensor(values, device=device)
    for relation in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
        assert_array_equal(relation(tensor, 0.1), relation(values, np.float32(0.1)))
        assert_array_equal(relation(0, tensor), relation(0, values))
    assert_array_equal(sg.tensor([2**30, 2**30 + 1], device=device) == 2**30, [True, False])
    assert tensor not in (None, "text")


def test_in_place_operators_write_in_place(device):
    tensor, array = sg.tensor(np.eye(2), device=device), np.ones((2, 2))
    alias, host_alias = tensor[:], array
    tensor @= np.full((2, 2), 3.0)
    array += tensor
    assert (alias.numpy().tolist(), host_alias.tolist()) == ([[3, 3]] * 2, [[4, 4]] * 2)
    assert f"{tensor[0, 0]:.1f}" == "3.0"


def test_host_values_are_stored_in_the_destinations_type(device):
    whole, real = sg.tensor([0, 0], device=device), sg.tensor([0.0], device=device)
    whole[0], real[:] = 16777217.0, [[2**40]]
    assert (whole[0].item(), real.item()) == (16777217, 2**40)
    with pytest.raises(ValueError, match="does not fit i32"):
        whole[1] = 1e12


def test_a_cast_to_i32_truncates_and_saturates(device):
    cast = sg.tensor([-1.9, 1.9, 1e12, -np.inf, np.nan], device=device).astype("i32")
    assert cast.numpy().tolist() == [-1, 1, 2**31 - 1, -(2**31), 0]


def test_numpy_scalars_that_print_alike_do_not_share_a_plan(device):
    tensor = sg.tensor([1024.0], device=device)
    with np.printoptions(legacy="1.25"):
        assert [(tensor * np.float16(0.1)).item(), (tensor * 0.1).item()] == [102.375, np.float32(102.4)]


def test_permute_and_broadcast_to_agree_with_numpy(device):
    array = RNG.normal(size=(3, 1, 4)).astype(np.float32)
    tensor = sg.tensor(array, device=device)
    assert_array_equal(tensor.permute(-1, 0, 1), array.transpose(2, 0, 1))
    assert_array_equal(tensor.broadcast_to((2, 3, 5, 4)) + 1, np.broadcast_to(array, (2, 3, 5, 4)) + 1)


def test_methods_run_on_the_device_and_numpys_functions_on_the_host():
    tensor = sg.tensor([[1.0, -4.0], [3.0, 2.0]])
    results = [
        tensor.sum(),
        tensor.mean([0], keepdims=True),
        tensor.argmax(1),
        abs(tensor)[0],
        tensor[0] ** 2,
    ]
    assert [each.numpy().tolist() for each in results] == [2, [[2, -1]], [0, 0], [1, 4], [1, 16]]
    on_host = [np.sum(tensor), np.mean(tensor, dtype=np.float64), np.argmax(tensor)]
    assert (on_host, [type(each) for each in on_host]) == ([2, 0.5, 2], [np.float32, np.float64, np.intp])
    assert np.add(tensor, 1, out=np.zeros((2, 2)), where=tensor > 2).tolist() == [[0, 0], [4, 0]]
