"""Decides which of the loader, a driver and glslang are missing, and fetches only those."""

import os
import re
import shutil

from .components import (
    GLSLANG,
    LAVAPIPE,
    LOADER,
    Component,
    expose_published,
    fetch_validation_layer,
    install_advice,
    load_published_drivers_first,
)
from .process import SetupError, output_of, say
from .vulkan_probe import Device, probe

OLDEST_GLSLANG = 11


def provide_missing() -> None:
    """What cannot be fetched is only reported: WebGPU needs no glslang, and on Metal no Vulkan."""
    expose_published()
    devices = _provide_driver()
    has_glslang = _provide_glslang()
    if not has_glslang or not (devices or driver_override()):
        say(install_advice())
    order_drivers(devices)


def provide_validation_layer() -> None:
    fetch_validation_layer()
    order_drivers(probe().devices)


def order_drivers(devices: list[Device]) -> None:
    """Load the fetched lavapipe first, unless there is a real GPU. Call this after any fetch.

    All drivers share the libxcb and libdrm of the one that loads first. Behind Debian 12's Mesa,
    lavapipe 26.2 lacks a symbol and is dropped; ahead of a GPU's driver, it could do the same to that.
    """
    if all(device.kind == "software" for device in devices):
        load_published_drivers_first()


def driver_override() -> str | None:
    """The variable, if any, with which the user has chosen the drivers."""
    return next(filter(os.environ.get, ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")), None)


def _provide_driver() -> list[Device]:
    found = probe()
    # A GPU's driver may be there already, and only a loader can tell.
    if not found.has_loader and _fetch(LOADER, "the Vulkan loader is missing"):
        found = probe()
    if found.devices or not found.has_loader:
        return found.devices
    if variable := driver_override():
        say(f"{variable} names no working Vulkan driver; unset it to have one found or fetched")
        return []
    if not LAVAPIPE.published.exists() and not _fetch(LAVAPIPE, "no Vulkan driver offers a device"):
        return []
    load_published_drivers_first()
    if not (devices := probe().devices):
        say("lavapipe is installed but offers no device; run with VK_LOADER_DEBUG=error to see why")
    return devices


def glslang_version() -> int:
    """The major version of the one on PATH, or 0."""
    program = shutil.which("glslang") or shutil.which("glslangValidator")
    # It prints "Glslang Version: 11:16.6.0", where the number before the colon is not the release.
    version = re.search(
        r"Glslang Version: (?:\d+:)?(\d+)", output_of(program, "--version") if program else ""
    )
    return int(version[1]) if version else 0


def _provide_glslang() -> bool:
    if os.environ.get("SHADEGRAD_GLSLANG") or glslang_version() >= OLDEST_GLSLANG:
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
