"""A logical device: its entry points, the objects it owns and whether it is lost."""

from shadegrad.core.errors import DeviceLostError
from shadegrad.core.limits import Limits
from shadegrad.runtime.backends.vulkan.abilities import Abilities
from shadegrad.runtime.backends.vulkan.api import NULL, Functions, Handle, Struct, check, ffi, strings, struct
from shadegrad.runtime.backends.vulkan.physical import (
    FLOAT_CONTROLS,
    NEEDS,
    SIZE_CONTROL,
    PhysicalDevice,
    Subgroups,
)

PORTABILITY_SUBSET = "VK_KHR_portability_subset"
EXTRAS = ("pipeline_robustness", "executable_info")
"""What no plan depends on, and is switched on wherever it is offered."""


class LogicalDevice:
    def __init__(self, physical: PhysicalDevice, limits: Limits) -> None:
        self.physical = physical
        self.lost = ""
        """Why the device cannot be used any more."""
        self.subgroups = physical.subgroups() if "subgroups" in limits.features else Subgroups()
        # The specification demands this extension of any device that lists it, as MoltenVK does.
        extensions = [PORTABILITY_SUBSET] if PORTABILITY_SUBSET in physical.extensions else []
        self.float_controls = physical.float_controls()
        extensions += [FLOAT_CONTROLS] * any(self.float_controls)
        self.extras = frozenset(filter(physical.offers, EXTRAS))
        enabled = limits.features | self.extras
        wanted = [item for feature in NEEDS if feature in enabled for item in NEEDS[feature].items()]
        if self.subgroups.pinnable:
            wanted.append((SIZE_CONTROL, ("SubgroupSizeControlFeatures", "subgroupSizeControl")))
        if self.subgroups.fillable:
            wanted.append((SIZE_CONTROL, ("SubgroupSizeControlFeatures", "computeFullSubgroups")))
        self.abilities = Abilities(physical, limits.features)
        wanted += self.abilities.switches
        extensions = list(dict.fromkeys(filter(None, [*extensions, *dict(wanted)])))
        switches: dict[str, dict[str, bool]] = {}
        for _, (name, *names) in wanted:
            switches.setdefault(name, {}).update(dict.fromkeys(names, True))
        core, chain = switches.pop("Features", {}), NULL
        for name, fields in switches.items():
            chain = struct(f"PhysicalDevice{name}", pNext=chain, **fields)
        instance = physical.instance
        offered = physical.features("Features")
        info = struct(
            "DeviceCreateInfo",
            pNext=chain,
            queueCreateInfoCount=1,
            pQueueCreateInfos=struct(
                "DeviceQueueCreateInfo",
                queueFamilyIndex=physical.queue_family,
                queueCount=1,
                pQueuePriorities=ffi.new("float *", 1.0),
            ),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
            pEnabledFeatures=struct(
                "PhysicalDeviceFeatures", robustBufferAccess=offered.robustBufferAccess, **core
            ),
        )
        handle = ffi.new("VkDevice *")
        check(instance.vk.CreateDevice(physical.handle, info, NULL, handle), "open the device")
        self.handle = handle[0]
        # Entry points of the device bypass the loader's dispatch.
        self.vk = Functions(instance.vk.GetDeviceProcAddr, self.handle)
        self._owned: dict[tuple[str, Handle], None] = {}

    def check(self, result: int, action: str) -> None:
        try:
            check(result, action)
        except DeviceLostError as error:
            self.lost = str(error)
            raise

    def raise_if_lost(self) -> None:
        if self.lost:
            raise DeviceLostError(self.lost)

    def create(self, kind: str, info: Struct) -> Handle:
        """A new `Vk<kind>`, which goes with the device unless it is destroyed before."""
        handle = ffi.new(f"Vk{kind} *")
        self.check(getattr(self.vk, f"Create{kind}")(self.handle, info, NULL, handle), f"create a Vk{kind}")
        return self.own(kind, handle[0])

    def own(self, kind: str, handle: Handle) -> Handle:
        self._owned[kind, handle] = None
        return handle

    def destroy(self, kind: str, handle: Handle) -> None:
        del self._owned[kind, handle]
        name = "FreeMemory" if kind == "DeviceMemory" else f"Destroy{kind}"
        getattr(self.vk, name)(self.handle, handle, NULL)

    def close(self) -> None:
        self.lost = "The Vulkan device is closed."
        self.vk.DeviceWaitIdle(self.handle)
        # Memory goes last: some Android drivers crash if a buffer outlives it.
        for kind, handle in sorted(self._owned, key=lambda item: item[0] == "DeviceMemory"):
            self.destroy(kind, handle)
        self.vk.DestroyDevice(self.handle, NULL)
