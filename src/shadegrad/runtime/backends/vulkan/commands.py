"""Command buffers, and the barriers and dispatches that go into them."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from shadegrad.runtime.backends.base import Dispatch
from shadegrad.runtime.backends.bindings import BindingCache
from shadegrad.runtime.backends.vulkan.api import NULL, VK, Handle, ffi, struct
from shadegrad.runtime.backends.vulkan.device import LogicalDevice
from shadegrad.runtime.backends.vulkan.memory import Buffer

COMPUTE = VK.PIPELINE_STAGE_COMPUTE_SHADER_BIT
TRANSFER = VK.PIPELINE_STAGE_TRANSFER_BIT
_WRITES = {COMPUTE: VK.ACCESS_SHADER_WRITE_BIT, TRANSFER: VK.ACCESS_TRANSFER_WRITE_BIT}
_SHADER_ACCESS = VK.ACCESS_SHADER_READ_BIT | VK.ACCESS_SHADER_WRITE_BIT
_TRANSFER_ACCESS = VK.ACCESS_TRANSFER_READ_BIT | VK.ACCESS_TRANSFER_WRITE_BIT


def _barrier(stages_before: int, stages_after: int, accesses: int) -> tuple[object, ...]:
    """The arguments of `vkCmdPipelineBarrier` after the command buffer."""
    writes = sum(access for stage, access in _WRITES.items() if stage & stages_before)
    memory = struct("MemoryBarrier", srcAccessMask=writes, dstAccessMask=accesses)
    return stages_before, stages_after, 0, 1, memory, 0, NULL, 0, NULL


# A barrier waits for its stages in all earlier submissions too, whichever buffers they use.
COPIES_AFTER_ALL = _barrier(COMPUTE | TRANSFER, TRANSFER, _TRANSFER_ACCESS)
BETWEEN_COPIES = _barrier(TRANSFER, TRANSFER, _TRANSFER_ACCESS)
DISPATCHES_AFTER_ALL = _barrier(COMPUTE | TRANSFER, COMPUTE, _SHADER_ACCESS | VK.ACCESS_UNIFORM_READ_BIT)
DISPATCHES_AFTER_COPIES = _barrier(TRANSFER, COMPUTE, _SHADER_ACCESS | VK.ACCESS_UNIFORM_READ_BIT)
BETWEEN_DISPATCHES = _barrier(COMPUTE, COMPUTE, _SHADER_ACCESS)
BEFORE_HOST_READ = _barrier(TRANSFER, VK.PIPELINE_STAGE_HOST_BIT, VK.ACCESS_HOST_READ_BIT)


class Footprint(NamedTuple):
    """The buffers of some dispatches."""

    used: Set[Buffer] = frozenset()
    written: Set[Buffer] = frozenset()

    @classmethod
    def of(cls, dispatches: Sequence[Dispatch]) -> "Footprint":
        return cls(
            {binding[0] for each in dispatches for binding in each.bindings},
            {each.bindings[index][0] for each in dispatches for index in each.pipeline.outputs},
        )

    def conflicts_with(self, other: "Footprint") -> bool:
        return not (self.written.isdisjoint(other.used) and self.used.isdisjoint(other.written))


def new_pool(device: LogicalDevice, flags: int = 0) -> Handle:
    info = struct("CommandPoolCreateInfo", flags=flags, queueFamilyIndex=device.physical.queue_family)
    return device.create("CommandPool", info)


def new_commands(device: LogicalDevice, pool: Handle) -> Handle:
    """A command buffer, which goes with its pool."""
    commands = ffi.new("VkCommandBuffer *")
    info = struct("CommandBufferAllocateInfo", commandPool=pool, commandBufferCount=1)
    device.check(device.vk.AllocateCommandBuffers(device.handle, info, commands), "allocate commands")
    return commands[0]


def encode(
    device: LogicalDevice,
    commands: Handle,
    dispatches: Sequence[Dispatch],
    params_offsets: list[int],
    sets: BindingCache,
) -> None:
    vk, compute, bound = device.vk, VK.PIPELINE_BIND_POINT_COMPUTE, None
    barrier, bind_set, launch = vk.CmdPipelineBarrier, vk.CmdBindDescriptorSets, vk.CmdDispatch
    offsets, descriptor_set = ffi.new("uint32_t[]", params_offsets), sets.get
    for index, (pipeline, bindings, params, groups, conflicts, yz) in enumerate(dispatches):
        if conflicts:
            barrier(commands, *BETWEEN_DISPATCHES)
        if pipeline is not bound:
            vk.CmdBindPipeline(commands, compute, pipeline.handle)
            bound = pipeline
        layout = pipeline.layout
        blocks = len(layout.uniforms)
        own = offsets + index if blocks == 1 else ffi.new("uint32_t[]", [params_offsets[index]] * blocks)
        bind_set(commands, compute, layout.handle, 0, 1, descriptor_set(layout, bindings), blocks, own)
        if push := layout.push:
            values = ffi.from_buffer(params[push.start : push.stop])
            vk.CmdPushConstants(commands, layout.handle, VK.SHADER_STAGE_COMPUTE_BIT, 0, len(push), values)
        launch(commands, groups, *yz)
