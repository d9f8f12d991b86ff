"""Finds the Vulkan loader and creates an instance, with the validation layer on request."""

import functools
import os
import sys
from typing import Any

from shadegrad.core import systems
from shadegrad.core.errors import DeviceError, NoDeviceError
from shadegrad.runtime.backends.mesa import without_wayland_noise
from shadegrad.runtime.backends.vulkan.api import (
    NULL,
    VERSION_1_3,
    VK,
    Functions,
    Struct,
    check,
    ffi,
    listed,
    strings,
    struct,
    text,
)

INSTALL_HINT = systems.pick(
    linux="Install the loader and your GPU's driver (Debian and Ubuntu: `apt install libvulkan1 "
    "mesa-vulkan-drivers`, which includes a CPU driver).",
    macos="Run `brew install molten-vk vulkan-loader`, or install the Vulkan SDK.",
    windows="Install the current driver from your GPU's maker; the one from Windows Update may lack Vulkan.",
    android="It takes Android 10 or later; in Termux, run `pkg install vulkan-loader-android`.",
)
VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
PORTABILITY_ENUMERATION = "VK_KHR_portability_enumeration"
LAYER_SETTINGS = "VK_EXT_layer_settings"
VALIDATION_SETTINGS = {
    "validate_sync": True,
    "syncval_shader_accesses_heuristic": True,
    # By default the layer falls silent after ten messages of a kind.
    "enable_message_limit": False,
}


def loader_names() -> list[str]:
    platform: str = sys.platform
    if platform == "win32":
        return ["vulkan-1.dll"]
    if platform == "darwin":
        sdk = [f"{os.environ['VULKAN_SDK']}/lib/"] if "VULKAN_SDK" in os.environ else []
        folders = [*sdk, "", f"{sys.prefix}/lib/", "/opt/homebrew/lib/", "/usr/local/lib/", "/opt/local/lib/"]
        # MoltenVK exports the API itself, so it also serves where no loader is installed.
        names = ["libvulkan.1.dylib", "libvulkan.dylib", "libMoltenVK.dylib"]
        return [folder + name for name in names for folder in folders]
    return ["libvulkan.so.1", "libvulkan.so"]  # Android has only the second.


@functools.cache
def _loader() -> Any:
    for name in loader_names():
        try:
            return ffi.dlopen(name)
        except OSError:
            continue
    raise NoDeviceError(f"No Vulkan loader was found. {INSTALL_HINT}")


def extension_names(function: Any, *arguments: Any) -> set[str]:
    return {text(item.extensionName) for item in listed("VkExtensionProperties", function, *arguments)}


