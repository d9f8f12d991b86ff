from family_checks import FamilyChecks
from model_fixtures import TINY


class TestGptOss(FamilyChecks):
    model_type, config = TINY["gpt_oss"]
    devices = ("vulkan", "webgpu")
    for_llama_cpp = {"rope_parameters": config["rope_parameters"] | {"truncate": True}}
