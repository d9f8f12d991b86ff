"""The native programs and libraries that can be fetched, and how other programs come to see them.

A conda folder also holds its own libstdc++, libdrm, zstd and more, which must not shadow the system's.
So only the wanted file is published, in .tools/bin, lib or share, and only those are searched.
"""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from .managers import apt_install, conda_install
from .process import FETCHED, SetupError, output_of, say

SYSTEM_DATA = "/usr/local/share:/usr/share"
"""What an unset XDG_DATA_DIRS stands for."""

INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install libvulkan1 mesa-vulkan-drivers glslang-tools",
    "dnf": "sudo dnf install vulkan-loader mesa-vulkan-drivers glslang",
    "pacman": "sudo pacman -S vulkan-icd-loader vulkan-swrast glslang",
    "zypper": "sudo zypper install libvulkan1 libvulkan_lvp glslang-devel",
    "apk": "sudo apk add vulkan-loader mesa-vulkan-swrast glslang",
    "brew": "brew install vulkan-loader molten-vk glslang",
}


@dataclass(frozen=True)
class Component:
    conda: str
    debian: str
    file: str
    """The program or library, inside the conda folder."""
    manifest: str | None = None
    """For a driver or layer, the pattern of its manifest there."""

    @property
    def published(self) -> Path:
        return FETCHED / (self.manifest.replace("*", "") if self.manifest else self.file)

    def fetch_from_conda(self) -> None:
        prefix = conda_install(self.conda)
        # Relative, so that the checkout can be moved.
        target = os.path.relpath(prefix / self.file, self.published.parent)
        self.published.parent.mkdir(parents=True, exist_ok=True)
        draft = self.published.with_suffix(f".draft{os.getpid()}")
        draft.unlink(missing_ok=True)
        if self.manifest:
            manifest = json.loads(next(prefix.glob(self.manifest)).read_text())
            manifest["ICD" if "ICD" in manifest else "layer"]["library_path"] = target
            draft.write_text(json.dumps(manifest))
        else:
            draft.symlink_to(target)
        draft.replace(self.published)
        expose_published()

    def fetch(self) -> None:
        """Prefer conda-forge: it is newer, needs no root and leaves the system as it is."""
        try:
            self.fetch_from_conda()
        except SetupError as error:
            say(str(error))
            apt_install(self.debian)


LOADER = Component("libvulkan-loader", "libvulkan1", "lib/libvulkan.so.1")
LAVAPIPE = Component(
    "mesa-lavapipe=26.2", "mesa-vulkan-drivers", "lib/libvulkan_lvp.so", "share/vulkan/icd.d/lvp_icd*.json"
)
GLSLANG = Component("glslang", "glslang-tools", "bin/glslang")
SPIRV_VAL = Component("spirv-tools", "spirv-tools", "bin/spirv-val")
VALIDATION_LAYER = Component(
    "vulkan-validation-layers",
    "vulkan-validationlayers",
    "lib/libVkLayer_khronos_validation.so",
    "share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json",
)


def fetch_validation_layer() -> None:
    """conda's layer may need a newer libstdc++ than the system's, which NumPy will have loaded by then.

    Only in that case is its own published. A newer libstdc++ serves all that an older one does.
    """
    VALIDATION_LAYER.fetch()
    if not VALIDATION_LAYER.published.exists():
        return
    prefix = conda_install(VALIDATION_LAYER.conda)
    loads = "import ctypes, sys; ctypes.CDLL('libstdc++.so.6'); ctypes.CDLL(sys.argv[1]); print(1)"
    if not output_of(sys.executable, "-Ic", loads, prefix / VALIDATION_LAYER.file):
        Component(VALIDATION_LAYER.conda, "libstdc++6", "lib/libstdc++.so.6").fetch_from_conda()


def expose_published() -> None:
    _search("PATH", FETCHED / "bin", first=True)
    _search("LD_LIBRARY_PATH", FETCHED / "lib")
    # The loader adds these drivers and layers to the system's, and ignores the drivers if the user set
    # VK_DRIVER_FILES. VK_ADD_DRIVER_FILES would do the same, but Ubuntu 22.04's loader predates it.
    _search("XDG_DATA_DIRS", FETCHED / "share", default=SYSTEM_DATA)


def load_published_drivers_first() -> None:
    _search("XDG_DATA_DIRS", FETCHED / "share", first=True, default=SYSTEM_DATA)


def _search(variable: str, folder: Path, *, first: bool = False, default: str = "") -> None:
    if folder.is_dir():
        listed = (os.environ.get(variable) or default).split(os.pathsep)
        others = [entry for entry in listed if entry not in ("", str(folder))]
        os.environ[variable] = os.pathsep.join([str(folder), *others] if first else [*others, str(folder)])


def install_advice() -> str:
    for manager, command in INSTALL_COMMANDS.items():
        if shutil.which(manager):
            return f"To get Vulkan and glslang, run: {command}"
    return "Install a Vulkan loader, a Vulkan driver and glslang, or put micromamba on PATH to fetch them."
