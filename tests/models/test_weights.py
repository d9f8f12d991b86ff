import numpy as np
import pytest
from safetensors.numpy import load_file

from shadegrad.core.errors import ArgumentError, OutOfMemoryError
from shadegrad.models import weights
from shadegrad.models.export import write_gguf
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import upload_weights


def test_uploads_keep_stored_types(plain_model, changed_model, device):
    saved = load_file(plain_model / "model.safetensors")
    source = open_model(changed_model({name: each.astype(np.float16) for name, each in saved.items()}))
    for name, weight in upload_weights(source, device).items():
        assert weight.dtype == ("f32" if "norm" in name else "f16")
        np.testing.assert_array_equal(weight.numpy(), source.tensors[name].read())


def test_quantising_while_loading_equals_the_export(plain_model, tmp_path, device):
    file = open_model(write_gguf(plain_model, tmp_path / "q.gguf", "q4_0").path)
    exported = upload_weights(file, device)
    for name, weight in upload_weights(open_model(plain_model), device, quantize="Q4_0").items():
        assert weight.dtype == exported[name].dtype == file.tensors[name].dtype
        np.testing.assert_array_equal(weight.numpy(), exported[name].numpy())
    with pytest.raises(ArgumentError, match="q4_k"):
        upload_weights(file, device, quantize="q4_k")


def test_a_model_too_large_is_refused(plain_model, settled_device, monkeypatch):
    device, source = settled_device, open_model(plain_model)
    pool, message = device._connection.pool, r"too large for .*: its weights take 558.3 kB"
    with monkeypatch.context() as patch:
        patch.setattr(pool, "capacity", 1 << 30)
        with pytest.raises(OutOfMemoryError, match=message + " and its KV cache 1.1 GB"):
            upload_weights(source, device, reserved_bytes=1 << 30)
    pool.empty()
    before = pool.memory().in_use
    monkeypatch.setattr(pool, "capacity", before + 200_000)
    with pytest.raises(OutOfMemoryError, match=message + ", and .* are free"):
        upload_weights(source, device)
    monkeypatch.setattr(weights, "free_bytes", lambda device: 1 << 40)
    with pytest.raises(OutOfMemoryError, match=message + ", and memory ran out") as caught:
        upload_weights(source, device)
    assert caught.traceback and pool.memory().in_use <= before
