"""Asks the driver what it made of a pipeline, through VK_KHR_pipeline_executable_properties."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shadegrad.runtime.backends.statistics import Statistics, normalised
from shadegrad.runtime.backends.vulkan.api import VK, Struct, ffi, listed, struct, text
from shadegrad.runtime.backends.vulkan.device import LogicalDevice
from shadegrad.runtime.backends.vulkan.pipelines import Pipeline, build

_MEMBERS = {
    VK.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_BOOL32_KHR: "b32",
    VK.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR: "i64",
    VK.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR: "u64",
    VK.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_FLOAT64_KHR: "f64",
}


@contextmanager
def _executable(
    device: LogicalDevice, pipeline: Pipeline, capture: int
) -> Iterator[tuple[Struct, int] | None]:
    """The first executable of a copy, and its subgroup size. Always capturing would defeat caches."""
    if "executable_info" not in device.extras:
        yield None
        return
    with ExitStack() as cleanup:
        # From its shared cache, Turnip would give back the first copy, which has no listing.
        cache = device.create("PipelineCache", struct("PipelineCacheCreateInfo"))
        cleanup.callback(device.destroy, "PipelineCache", cache)
        copy = build(device, pipeline.code, pipeline.layout, pipeline.robust, capture, cache)
        cleanup.callback(device.destroy, "Pipeline", copy)
        found = listed(
            "VkPipelineExecutablePropertiesKHR",
            device.vk.GetPipelineExecutablePropertiesKHR,
            device.handle,
            struct("PipelineInfoKHR", pipeline=copy),
        )
        yield (struct("PipelineExecutableInfoKHR", pipeline=copy), found[0].subgroupSize) if found else None


def statistics(device: LogicalDevice, pipeline: Pipeline) -> Statistics | None:
    with _executable(device, pipeline, VK.PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR) as found:
        if found is None:
            return None
        (executable, lanes), ask = found, device.vk.GetPipelineExecutableStatisticsKHR
        items = listed("VkPipelineExecutableStatisticKHR", ask, device.handle, executable)
    return normalised({text(item.name): getattr(item.value, _MEMBERS[item.format]) for item in items}, lanes)


def listings(device: LogicalDevice, pipeline: Pipeline) -> dict[str, str]:
    with _executable(device, pipeline, VK.PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR) as found:
        if found is None:
            return {}
        kind = "VkPipelineExecutableInternalRepresentationKHR"
        ask = device.vk.GetPipelineExecutableInternalRepresentationsKHR
        # Without room for their data, the items come back with its size.
        sized = listed(kind, ask, device.handle, found[0])
        items = ffi.new(f"{kind}[]", [item[0] for item in sized])
        texts = [ffi.new("char[]", item.dataSize + 1) for item in items]
        for item, room in zip(items, texts, strict=True):
            item.pData = room
        device.check(ask(device.handle, found[0], ffi.new("uint32_t *", len(items)), items), "list code")
    return {text(item.name): text(room) for item, room in zip(items, texts, strict=True) if item.isText}
