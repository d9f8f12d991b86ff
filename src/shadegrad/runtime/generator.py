"""Each device's random state. It lives on the device, so that a replay advances it as an eager call does."""

import secrets
import threading
from weakref import WeakKeyDictionary

import numpy as np

from shadegrad.core.arguments import integer
from shadegrad.core.dtypes import I32, Array
from shadegrad.core.errors import ArgumentError, CaptureError
from shadegrad.core.view import fresh_view
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.executors.current import current
from shadegrad.runtime.executors.dry import DryRun
from shadegrad.runtime.executors.eager import EAGER
from shadegrad.runtime.executors.recording import Recorder
from shadegrad.runtime.recompute import once
from shadegrad.runtime.registry import BUILT_IN
from shadegrad.runtime.tape.fingerprints import set_fingerprint
from shadegrad.runtime.tape.nodes import current_block
from shadegrad.runtime.tensor import Tensor


class _States:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._storages: WeakKeyDictionary[Device, Storage] = WeakKeyDictionary()
        self._seed: int | None = None

    def on(self, device: Device) -> Tensor:
        """It is real storage even in a capture, so that every plan on the device shares it."""
        view = fresh_view((4,), I32, device.limits)
        if device.backend == "planning":
            return Tensor(device, DryRun().allocate(device, view), view)
        with self._lock:
            if device not in self._storages:
                self._storages[device] = EAGER.upload(device, view, self._start())
            return Tensor(device, self._storages[device], view)

    def restart(self, seed: int) -> None:
        with self._lock:
            self._seed = seed
            for device, storage in self._storages.items():
                with device._connection.queue.lock:
                    EAGER.overwrite(device, storage, self._start())

    def _start(self) -> Array:
        """The bytes of the seed, and of a count of no draws."""
        return np.array([secrets.randbits(64) if self._seed is None else self._seed, 0], "<u8").view(np.uint8)


_states = _States()


def seed(n: int) -> None:
    """Restarts the random numbers of every device from `n`, also for the plans that are already captured."""
    value = integer(n, "seed: n")
    if not -(2**63) <= value < 2**64:
        raise ArgumentError(f"seed: n is {n}; give an integer that fits 64 bits")
    if isinstance(current.executor, Recorder):
        raise CaptureError("seed: called inside a capture, which cannot repeat it; call it before the replay")
    once(lambda: _states.restart(value % 2**64))


def next_key(device: Device) -> Tensor:
    """The key of one draw, as i32 [4]. Under `recompute`, the second run gets the first run's keys."""
    current.executor.stay_on(device)
    key: Tensor = once(lambda: BUILT_IN["random_key"].run({"state": _states.on(device)})[0])
    if current_block.get():
        set_fingerprint(key._storage, key._storage.born)
    return key
