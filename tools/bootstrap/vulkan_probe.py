"""Lists Vulkan devices by asking the loader: a driver's manifest says nothing about its GPU being there.

The asking happens in a child process, since a broken driver can crash and the loader's search path
is fixed when a process starts.
"""

import ctypes
import json
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

KINDS = ("other", "integrated", "discrete", "virtual", "software")
"""In the order of VkPhysicalDeviceType."""
STRUCTURE_TYPE_INSTANCE_CREATE_INFO = 1
ENUMERATE_PORTABILITY = 1
MAX_DEVICES = 64


class Device(NamedTuple):
    name: str
    kind: str
    driver_version: int


class Probe(NamedTuple):
    has_loader: bool
    devices: list[Device]
    log: str


def probe(env: Mapping[str, str] | None = None) -> Probe:
    child = subprocess.run(
        [sys.executable, "-IS", __file__],
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    # A crash comes from a driver, so there was a loader. Drivers may print ahead of the answer.
    found = json.loads(child.stdout.splitlines()[-1]) if child.returncode == 0 else []
    return Probe(found is not None, [Device(*fields) for fields in found or []], child.stderr)


class InstanceCreateInfo(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_uint32),
        ("next", ctypes.c_void_p),
        ("flags", ctypes.c_uint32),
        ("application", ctypes.c_void_p),
        ("layer_count", ctypes.c_uint32),
        ("layers", ctypes.c_void_p),
        ("extension_count", ctypes.c_uint32),
        ("extensions", ctypes.POINTER(ctypes.c_char_p)),
    )


class DeviceProperties(ctypes.Structure):
    _fields_ = (
        ("api_version", ctypes.c_uint32),
        ("driver_version", ctypes.c_uint32),
        ("vendor_id", ctypes.c_uint32),
        ("device_id", ctypes.c_uint32),
        ("type", ctypes.c_uint32),
        ("name", ctypes.c_char * 256),
        ("room_for_the_rest", ctypes.c_uint64 * 128),
    )


def enumerate_devices() -> list[Device] | None:
    """The devices, or None without a loader."""
    info = InstanceCreateInfo(type=STRUCTURE_TYPE_INSTANCE_CREATE_INFO)
    name = "libvulkan.so.1"
    if sys.platform == "darwin":
        # MoltenVK shows itself only to programs that ask for it.
        name = "libvulkan.dylib"
        info.flags = ENUMERATE_PORTABILITY
        info.extension_count = 1
        info.extensions = (ctypes.c_char_p * 1)(b"VK_KHR_portability_enumeration")
    elif hasattr(sys, "getandroidapilevel"):
        name = "libvulkan.so"
    try:
        loader = ctypes.CDLL(name)
    except OSError:
        return None

    instance = ctypes.c_void_p()
    count = ctypes.c_uint32(MAX_DEVICES)
    handles = (ctypes.c_void_p * MAX_DEVICES)()
    if loader.vkCreateInstance(ctypes.byref(info), None, ctypes.byref(instance)) < 0:
        return []
    if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
        return []
    devices = []
    for handle in handles[: count.value]:
        found = DeviceProperties()
        loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), ctypes.byref(found))
        devices.append(Device(found.name.decode(), KINDS[found.type], found.driver_version))
    loader.vkDestroyInstance(instance, None)
    return devices


if __name__ == "__main__":
    print(json.dumps(enumerate_devices()))
