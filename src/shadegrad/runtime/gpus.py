"""Recognises one GPU behind several drivers or APIs."""

from collections.abc import Sequence
from dataclasses import replace

from shadegrad.runtime.backends.base import Adapter


def each_once(adapters: Sequence[Adapter]) -> list[Adapter]:
    """Each GPU with its best driver, as two ranks or models on one GPU would fight over its memory."""
    best: list[Adapter] = []
    for adapter in sorted(adapters, key=lambda each: each.driver_rank):
        if all(adapter.gpu_ids.isdisjoint(other.gpu_ids) for other in best):
            best.append(adapter)
    return [adapter for adapter in adapters if any(adapter is each for each in best)]


def with_vulkan_facts(adapters: Sequence[Adapter], vulkan: Sequence[Adapter]) -> list[Adapter]:
    """WebGPU says nothing of a GPU's memory, cores or identity, but the same GPU's Vulkan driver does."""
    unmatched, result = list(vulkan), []
    for adapter in adapters:
        alike = [each for each in unmatched if each.name == adapter.name or _same_model(each, adapter)]
        # Two cards of one model come in the loader's order on both sides.
        if twin := min(alike, key=lambda each: each.driver != adapter.driver, default=None):
            unmatched = [each for each in unmatched if each is not twin]
            adapter = replace(
                adapter,
                limits=replace(
                    adapter.limits, cores=twin.limits.cores, subgroup_size=twin.limits.subgroup_size
                ),
                heaps=twin.heaps,
                gpu_ids=twin.gpu_ids,
                driver_rank=twin.driver_rank,
                has_matrix_units=twin.has_matrix_units,
            )
        result.append(adapter)
    return result


def _same_model(one: Adapter, other: Adapter) -> bool:
    return bool(one.device_id) and (one.vendor_id, one.device_id) == (other.vendor_id, other.device_id)
