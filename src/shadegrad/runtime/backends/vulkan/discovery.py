"""Lists the Vulkan devices that can run our shaders."""

from functools import partial

from shadegrad.core.errors import DeviceError, NoDeviceError
from shadegrad.runtime.backends.base import Adapter
from shadegrad.runtime.backends.vulkan.api import VERSION_1_1, VK, listed, text
from shadegrad.runtime.backends.vulkan.backend import VulkanBackend
from shadegrad.runtime.backends.vulkan.instance import INSTALL_HINT, shared_instance
from shadegrad.runtime.backends.vulkan.memory import heaps
from shadegrad.runtime.backends.vulkan.physical import PhysicalDevice

_OTHER_DRIVERS = 2
DRIVER_RANKS = {
    VK.DRIVER_ID_MESA_RADV: 0,
    VK.DRIVER_ID_INTEL_OPEN_SOURCE_MESA: 0,
    VK.DRIVER_ID_NVIDIA_PROPRIETARY: 0,
    VK.DRIVER_ID_AMD_OPEN_SOURCE: 1,
    VK.DRIVER_ID_MESA_DOZEN: 3,
}
"""ggml's order. Dozen only translates to Direct3D 12."""


def adapters() -> list[Adapter]:
    return [describe(device) for device in usable(physical_devices())]


def physical_devices() -> list[PhysicalDevice]:
    """All of them, in the loader's order."""
    instance = shared_instance()
    try:
        handles = listed("VkPhysicalDevice", instance.vk.EnumeratePhysicalDevices, instance.handle)
    except DeviceError as error:
        # This is how the loader answers when drivers are installed and none finds its hardware.
        raise NoDeviceError(f"{error}. {INSTALL_HINT}") from None
    return [PhysicalDevice(instance, handle) for handle in handles]


def usable(devices: list[PhysicalDevice]) -> list[PhysicalDevice]:
    found = [
        device
        for device in devices
        if device.properties.apiVersion >= VERSION_1_1 and device.queue_family is not None
    ]
    if not found:
        raise NoDeviceError(f"No device offers compute on Vulkan 1.1 or later. {INSTALL_HINT}")
    return found


def describe(device: PhysicalDevice) -> Adapter:
    limits = device.limits()
    return Adapter(
        name=text(device.properties.deviceName),
        kind=device.kind,
        vendor_id=device.properties.vendorID,
        driver=device.driver(),
        limits=limits,
        open=partial(VulkanBackend, device),
        device_id=device.properties.deviceID,
        heaps=partial(heaps, device),
        gpu_ids=device.gpu_ids(),
        driver_rank=DRIVER_RANKS.get(device.driver_id(), _OTHER_DRIVERS),
        has_matrix_units="matrices" in limits.features,
    )
