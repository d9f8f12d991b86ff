"""Lists the Vulkan devices that can run our shaders."""

from functools import partial

from shadegrad.core.errors import DeviceError, NoDeviceError
from shadegrad.runtime.backends.base import Adapter
from shadegrad.runtime.backends.vulkan.api import VERSION_1_1, listed, text
from shadegrad.runtime.backends.vulkan.backend import VulkanBackend
from shadegrad.runtime.backends.vulkan.instance import INSTALL_HINT, shared_instance
from shadegrad.runtime.backends.vulkan.physical import PhysicalDevice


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
    return Adapter(
        name=text(device.properties.deviceName),
        kind=device.kind,
        vendor_id=device.properties.vendorID,
        driver=device.driver(),
        limits=device.limits(),
        open=partial(VulkanBackend, device),
        memory_bytes=device.largest_heap(),
        device_id=device.properties.deviceID,
    )
