"""Decides which of the loader, a driver and glslang are missing, and fetches only those."""

import os
import re
import shutil

from .components import GLSLANG, LAVAPIPE, LOADER, Component, expose_published, install_advice
from .process import SetupError, output_of, say
from .vulkan_probe import probe

OLDEST_GLSLANG = 11


def provide_missing() -> None:
    """What cannot be fetched is only reported: WebGPU needs no glslang, and on Metal no Vulkan."""
    expose_published()
    if not all([_provide_driver(), _provide_glslang()]):
        say(install_advice())


def driver_override() -> str | None:
    """The variable, if any, with which the user has chosen the drivers."""
    return next(filter(os.environ.get, ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")), None)


def _provide_driver() -> bool:
    found = probe()
    if not found.has_loader:
        # A GPU's driver may be there already, and only a loader can tell.
        if not _fetch(LOADER, "the Vulkan loader is missing"):
            return False
        found = probe()
    if found.devices:
        return True
    if variable := driver_override():
        say(f"{variable} names no working Vulkan driver; unset it to have one found or fetched")
        return True
    if not _fetch(LAVAPIPE, "no Vulkan driver offers a device; lavapipe, a software driver, can stand in"):
        return False
    if not probe().devices:
        say("lavapipe is installed but offers no device; run with VK_LOADER_DEBUG=error to see why")
    return True


def _provide_glslang() -> bool:
    if os.environ.get("SHADEGRAD_GLSLANG"):
        return True
    program = shutil.which("glslang") or shutil.which("glslangValidator")
    # It prints "Glslang Version: 11:16.6.0", where the number before the colon is not the release.
    version = re.search(
        r"Glslang Version: (?:\d+:)?(\d+)", output_of(program, "--version") if program else ""
    )
    if version and int(version[1]) >= OLDEST_GLSLANG:
        return True
    return _fetch(GLSLANG, f"glslang {OLDEST_GLSLANG} or later is missing")


def _fetch(component: Component, reason: str) -> bool:
    say(reason)
    try:
        component.fetch()
    except SetupError as error:
        say(str(error))
        return False
    return True