class Instance:
    """A `VkInstance`, which lives as long as the process."""

    def __init__(self, validate: bool) -> None:
        self.complaints: list[str] = []
        """Messages of the validation layer that have not been raised yet."""
        lookup = _loader().vkGetInstanceProcAddr
        loader = Functions(lookup, NULL)
        if not hasattr(loader, "EnumerateInstanceVersion"):
            raise NoDeviceError(f"The Vulkan loader is older than version 1.1. {INSTALL_HINT}")

        extensions, flags, chain = [], 0, NULL
        if PORTABILITY_ENUMERATION in extension_names(loader.EnumerateInstanceExtensionProperties, NULL):
            extensions.append(PORTABILITY_ENUMERATION)
            flags = VK.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR
        layers = [VALIDATION_LAYER] if validate else []
        if validate:
            extension, chain = _synchronisation_validation(loader)
            extensions += ["VK_EXT_debug_utils", extension]
        name = ffi.new("char[]", b"shadegrad")
        info = struct(
            "InstanceCreateInfo",
            pNext=chain,
            flags=flags,
            # The newest that may be used, for users' own SPIR-V. Devices with 1.1 open all the same.
            pApplicationInfo=struct("ApplicationInfo", pEngineName=name, apiVersion=VERSION_1_3),
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=strings(layers),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        handle = ffi.new("VkInstance *")
        with without_wayland_noise():
            result = loader.CreateInstance(info, NULL, handle)
            if result == VK.ERROR_EXTENSION_NOT_PRESENT and extensions[-1:] == [LAYER_SETTINGS]:
                # A loader refuses extensions newer than itself. The layer reads its settings regardless.
                info.enabledExtensionCount -= 1
                result = loader.CreateInstance(info, NULL, handle)
        # A layer with a manifest and no loadable library shows as either, by the loader's version.
        if validate and result in (VK.ERROR_LAYER_NOT_PRESENT, VK.ERROR_EXTENSION_NOT_PRESENT):
            raise _missing_layer()
        try:
            check(result, "start a driver")
        except DeviceError as error:
            raise NoDeviceError(f"{error}. {INSTALL_HINT}") from None
        self.handle = handle[0]
        self.vk = Functions(lookup, self.handle)
        if validate:
            self._listen()

    def raise_complaints(self) -> None:
        if self.complaints:
            first, *others = self.complaints
            self.complaints.clear()
            more = f"\n({len(others)} more followed)" if others else ""
            raise DeviceError(f"The Vulkan validation layer reports: {first}{more}")

    def _listen(self) -> None:
        def record(severity: int, kind: int, data: Struct, user: Any) -> int:
            self.complaints.append(f"[{text(data.pMessageIdName)}] {text(data.pMessage)}")
            return 0

        self._callback = ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", record)
        info = struct(
            "DebugUtilsMessengerCreateInfoEXT",
            messageSeverity=VK.DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | VK.DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            # General messages are the loader's remarks on drivers that it passed over.
            messageType=VK.DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
            | VK.DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
            pfnUserCallback=self._callback,
        )
        messenger = ffi.new("VkDebugUtilsMessengerEXT *")
        check(self.vk.CreateDebugUtilsMessengerEXT(self.handle, info, NULL, messenger), "listen to the layer")


def _missing_layer() -> DeviceError:
    # Not a NoDeviceError, which would let the caller move on to another backend, unvalidated.
    return DeviceError(
        f"SHADEGRAD_VALIDATE is set, but {VALIDATION_LAYER} cannot be loaded. Install the Vulkan SDK or "
        "`vulkan-validationlayers`; outside the system's folders, put its manifest on VK_LAYER_PATH and its "
        "library on the library path."
    )


def _synchronisation_validation(loader: Functions) -> tuple[str, Struct]:
    """The extension and the struct that turn it on."""
    layers = listed("VkLayerProperties", loader.EnumerateInstanceLayerProperties)
    if VALIDATION_LAYER not in {text(layer.layerName) for layer in layers}:
        raise _missing_layer()
    offered = extension_names(loader.EnumerateInstanceExtensionProperties, VALIDATION_LAYER.encode())
    if LAYER_SETTINGS not in offered:
        # Layers this old always follow shader accesses.
        feature = VK.VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
        return "VK_EXT_validation_features", struct(
            "ValidationFeaturesEXT",
            enabledValidationFeatureCount=1,
            pEnabledValidationFeatures=ffi.new("VkValidationFeatureEnableEXT[]", [feature]),
        )
    settings = [
        {
            "pLayerName": ffi.new("char[]", VALIDATION_LAYER.encode()),
            "pSettingName": ffi.new("char[]", name.encode()),
            "type": VK.LAYER_SETTING_TYPE_BOOL32_EXT,
            "valueCount": 1,
            "pValues": ffi.new("VkBool32 *", value),
        }
        for name, value in VALIDATION_SETTINGS.items()
    ]
    array = ffi.gc(ffi.new("VkLayerSettingEXT[]", settings), lambda _: settings)
    return LAYER_SETTINGS, struct("LayerSettingsCreateInfoEXT", settingCount=len(settings), pSettings=array)


_instances = functools.cache(Instance)


def shared_instance() -> Instance:
    return _instances(os.environ.get("SHADEGRAD_VALIDATE", "") not in ("", "0"))
