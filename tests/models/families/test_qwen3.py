from family_checks import FamilyChecks
from model_fixtures import TINY


class TestQwen3(FamilyChecks):
    model_type, config = TINY["qwen3"]
    devices = ("vulkan", "webgpu")
