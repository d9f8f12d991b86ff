"""The processes that share a run under torchrun. All that passes between them goes through gloo."""

import atexit
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import Array
from shadegrad.core.errors import TrainingError
from shadegrad.core.extras import needs
from shadegrad.runtime.discovery import backend_devices, spec_from_environment

_MEETINGS = "shadegrad/meetings"


class LostRank(TrainingError):
    """Another process of the run has failed, or cannot be reached."""


class Ranks:
    """A process on its own. Every rank must make the same calls in the same order."""

    rank, count = 0, 1
    local_count = 1
    """The ranks on this machine."""

    @property
    def leads(self) -> bool:
        """The first rank alone reports progress, and reads and writes checkpoints and results."""
        return self.rank == 0

    def sum(self, values: Array) -> Array:
        return values

    def any(self, flag: bool) -> bool:
        return bool(self.sum(np.array([flag], np.int32))[0])

    def wait(self) -> None:
        self.any(False)

    def from_leader(self, content: bytes) -> bytes:
        # A sum with zeros: one collective serves for everything.
        size = int(self.sum(np.array([len(content) * self.leads], np.int64))[0])
        own = np.frombuffer(content, np.uint8) if self.leads else np.zeros(size, np.uint8)
        return self.sum(own).tobytes()

    def device(self, wanted: sg.Device | str | None) -> sg.Device:
        return sg.device(wanted)


ALONE = Ranks()


def device_for(local_rank: int, wanted: sg.Device | str | None) -> sg.Device:
    """The ranks of a machine take turns over a list of specs, or over a backend's best GPUs."""
    if wanted is None:
        wanted = spec_from_environment()
    if isinstance(wanted, str) and "," in wanted:
        listed = wanted.split(",")
        return sg.device(listed[local_rank % len(listed)])
    best = sg.device(wanted)
    if isinstance(wanted, sg.Device) or ":" in (wanted or "") or best.kind == "software":
        return best
    # An integrated GPU beside discrete ones would hold every step back.
    alike = sum(each.kind == best.kind for each in backend_devices(best.backend))
    _, at, limits = best.spec.partition("@")
    return sg.device(f"{best.backend}:{local_rank % alike}{at}{limits}")


class _Group(Ranks):
    def __init__(self) -> None:
        with needs("torch", "training on the several ranks that WORLD_SIZE asks for"):
            self._torch = importlib.import_module("torch")
        self._distributed = distributed = self._torch.distributed
        try:
            if not distributed.is_initialized():
                self._meet()
            # A group of its own, so that closing it tells the others even if this process lives on.
            self._group = distributed.new_group(backend="gloo")
        except (RuntimeError, ValueError) as error:
            raise TrainingError(
                f"WORLD_SIZE asks for several ranks, but they cannot meet: {_cause(error)}. "
                "Start them with torchrun, or unset it"
            ) from None
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        self.local_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))

    def _meet(self) -> None:
        """Under keys of this meeting's own: over a restart, torchrun's store keeps the old addresses.

        Its count of restarts would not do, as that can differ between machines.
        """
        distributed = self._distributed
        store, rank, count = next(distributed.rendezvous("env://"))
        fresh = distributed.PrefixStore(f"meeting {store.add(_MEETINGS, 0)}", store)
        distributed.init_process_group("gloo", store=fresh, rank=rank, world_size=count)
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        # After this, every rank has read the number.
        distributed.all_reduce(self._torch.zeros(1, device="cpu"))
        store.add(_MEETINGS, 1)

    def device(self, wanted: sg.Device | str | None) -> sg.Device:
        return device_for(int(os.environ.get("LOCAL_RANK", "0")), wanted)

    def sum(self, values: Array) -> Array:
        total = values.copy()
        try:
            self._distributed.all_reduce(self._torch.from_numpy(total), group=self._group)
        except RuntimeError as error:
            raise LostRank(
                f"rank {self.rank} has lost another rank, whose own output may say why ({_cause(error)})"
            ) from None
        return total

    def close(self) -> None:
        self._distributed.destroy_process_group(self._group)
        del self._group


def _cause(error: Exception) -> str:
    """Gloo puts its source line before the cause, and general advice after it."""
    return str(error).partition("\n")[0].split("] ", 1)[-1].partition(". This is")[0].rstrip(".")


@contextmanager
def joined() -> Iterator[Ranks]:
    if os.environ.get("WORLD_SIZE", "").strip() in ("", "1"):
        yield ALONE
        return
    group = _Group()
    try:
        yield group
    finally:
        group.close()
