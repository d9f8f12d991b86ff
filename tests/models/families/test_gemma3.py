import pytest
from family_checks import FamilyChecks
from model_fixtures import TINY, save_family

from shadegrad.models import write_gguf


class TestGemma3(FamilyChecks):
    model_type, config = TINY["gemma3"]
    devices = ("vulkan", "webgpu")


@pytest.mark.parametrize("kind", ["sliding_attention", "full_attention"])
def test_quantize_says_that_llama_cpp_needs_both_kinds_of_layer(tmp_path, kind):
    folder = save_family(tmp_path, "gemma3_text", layer_types=[kind] * 3, sliding_window=8)
    notes = write_gguf(folder, tmp_path / "m.gguf", "f32", progress=False).notes
    assert any("needs layers with and without a window" in note for note in notes)
