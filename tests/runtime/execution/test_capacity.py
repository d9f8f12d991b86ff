"""How much memory a device is given, from made-up heaps."""

from dataclasses import replace

import pytest

import shadegrad as sg
from shadegrad.core.profiles import GIB, MIB, PROFILES
from shadegrad.runtime.backends.base import AMD, INTEL, QUALCOMM, Adapter, Heap
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution import capacity


def heap(size, free=None, local=True):
    return Heap(int(size * GIB), free if free is None else int(free * GIB), local)


@pytest.mark.parametrize(
    ("kind", "vendor", "heaps", "gib"),
    [
        ("discrete", AMD, [heap(0.25, 0.25), heap(16, 16, local=False), heap(8, 7)], 6.75),
        ("discrete", AMD, [heap(8), heap(16, local=False)], 7),
        ("integrated", AMD, [heap(96, 95), heap(16, 15, local=False)], 108),
        ("integrated", AMD, [heap(96, 90)], 89.75),
        ("integrated", AMD, [heap(0.5, 0.25), heap(16, 16, local=False)], 16),
        ("integrated", INTEL, [heap(16, 12)], 11.75),
        ("integrated", QUALCOMM, [heap(32), heap(32)], 28),
        ("integrated", 0, [], 28),
        ("software", 0, [heap(2)], 28),
    ],
)
def test_capacity_on_a_system_of_32_gib(monkeypatch, kind, vendor, heaps, gib):
    monkeypatch.setattr(capacity, "system_bytes", lambda: 32 * GIB)
    adapter = Adapter("", kind, vendor, "", PROFILES["nvidia"], None, heaps=lambda: heaps)
    assert capacity.capacity(adapter) == gib * GIB


def test_a_card_refuses_what_passes_its_budget_until_another_program_lets_go(device, monkeypatch):
    monkeypatch.setenv("SHADEGRAD_CHECKS", "0")
    heaps = [Heap(16 * MIB, 4 * MIB, True)]
    card = Device(device.spec, replace(device._adapter, kind="discrete", heaps=lambda: heaps))
    with pytest.raises(sg.OutOfMemoryError):
        sg.zeros(MIB, device=card)
    heaps[0] = heaps[0]._replace(free=12 * MIB)
    assert not sg.zeros(MIB, device=card).numpy().any()


def test_the_drivers_own_heaps_are_read():
    heaps = sg.device("vulkan")._adapter.heaps()
    assert any(each.local for each in heaps) and all(0 <= (each.free or 0) <= each.size for each in heaps)
