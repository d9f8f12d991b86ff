"""FP8 checkpoints open as the floats that they stand for."""

import json

import numpy as np
import pytest
from model_fixtures import assert_refused

import shadegrad as sg
from shadegrad.models.sources.opening import open_model

UP = "model.layers.1.mlp.up_proj"
CODES = np.random.default_rng(0).integers(0, 127, (128, 64), np.uint8) | np.uint8([0, 128] * 32)


def decoded(codes):
    """E4M3 by its definition: a sign, an exponent with a bias of 7, and three more bits."""
    exponent, fraction = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    size = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction * 2.0**-6)
    return np.where(codes & 128, -size, size)


@pytest.fixture
def fp8_model(changed_model):
    def save(scales, codes=CODES):
        tensors = {f"{UP}.weight": codes, f"{UP}.weight_scale_inv": scales}
        tensors[f"{UP}.activation_scale"] = np.array(0.5, np.float32)
        folder = changed_model(tensors, quantization_config={"quant_method": "fp8"})
        path = folder / "model.safetensors"
        # The library's NumPy side has no such type.
        data = path.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end])
        header[f"{UP}.weight"]["dtype"] = "F8_E4M3"
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
        return folder

    return save


@pytest.mark.parametrize("grid", [(), (1,), (128, 1), (4, 2)])
def test_each_block_is_multiplied_by_its_scale(fp8_model, grid):
    scales = np.array(np.random.default_rng(1).uniform(0.05, 0.1, grid), np.float32)
    rows, columns = np.atleast_2d(scales).shape
    wanted = decoded(CODES) * np.kron(scales, np.ones((128 // rows, 64 // columns)))
    stored = open_model(fp8_model(scales)).tensors["blk.1.ffn_up.weight"]
    assert stored.dtype == "f16" and stored.read().dtype == np.float16
    np.testing.assert_allclose(stored.read(), wanted, rtol=2**-11 * 1.001)


@pytest.mark.parametrize(
    ("scales", "cause"),
    [
        (None, "up_proj.weight has the tensor type f8_e4m3"),
        (np.ones((3, 2), np.float32), "weight_scale_inv is f32 (3, 2)"),
        (np.ones(128, np.float32), "weight_scale_inv is f32 (128,)"),
        (np.ones((4, 2), np.uint8), "weight_scale_inv is u8"),
    ],
)
def test_scales_that_do_not_fit_are_refused(fp8_model, scales, cause):
    assert_refused(fp8_model(scales), cause)


def test_values_that_f16_cannot_hold_are_refused(fp8_model):
    stored = open_model(fp8_model(np.array(1e3, np.float32))).tensors["blk.1.ffn_up.weight"]
    with pytest.raises(sg.ModelError, match="too large for f16; give the BF16 weights"):
        stored.read()
