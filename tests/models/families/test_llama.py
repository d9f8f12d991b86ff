from family_checks import FamilyChecks
from model_fixtures import TINY


class TestLlama(FamilyChecks):
    model_type, config = TINY["llama3"]
    devices = ("vulkan", "webgpu")


class TestMistral(FamilyChecks):
    model_type, config = TINY["mistral"]
    devices = ("vulkan", "webgpu")
    for_llama_cpp = {"sliding_window": None}
