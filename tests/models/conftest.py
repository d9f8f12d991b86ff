import gc
import json

import gguf
import pytest

import shadegrad as sg


@pytest.fixture
def settled_device():
    """For counting bytes: what earlier tests left behind is freed now, not in the middle of the count."""
    device = sg.device("vulkan")
    gc.collect()
    device.synchronize()
    return device


@pytest.fixture
def llama_tokenize(llama_cpp, tmp_path):
    def run(fields, text, *flags):
        model, prompt = tmp_path / "vocabulary.gguf", tmp_path / "text"
        writer = gguf.GGUFWriter(model, "llama")
        for key, (value, kind, item) in fields.items():
            writer.add_key_value(key, value, kind, item)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        prompt.write_bytes(text.encode())
        flags = ("--ids", "--no-escape", "--log-disable", *flags)
        return json.loads(llama_cpp("llama-tokenize", "-m", model, "-f", prompt, *flags))

    return run
