"""Storage that kernels can bind, but that lies in the system's memory."""

from dataclasses import replace

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.profiles import GIB, MIB, PROFILES
from shadegrad.runtime.backends.base import Adapter, Heap
from shadegrad.runtime.execution import capacity
from shadegrad.runtime.execution.connection import Connection
from shadegrad.runtime.execution.storage import Storage


def test_only_discrete_cards_offload():
    assert {name for name, limits in PROFILES.items() if limits.offloads} == {
        "nvidia",
        "amd-rdna",
        "intel-arc",
    }
    assert sg.device("vulkan@nvidia").limits.offloads == (
        "host_memory" in sg.device("vulkan").limits.features
    )
    assert sg.device("vulkan").limits.offloads == (sg.device("vulkan").kind == "discrete")
    assert not sg.device("vulkan@apple-m").limits.offloads
    assert "host_memory" not in sg.device("webgpu").limits.features


@pytest.mark.parametrize(("free", "gib"), [(10, 9.75), (None, 14), (64, 24)])
def test_the_heap_and_the_systems_memory_bound_it(monkeypatch, free, gib):
    monkeypatch.setattr(capacity, "system_bytes", lambda: 32 * GIB)
    heaps = [Heap(24 * GIB, 24 * GIB, True), Heap(max(16, free or 0) * GIB, free and free * GIB, False)]
    adapter = Adapter("", "discrete", 0, "", PROFILES["nvidia"], None, heaps=lambda: heaps)
    assert capacity.host_capacity(adapter) == gib * GIB


def test_it_is_counted_and_reused_apart_from_the_devices_memory():
    adapter = sg.device("vulkan")._adapter
    # An integrated GPU is not given the feature, but it can allocate such buffers all the same.
    limits = replace(adapter.limits, features=frozenset({"host_memory"}))
    connection = Connection(replace(adapter, limits=limits), "vulkan")
    pool, queue = connection.pool, connection.queue
    pool.capacity, room = MIB, pool.free_bytes(host=True)
    storage = Storage(pool, [2 * MIB], host=True)
    assert storage.host and (pool.memory().in_use, pool.memory().peak) == (0, 0)
    assert pool.free_bytes(host=True) == room - 2 * MIB
    data = np.arange(64, dtype=np.uint8)
    storage.upload(queue, data)
    assert np.array_equal(storage.download(queue, 0, 64), data)
    buffers = storage.buffers
    del storage
    pool.capacity = 4 * MIB
    assert Storage(pool, [2 * MIB]).buffers != buffers
    assert Storage(pool, [2 * MIB], host=True).buffers == buffers
    with pytest.raises(sg.OutOfMemoryError, match="the system's memory has no room"):
        Storage(pool, [GIB] * (room // GIB + 1), host=True)


def test_webgpu_refuses_it():
    pool = Connection(sg.device("webgpu")._adapter, "webgpu").pool
    assert pool.free_bytes(host=True) == 0
    with pytest.raises(sg.OutOfMemoryError, match="cannot bind host memory"):
        Storage(pool, [256], host=True)
