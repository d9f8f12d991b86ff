from family_checks import FamilyChecks
from model_fixtures import TINY


class TestGemma3(FamilyChecks):
    model_type, config = TINY["gemma3"]
    devices = ("vulkan", "webgpu")
