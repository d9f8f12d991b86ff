"""The mock devices, and how a program is started on one."""

import gzip
import json
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..bootstrap.process import SetupError, call

NATIVE = Path(__file__).with_name("native")
LAYER = "VK_LAYER_SHADEGRAD_statistics"


class Target(NamedTuple):
    driver: str
    """As its manifest is named. Targets with one driver share a compiler."""
    kernel: str
    """The kernel module that is mocked."""
    chip: Mapping[str, str]
    """The variable that tells the mock which chip to be."""
    mesa: int = 25
    """Of the suites' major versions, the lowest that opens it."""


TARGETS = {
    "vega": Target("radeon", "amdgpu", {"AMDGPU_GPU_ID": "vega10"}),
    "rdna2": Target("radeon", "amdgpu", {"AMDGPU_GPU_ID": "navi21"}),
    "rdna3": Target("radeon", "amdgpu", {"AMDGPU_GPU_ID": "navi31"}),
    "rdna4": Target("radeon", "amdgpu", {"AMDGPU_GPU_ID": "gfx1201"}, 26),
    "turing": Target("nouveau", "nouveau", {"NOUVEAU_CHIPSET": "162"}),
    "ada": Target("nouveau", "nouveau", {"NOUVEAU_CHIPSET": "192"}, 26),
    "arc": Target("intel", "i915", {"MOCK_PCI_ID": "56a0"}),
    "xe2": Target("intel", "i915", {"MOCK_PCI_ID": "e20b"}),
    "adreno750": Target("freedreno", "freedreno", {"FD_GPU_ID": "750"}, 26),
    "adreno830": Target("freedreno", "freedreno", {"FD_GPU_ID": "830"}, 26),
    "m1": Target("asahi", "asahi", {}, 26),
}


class Drivers:
    """An unpacked suite, which is only read. Our Intel mock and statistics layer are built in `scratch`."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.usr, self.scratch = folder / "root" / "usr", scratch
        self.libraries = self.usr / "lib" / "x86_64-linux-gnu"

    @cached_property
    def version(self) -> str:
        changelog = self.usr / "share/doc/mesa-vulkan-drivers/changelog.Debian.gz"
        with gzip.open(changelog, "rt", errors="replace") as lines:
            if found := re.match(r"mesa \((\d+[\d.]*)", next(lines)):
                return found[1]
        raise SetupError(f"{changelog} names no version of Mesa.")

    @property
    def targets(self) -> list[str]:
        major = int(self.version.partition(".")[0])
        return [name for name, target in TARGETS.items() if target.mesa <= major]

    def build(self) -> None:
        """Against the suite's Vulkan and DRM headers, but the host's C library."""
        include = self.scratch / "include"
        include.mkdir()
        for name in ("vulkan", "vk_video", "xf86drm.h"):
            (include / name).symlink_to(self.usr / "include" / name)
        flags = ["-O1", "-Wall", "-shared", "-fPIC", f"-I{include}", f"-I{self.usr}/include/libdrm"]
        call("cc", *flags, NATIVE / "i915_mock.c", "-o", self.scratch / "libi915_noop_drm_shim.so")
        call("cc", *flags, NATIVE / "statistics_layer.c", "-o", self.scratch / "libstatistics.so")
        layer = {
            "name": LAYER,
            "description": "Records what the driver makes of each compute pipeline",
            "type": "GLOBAL",
            "library_path": "./libstatistics.so",
            "api_version": "1.4.0",
            "implementation_version": "1",
        }
        manifest = {"file_format_version": "1.0.0", "layer": layer}
        (self.scratch / "statistics.json").write_text(json.dumps(manifest))

    def loader(self, name: str) -> list[str]:
        """The drivers need their suite's C library, so its dynamic loader has to start the program.

        Unlike LD_PRELOAD, the loader's options do not reach children such as glslang.
        """
        return [
            str(self.libraries / "ld-linux-x86-64.so.2"),
            *("--library-path", f"{self.scratch}{os.pathsep}{self.libraries}"),
            *("--preload", f"lib{TARGETS[name].kernel}_noop_drm_shim.so"),
        ]

    def variables(self, name: str) -> dict[str, str]:
        target, vulkan = TARGETS[name], self.usr / "share" / "vulkan"
        return {
            **target.chip,
            "VK_DRIVER_FILES": str(vulkan / "icd.d" / f"{target.driver}_icd.json"),
            "VK_LAYER_PATH": f"{self.scratch}{os.pathsep}{vulkan / 'explicit_layer.d'}",
            "NODEVICE_SELECT": "1",
            "MESA_SHADER_CACHE_DISABLE": "true",
        }
