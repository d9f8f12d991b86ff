"""What matters on a discrete GPU: which commands wait for which, and where memory lies."""

from types import SimpleNamespace

import numpy as np
import pytest
from backend_rig import LANES, Rig

from shadegrad.core.errors import OutOfMemoryError
from shadegrad.runtime.backends.base import MAX_IN_FLIGHT
from shadegrad.runtime.backends.vulkan.api import VK, ffi, struct
from shadegrad.runtime.backends.vulkan.commands import COMPUTE, TRANSFER
from shadegrad.runtime.backends.vulkan.memory import (
    DEVICE_LOCAL,
    HOST_CACHED,
    HOST_COHERENT,
    HOST_VISIBLE,
    Allocator,
)

STAGES = {COMPUTE: "dispatches", TRANSFER: "copies", COMPUTE | TRANSFER: "all"}


@pytest.fixture
def rig():
    return Rig("vulkan")


@pytest.fixture
def watch(rig, monkeypatch):
    """Gives the commands of an action, while earlier work seems to be running until it is waited for."""
    vk, seen = rig.backend._device.vk, []

    def spy(name, describe):
        real = getattr(vk, name)
        monkeypatch.setattr(vk, name, lambda *a: seen.append(describe(*a)) or real(*a))

    spy("CmdPipelineBarrier", lambda _, before, after, *__: f"{STAGES.get(after)} after {STAGES[before]}")
    spy("CmdCopyBuffer", lambda _, __, to, *___: "params" if to == rig.backend._params.handle else "upload")
    spy("CmdDispatch", lambda *_: "dispatch")
    spy("QueueSubmit", lambda *_: "submit")
    wait = vk.WaitForFences
    monkeypatch.setattr(vk, "WaitForFences", lambda *a: wait(*a) if a[-1] else VK.TIMEOUT)

    def commands(action):
        seen.clear()
        action()
        return ", ".join(seen)

    return commands


def fill(rig, buffer, value):
    rig.backend.write(buffer, 0, np.full(LANES, value, np.uint32).data)


def idle_buffers(rig, count):
    buffers = [rig.filled(1) for _ in range(count)]
    assert rig.backend.wait(60)
    return buffers


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize(
    ("targets", "uploads", "results"),
    [
        ("c", "upload", (2, 10)),
        ("a", "copies after all, upload", (2, 2)),
        ("b", "copies after all, upload", (5, 2)),
        ("ac", "upload, copies after all, upload", (2, 10)),
    ],
)
def test_an_upload_waits_only_if_running_work_uses_its_target(
    rig, watch, replayed, targets, uploads, results
):
    buffers = a, b, c, d = idle_buffers(rig, 4)
    running = rig.add(a, a, b, barrier=False)
    if replayed:
        rig.backend.replay(rig.backend.record([running]))
    else:
        rig.submit(running)
    for target in targets:
        fill(rig, buffers["abc".index(target)], 5)
    commands = watch(lambda: rig.submit(rig.add(c, c, d, barrier=False)))
    assert commands == f"{uploads}, params, dispatches after copies, dispatch, submit"
    assert (rig.download(b)[0], rig.download(d)[0]) == results


def test_an_upload_waits_for_running_uploads_to_its_target_but_not_for_finished_work(rig, watch):
    a, b, c = idle_buffers(rig, 3)
    fill(rig, c, 4)
    rig.submit(rig.add(a, a, b))
    fill(rig, c, 5)
    assert watch(lambda: rig.backend.wait(60)) == "copies after copies, upload, submit"
    fill(rig, a, 6)
    assert watch(lambda: rig.backend.wait(60)) == "upload, submit"
    assert [rig.download(each)[0] for each in (a, b, c)] == [6, 2, 5]


@pytest.mark.parametrize(
    ("batch", "waits_for"),
    [("ac", "copies"), ("bc", "all"), ("ca", "all"), ("cb", "all"), ("ac bd", "all"), ("ac |bd", "copies")],
)
def test_a_batch_waits_for_running_dispatches_only_if_it_conflicts(rig, watch, batch, waits_for):
    """A dispatch is written as its source and its target, and `|` is a barrier."""
    buffers = dict(zip("abcd", idle_buffers(rig, 4), strict=True))

    def dispatch(text):
        return rig.add(buffers[text[-2]], buffers[text[-2]], buffers[text[-1]], barrier=text[0] == "|")

    rig.submit(dispatch("ab"))
    commands = watch(lambda: rig.submit(*map(dispatch, batch.split())))
    assert commands.startswith(f"params, dispatches after {waits_for}, dispatch, ")
    expected = dict.fromkeys(buffers, 1)
    for text in ["ab", *batch.split()]:
        expected[text[-1]] = 2 * expected[text[-2]]
    assert {name: rig.download(buffer)[0] for name, buffer in buffers.items()} == expected


def test_random_writes_batches_and_replays_act_in_order(rig, watch):
    rng, buffers, expected = np.random.default_rng(0), idle_buffers(rig, 12), [1] * 12
    steps = [rng.choice(12, 3, replace=False) for _ in range(20)]
    dispatches = [rig.add(*(buffers[i] for i in step), n, barrier=False) for n, step in enumerate(steps)]
    recordings = [rig.backend.record([dispatch]) for dispatch in dispatches]
    for value in range(600):
        action, n = rng.integers(3), rng.integers(20)
        a, b, out = steps[n]
        assert rig.backend.wait(60, MAX_IN_FLIGHT - 1)
        if action == 0:
            fill(rig, buffers[out], value)
        elif action == 1:
            rig.submit(dispatches[n])
        else:
            rig.backend.replay(recordings[n])
        expected[out] = int(expected[a] + expected[b] + n) % 2**32 if action else value
        if value % 50 == 49:
            assert [rig.download(buffer)[0] for buffer in buffers] == expected


