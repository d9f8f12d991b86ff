"""How much memory a device's tensors may take before the driver would page them, or the system kill us."""

from collections.abc import Sequence

from shadegrad.core import systems
from shadegrad.core.limits import UNLIMITED
from shadegrad.runtime.backends.base import AMD, Adapter, Heap

HOST_SHARE = 0.75
"""Of the system's memory, for buffers. Their pages cannot be swapped out, so all else needs the rest."""
_RESERVE_BYTES = 256 << 20
"""For pipelines, commands and the unused ends of blocks; on a small heap, a sixteenth of it."""


def system_bytes() -> int | None:
    return systems.memory_bytes()


def capacity(adapter: Adapter, held: int = 0) -> int:
    """Bytes in all, of which `held` are allocated already. It changes with what other programs use."""
    heaps = adapter.heaps() if adapter.heaps and adapter.kind != "software" else []
    if adapter.kind == "discrete":
        local = [heap for heap in heaps if heap.local]
        return _room([max(local, key=lambda heap: heap.size)], held) if local else UNLIMITED
    room = _room(heaps, held) if heaps else UNLIMITED
    if (system := system_bytes()) is None:
        return room
    # Memory that the firmware sets aside for the GPU is hidden from the system. AMD's drivers spread it over
    # their heaps, whereas others' heaps may all stand for the same memory.
    sizes = [heap.size for heap in heaps]
    hidden = max(0, (sum(sizes) if adapter.vendor_id == AMD else max(sizes, default=0)) - system)
    # A driver that takes host memory is promised more than exists, and the process is killed on use.
    return min(room, hidden + system * 7 // 8)


def host_capacity(adapter: Adapter, held: int = 0) -> int:
    """As `capacity`, for buffers in the system's memory."""
    heaps = adapter.heaps() if adapter.heaps and adapter.kind == "discrete" else []
    shared = [heap for heap in heaps if not heap.local]
    room = _room([max(shared, key=lambda heap: heap.size)], held) if shared else UNLIMITED
    system = system_bytes()
    return room if system is None else min(room, int(system * HOST_SHARE))


def _room(heaps: Sequence[Heap], held: int) -> int:
    reserve = min(_RESERVE_BYTES, sum(heap.size for heap in heaps) // 16)
    if any(heap.free is None for heap in heaps):
        # Without a budget, an eighth is left for the desktop and other programs.
        return sum(heap.size for heap in heaps) * 7 // 8
    return max(0, sum(heap.free or 0 for heap in heaps) + held - reserve)
