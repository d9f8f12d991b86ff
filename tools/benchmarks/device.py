"""Chooses the one physical device that every contender must use."""

import os
import re
from dataclasses import dataclass

from ..bootstrap.vulkan_probe import probe

BEST_FIRST = ("discrete", "integrated", "virtual", "other", "software")
LOADER_LOG = {"VK_LOADER_DEBUG": "driver"}
"""Makes the loader name each manifest that it reads and each device that a program opens."""


def _only(manifest: str) -> dict[str, str]:
    return {"VK_DRIVER_FILES": manifest, "VK_ICD_FILENAMES": manifest}


@dataclass(frozen=True)
class PhysicalDevice:
    name: str
    kind: str
    driver_version: int
    manifest: str
    index: int
    """Among the devices of its driver."""

    @property
    def driver(self) -> str:
        """NVIDIA packs its version in its own way, and Mesa as Vulkan does."""
        packed = self.driver_version
        if "NVIDIA" in self.name:
            return f"{packed >> 22}.{packed >> 14 & 255}.{packed >> 6 & 255:02}"
        return f"{packed >> 22}.{packed >> 12 & 1023}.{packed & 4095}"

    @property
    def description(self) -> str:
        if self.kind == "software":
            return f"{self.name}, software driver {self.driver}"
        return f"{self.name} ({self.kind}), driver {self.driver}"

    @property
    def only_its_driver(self) -> dict[str, str]:
        """Hides the other drivers, since ONNX Runtime cannot be told which device to take."""
        return _only(self.manifest)

    @property
    def for_ggml(self) -> dict[str, str]:
        chosen = {"GGML_VK_VISIBLE_DEVICES": str(self.index)}
        # lavapipe emulates cooperative matrices, slowly.
        plain = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
        return chosen | plain if self.kind == "software" else chosen


def choose(pattern: re.Pattern[str]) -> PhysicalDevice | None:
    """The best device whose name matches: a real GPU first, then the newest lavapipe."""
    log = probe(os.environ | LOADER_LOG).log
    devices = [
        PhysicalDevice(*found, manifest, index)
        for manifest in dict.fromkeys(re.findall(r"Found ICD manifest file (.+), version", log))
        for index, found in enumerate(probe(os.environ | _only(manifest)).devices)
        if pattern.search(found.name)
    ]
    return min(devices, key=lambda found: (BEST_FIRST.index(found.kind), -found.driver_version), default=None)


def opened_in(log: str) -> set[str]:
    return set(re.findall(r'Using "(.+)" with driver', log))