def test_a_replay_is_one_submission_of_commands_recorded_once(rig, watch):
    a, b, c = idle_buffers(rig, 3)
    dispatches = [rig.add(a, a, b, barrier=False), rig.add(a, a, c, barrier=False), rig.add(b, c, a)]
    made = []
    assert watch(lambda: made.append(rig.backend.record(dispatches))) == (
        "dispatches after all, dispatch, dispatch, dispatches after dispatches, dispatch"
    )
    assert watch(lambda: rig.backend.replay(made[0])) == "upload, submit"
    assert watch(lambda: rig.backend.replay(made[0])) == "submit"
    assert set(rig.download(a)) == {16}


MAPPABLE = HOST_VISIBLE | HOST_COHERENT
VRAM, RAM, WINDOW = range(3)
"""Heaps; the last is the part of a card's memory that the host can map."""
TABLES = {
    "plain system memory first": [
        (0, RAM),
        (DEVICE_LOCAL, VRAM),
        (MAPPABLE, RAM),
        (MAPPABLE | HOST_CACHED, RAM),
        (DEVICE_LOCAL | MAPPABLE, WINDOW),
    ],
    "all of the card mappable": [
        (DEVICE_LOCAL, VRAM),
        (MAPPABLE, RAM),
        (DEVICE_LOCAL | MAPPABLE, VRAM),
        (MAPPABLE | HOST_CACHED, RAM),
        (DEVICE_LOCAL | VK.MEMORY_PROPERTY_DEVICE_COHERENT_BIT_AMD, VRAM),
    ],
    "the card before the host": [
        (DEVICE_LOCAL, VRAM),
        (DEVICE_LOCAL | MAPPABLE, WINDOW),
        (MAPPABLE | HOST_CACHED, RAM),
    ],
}


class FakeCard:
    """Just enough of a device for an allocator."""

    handle = None

    def __init__(self, table, kind):
        memory = struct("PhysicalDeviceMemoryProperties", memoryTypeCount=len(table), memoryTypes=table)
        memory.memoryHeaps = [(8 << 30, 1), (16 << 30, 0), (256 << 20, 1)]
        properties = struct("PhysicalDeviceProperties", limits={"maxMemoryAllocationCount": 4096})
        self.physical = SimpleNamespace(
            kind=kind, memory=memory, properties=properties, largest_buffer=lambda: 1 << 32
        )
        self.vk, self.table, self.full, self.placed = self, table, set(), []
        self.mapped = ffi.new("char[]", 256)
        self.own = lambda kind, handle: handle
        self.destroy = self.BindBufferMemory = lambda *_: 0

    def create(self, kind, info):
        return info.size

    def check(self, result, action):
        if result:
            raise OutOfMemoryError(action)

    def GetBufferMemoryRequirements(self, device, size, needs):
        needs[0] = (size, 256, (1 << len(self.table)) - 1)

    def AllocateMemory(self, device, info, *_):
        if self.table[info.memoryTypeIndex][1] in self.full:
            return VK.ERROR_OUT_OF_DEVICE_MEMORY
        self.placed.append(self.table[info.memoryTypeIndex])
        return 0

    def MapMemory(self, *arguments):
        arguments[-1][0] = self.mapped
        return 0


@pytest.mark.parametrize("table", TABLES)
def test_tensors_lie_on_a_discrete_card_and_staging_on_the_host(table):
    card = FakeCard(TABLES[table], "discrete")
    allocator = Allocator(card)
    allocator.upload_buffer(256)
    allocator.download_buffer(256)
    allocator.allocate(256, 0)
    allocator.allocate(1 << 30, 0)
    upload, download, *tensors = card.placed
    assert (upload[0] & MAPPABLE, upload[1]) == (MAPPABLE, RAM)
    assert download == (MAPPABLE | HOST_CACHED, RAM)
    assert tensors == [(DEVICE_LOCAL, VRAM)] * 2


@pytest.mark.parametrize("table", TABLES)
def test_only_an_integrated_gpu_spills_into_host_memory(table):
    discrete, integrated = (FakeCard(TABLES[table], kind) for kind in ("discrete", "integrated"))
    discrete.full = integrated.full = {VRAM, WINDOW}
    with pytest.raises(OutOfMemoryError):
        Allocator(discrete).allocate(256, 0)
    Allocator(integrated).allocate(256, 0)
    assert [heap for _, heap in integrated.placed] == [RAM]


@pytest.mark.parametrize("table", TABLES)
def test_host_buffers_lie_in_the_systems_memory_and_share_no_block_with_tensors(table):
    card = FakeCard(TABLES[table], "discrete")
    allocator = Allocator(card)
    for host in (False, True, False, True):
        allocator.allocate(256, 0, host)
    assert [(bool(flags & HOST_VISIBLE), heap) for flags, heap in card.placed] == [(False, VRAM), (True, RAM)]
    card.full = {RAM}
    with pytest.raises(OutOfMemoryError):
        allocator.allocate(1 << 27, 0, host=True)
