"""What the runner, the fuzzer and the commands need of a device beyond its public members."""

from collections.abc import Callable, Sequence
from typing import Any

from shadegrad.core.dtypes import Array
from shadegrad.core.launch import Stage
from shadegrad.core.limits import Limits
from shadegrad.core.planner import OpPlan, Slot
from shadegrad.runtime import advice, tuning
from shadegrad.runtime.call import wrap_outputs
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.kernels import CompiledKernel
from shadegrad.runtime.execution.slots import PlannedCall
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.executors.eager import EAGER
from shadegrad.runtime.tensor import Tensor


class Inspector:
    def __init__(self, device: Device) -> None:
        self._device = device

    @property
    def real_limits(self) -> Limits:
        """Whatever profile the device is held to."""
        return self._device._connection.limits

    @property
    def capacity(self) -> int:
        return self._device._connection.pool.capacity

    def rounded(self, size: int) -> int:
        """The bytes that the pool takes for a buffer of this size."""
        return self._device._connection.pool.rounded(size)

    @property
    def faults(self) -> dict[str, str]:
        """The features that were turned off, each with the check that it failed."""
        return self._device._faults or {}

    @property
    def advice(self) -> str | None:
        return advice.unused_matrix_units(self._device._adapter)

    @property
    def tuning_file(self) -> tuning.TuningFile:
        return tuning.TuningFile(self._device.backend, self._device._adapter, self._device.limits)

    @property
    def clock(self) -> str:
        return self._device._connection.queue.clock

    def seconds(self, action: Callable[[], object]) -> float:
        """How long the work that `action` queues takes, by `clock`."""
        return self._device._connection.queue.seconds(action)

    def held_to(self, label: str, limits: Limits) -> Device:
        return self._device._hold_to(label, limits)

    def compiled(self, stage: Stage) -> CompiledKernel:
        return self._device._connection.kernel(stage.shader)

    def release_audited(self) -> None:
        self._device._connection.release_audited()

    def store(self, sizes: Sequence[int], data: Array) -> Storage:
        return self._device._connection.store(sizes, data)

    def download(self, storage: Storage, start: int, end: int) -> Array:
        return storage.download(self._device._connection.queue, start, end)


class PlanRunner:
    """Runs a plan that came from no call, such as one with an audit."""

    def __init__(self, device: Device, plan: OpPlan, inputs: Sequence[Storage]) -> None:
        self._device, self._inputs, self._planned = device, inputs, PlannedCall(plan, len(inputs))
        self.changed_inputs = self._planned.changed_inputs
        for stage in plan.stages:
            if stage.launches:
                device._connection.kernel(stage.shader)

    def run(self, allocate: Callable[[Slot], Storage] | None = None) -> list[Storage]:
        """Gives the storage of every slot."""
        return EAGER.run(self._device, self._planned, list(self._inputs), allocate)

    def results(self, storages: Any) -> tuple[Tensor | None, ...]:
        return wrap_outputs(self._device, self._planned, storages)
