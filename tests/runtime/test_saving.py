import importlib
import os

import numpy as np
import pytest
import safetensors.numpy

import shadegrad as sg

VALUES = np.random.default_rng(0).normal(0, 9, (3, 64))


def contents(tensors):
    return {name: (x.dtype, x.shape, x.numpy().tobytes()) for name, x in tensors.items()}


def test_every_type_and_view_comes_back(device, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    types = ("f32", "f16", "bf16", "i32", "bool", "q8_0", "q4_0")
    tensors = {dtype: sg.tensor(VALUES, dtype, device) for dtype in types}
    x = tensors["f32"].requires_grad_()
    tensors |= {
        "tied": x,
        'é "/\n': x.mT[::-2],
        "one": x[1, 2],
        "none": x[:0],
        "blocks": tensors["q8_0"][1:, 32:],
    }
    tensors["repeated"] = x[0].broadcast_to(2, 64)
    sg.save("~/all.safetensors", tensors, {"step": "7"})
    loaded, metadata = sg.load("~/all.safetensors", device, return_metadata=True)
    assert contents(loaded) == contents(tensors)
    assert metadata == {"step": "7"}
    assert all(each.device is device and not each.requires_grad for each in loaded.values())
    assert os.listdir(tmp_path) == ["all.safetensors"]


def test_arrays_are_stored_as_they_are_and_loaded_as_tensor_takes_them(tmp_path):
    arrays = {"f64": VALUES.T, "i64": np.arange(5)[::-1], "u8": np.uint8(200), "big": VALUES.astype(">f4")}
    sg.save(path := tmp_path / "arrays", arrays)
    stored = safetensors.numpy.load_file(path)
    assert stored["f64"].dtype == np.float64
    assert all(np.array_equal(stored[name], array) for name, array in arrays.items())
    assert contents(sg.load(path)) == contents({name: sg.tensor(x) for name, x in arrays.items()})
    sg.save(path, {"wide": np.array([1 << 40])})
    with pytest.raises(sg.Error, match=r"load: wide in .* does not fit i32"):
        sg.load(path)
    sg.save(path, {})
    assert sg.load(path) == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: [x], "tensors is a Tensor; give a dict"),
        (lambda x: [{1: x}], "a name is 1"),
        (lambda x: [{"__metadata__": x}], "a name is '__metadata__'"),
        (lambda x: [{"layer": {"weight": x}}], "layer is dict"),
        (lambda x: [{"x": x}, {"step": 3}], "metadata must be a dict of strings"),
        (lambda x: [{"x": sg.quantize(VALUES, "q4_0").mT}], r"x is q4_0.*astype\('f32'\)"),
    ],
)
def test_a_save_that_is_refused_keeps_the_old_file(tmp_path, arguments, message):
    sg.save(path := tmp_path / "kept", {"old": VALUES})
    with pytest.raises(sg.Error, match=f"save: {message}"):
        sg.save(path, *arguments(sg.tensor(VALUES)))
    assert list(sg.load(path)) == ["old"]


def test_paths_that_cannot_be_used(tmp_path):
    for call, message in [
        (lambda: sg.save(tmp_path / "no" / "x", {}), "could not be written: No such file"),
        (lambda: sg.save(tmp_path, {}), "could not be written: Is a directory"),
        (lambda: sg.save({"x": VALUES}, tmp_path / "x"), "save: path is a dict; the path comes first"),
        (lambda: sg.load(tmp_path / "x"), "x is missing"),
        (lambda: sg.load(tmp_path), "is not a file"),
    ]:
        with pytest.raises(sg.Error, match=message):
            call()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"\xff" * 8 + data[8:], "damaged"),
        (lambda data: data.replace(b"shape", b"shade"), "damaged"),
        (lambda data: data.replace(b"q8_0", b"q4_0"), "is not the q4_0 that the metadata says"),
        (lambda data: data.replace(b'"{', b'"['), "damaged 'shadegrad.quantized'"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"PK\x03\x04" + data, "torch.save"),
    ],
)
def test_a_damaged_file_is_an_error_that_names_it(tmp_path, damage, message):
    sg.save(path := tmp_path / "weights", {"x": sg.quantize(VALUES, "q8_0")})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(sg.DataError, match=f"weights .*{message}"):
        sg.load(path)


@pytest.mark.heavy
def test_files_go_to_and_from_pytorch(tmp_path, python):
    torch, files = importlib.import_module("torch"), importlib.import_module("safetensors.torch")
    types = {
        "f32": torch.float32,
        "f16": torch.float16,
        "bf16": torch.bfloat16,
        "i32": torch.int32,
        "bool": torch.bool,
    }
    theirs = {name: torch.tensor(VALUES).to(dtype) for name, dtype in types.items()}
    files.save_file(theirs, tmp_path / "theirs")
    # In a new process NumPy does not know bfloat16 yet.
    done = python(f"""
        loaded = sg.load({str(tmp_path / "theirs")!r})
        assert all(x.dtype == name for name, x in loaded.items())
        sg.save({str(tmp_path / "ours")!r}, loaded)
    """)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(files.load_file(tmp_path / "ours"), theirs, rtol=0, atol=0)
    files.save_file({"x": theirs["f32"].to(torch.float8_e4m3fn)}, tmp_path / "f8")
    with pytest.raises(sg.DataError, match="has the type F8_E4M3"):
        sg.load(tmp_path / "f8")
