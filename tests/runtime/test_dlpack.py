import importlib
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shadegrad as sg

EVERY_16_BITS = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)


class Producer:
    """Another library's array, as far as DLPack shows it."""

    def __init__(self, values, place=(1, 0)):
        self.values, self.place = values, place

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, **request):
        self.request = request
        return self.values.__dlpack__(**request)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.bool_])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_numpy_exchanges_both_ways(dtype, shape):
    array = np.asarray(np.random.default_rng(0).integers(0, 3, shape)).astype(dtype)
    assert_array_equal(np.from_dlpack(sg.from_dlpack(array)), array, strict=True)


@pytest.mark.parametrize("producer", [Producer, OldProducer])
def test_bf16_keeps_every_bit(producer):
    source = sg.tensor(EVERY_16_BITS.view(ml_dtypes.bfloat16))
    copy = sg.from_dlpack(producer(source))
    assert copy.dtype == "bf16"
    assert_array_equal(copy.numpy().view(np.uint16), EVERY_16_BITS)


def test_any_view_comes_in_as_a_copy_and_its_source_is_let_go(device):
    array = np.arange(24.0).reshape(4, 6).copy()
    expected, alive = array[::-2, 1::2].T.astype(np.float32), weakref.ref(array)
    x = sg.from_dlpack(array[::-2, 1::2].T, device=device, requires_grad=True)
    array[:] = 0
    del array
    assert (x.device, x.requires_grad, alive()) == (device, True, None)
    assert_array_equal(x.numpy(), expected, strict=True)


def test_views_and_quantised_tensors_go_out_as_numpy_gives_them():
    x = sg.quantize(np.arange(128.0).reshape(2, 64), "q8_0")[::-1, 3:40]
    assert_array_equal(np.from_dlpack(x), x.numpy(), strict=True)
    assert sg.tensor([[1.0, 2.0]])[::-1].numpy().strides == (8, 4)


def test_another_device_is_asked_for_a_host_copy():
    producer = Producer(sg.tensor([1, 2]), place=(2, 0))
    assert sg.from_dlpack(producer).numpy().tolist() == [1, 2]
    assert producer.request["dl_device"] == (1, 0)
    with pytest.raises(sg.DLPackError, match="on another device, gave no values in host memory"):
        sg.from_dlpack(OldProducer(np.ones(2), place=(2, 0)))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda x: x.__dlpack__(copy=False), BufferError, "allow a copy"),
        (lambda x: x.__dlpack__(dl_device=(2, 0)), BufferError, "only the host"),
        (lambda x: x.__dlpack__(stream=5), ValueError, "stream is 5"),
        (lambda x: sg.from_dlpack([1.0]), TypeError, "x is list"),
        (lambda x: sg.from_dlpack(np.ones(2, complex)), TypeError, "type 5 with 1 x 128 bits"),
        (lambda x: sg.from_dlpack(np.array([2**31])), ValueError, "from_dlpack: x holds 2147483648"),
    ],
)
def test_what_cannot_be_exchanged_says_why(call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call(sg.tensor([1.0]))
    assert isinstance(caught.value, sg.Error)


@pytest.mark.heavy
def test_pytorch_agrees_on_bf16():
    torch = importlib.import_module("torch")
    bits = torch.from_numpy(EVERY_16_BITS.view(np.int16))
    x = sg.from_dlpack(bits.view(torch.bfloat16).T)
    assert_array_equal(x.numpy().view(np.uint16), EVERY_16_BITS.T)
    for back in (torch.from_dlpack(x), torch.from_dlpack(x.__dlpack__())):
        assert back.dtype == torch.bfloat16
        assert torch.equal(back.view(torch.int16), bits.T)
    with pytest.raises(sg.DLPackError, match="detach"):
        sg.from_dlpack(torch.ones(2, requires_grad=True))
