import numpy as np
import pytest

import shadegrad as sg

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "int32", "bool"])
def test_round_trips_keep_every_bit(torch, sgt, device, name):
    dtype = getattr(torch, name)
    raw = torch.from_numpy(np.random.default_rng(0).integers(0, 256, 4 * 6 * 64, np.uint8))
    values = (raw % 2 if name == "bool" else raw).view(dtype).view(4, 6, -1)
    views = values, values.permute(2, 0, 1), values[:, ::2, 1], values[0, 0].expand(3, -1), values[1, 2, 3]
    for view in (*views, values[:0], values[:, :0].mT):
        ours = sgt.from_torch(view, device=device)
        assert ours.device is device
        for back in (sgt.to_torch(ours), torch.from_dlpack(sg.from_dlpack(view, device=device))):
            assert (back.dtype, back.shape) == (dtype, view.shape) and back.is_contiguous()
            assert (
                back.flatten().view(torch.uint8).tolist() == view.flatten().clone().view(torch.uint8).tolist()
            )


def test_conversions_copy_and_convert(torch, sgt, normal):
    x = normal(2, 32)
    ours = sgt.from_torch(x)
    sgt.to_torch(ours).zero_()
    assert not ours.requires_grad and torch.equal(sgt.to_torch(ours), x)
    assert torch.equal(sgt.to_torch(ours[::-1, ::-1][:1, :1]), x[1:, 31:])
    assert sgt.to_torch(ours, "meta").is_meta
    assert sgt.from_torch(x.double()).dtype == "f32"
    negated = torch.tensor([2j]).conj().imag
    assert sgt.from_torch(negated).item() == sg.from_dlpack(negated).item() == -2
    assert sgt.from_torch(torch.tensor([7, -100])).numpy().tolist() == [7, -100]
    quantised = sgt.from_torch(x, "q8_0")
    assert np.array_equal(sgt.to_torch(quantised), sg.quantize(x.detach().numpy(), "q8_0").numpy())


def test_what_cannot_be_converted_is_refused(torch, sgt):
    ones = torch.ones(2)
    odd = ones.to_sparse(), ones.to("meta"), ones.cfloat(), ones.to(torch.float8_e5m2), np.ones(2)
    for each in odd:
        with pytest.raises(sg.ArgumentTypeError):
            sgt.from_torch(each)
    with pytest.raises(sg.ArgumentError, match="does not fit i32"):
        sgt.from_torch(torch.tensor([1 << 32]))
    with pytest.raises(sg.ArgumentTypeError, match="give a shadegrad tensor"):
        sgt.to_torch(ones)


def test_the_device_can_be_chosen(torch, sgt, monkeypatch):
    monkeypatch.setenv("SHADEGRAD_DEVICE", "vulkan")
    sgt.set_device("webgpu")
    try:
        assert sgt.from_torch(torch.ones(1)).device is sg.device("webgpu")
        with sg.profile() as profile:
            y = sgt.geglu(torch.full((4, 8), 20.0), torch.ones(4, 8))
        assert {row.device.partition(":")[0] for row in profile.rows} == {"webgpu"}
        assert y.unique().tolist() == [20]
    finally:
        sgt.set_device(None)
    assert sgt.from_torch(torch.ones(1)).device is sg.device("vulkan")


def test_only_the_bridge_needs_pytorch(python):
    result = python("""
        import sys
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        import shadegrad.torch
    """)
    assert "shadegrad.torch needs torch, which the `torch` extra has" in result.stderr
