"""Dispatches in a command buffer that is recorded once and submitted many times."""

from collections.abc import Sequence

from shadegrad.runtime.backends.base import Dispatch
from shadegrad.runtime.backends.bindings import BindingCache
from shadegrad.runtime.backends.vulkan.api import NULL, VK, struct
from shadegrad.runtime.backends.vulkan.commands import (
    DISPATCHES_AFTER_ALL,
    Footprint,
    encode,
    new_commands,
    new_pool,
)
from shadegrad.runtime.backends.vulkan.device import LogicalDevice
from shadegrad.runtime.backends.vulkan.memory import Buffer


class Recording:
    """Its descriptor sets are its own: rewriting one, as a full cache does, would void the command buffer."""

    def __init__(self, device: LogicalDevice, params: Buffer) -> None:
        self._device = device
        self._pool = self.commands = NULL
        self._sets = BindingCache(params, bounded=False)
        self.params: Buffer | None = params
        """None once it is discarded."""
        self.footprint = Footprint()

    def encode(self, dispatches: Sequence[Dispatch], params_offsets: list[int]) -> None:
        device, vk = self._device, self._device.vk
        self.footprint = Footprint.of(dispatches)
        self._pool = new_pool(device)
        self.commands = new_commands(device, self._pool)
        # It may be submitted again before it has finished.
        info = struct("CommandBufferBeginInfo", flags=VK.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        device.check(vk.BeginCommandBuffer(self.commands, info), "record commands")
        vk.CmdPipelineBarrier(self.commands, *DISPATCHES_AFTER_ALL)
        encode(device, self.commands, dispatches, params_offsets, self._sets)
        device.check(vk.EndCommandBuffer(self.commands), "record commands")

    def release(self) -> None:
        """Gives back the command buffer and the descriptor sets. The device is idle."""
        if self._pool:
            self._device.destroy("CommandPool", self._pool)
        self._sets.clear()
