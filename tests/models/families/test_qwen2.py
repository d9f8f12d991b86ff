from family_checks import FamilyChecks
from model_fixtures import TINY


class TestQwen2(FamilyChecks):
    model_type, config = TINY["qwen2"]
    devices = ("vulkan", "webgpu")
