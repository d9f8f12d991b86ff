"""The contract between the runtime and a backend.

A backend module has one function, `adapters() -> list[Adapter]`, which raises `NoDeviceError`, saying
what to install, when it finds none. The runtime holds a lock round every call into a backend.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from shadegrad.core.errors import DeviceError
from shadegrad.core.limits import Limits
from shadegrad.core.module import ParamLayout
from shadegrad.runtime.backends.statistics import Statistics

MAX_BATCH = 64
"""Dispatches in one submission."""
MAX_IN_FLIGHT = 4
"""The runtime waits until fewer submissions than this are running before it submits another."""
UPLOAD_BYTES = 4 << 20
"""What one submission uploads at most."""
STAGING_BUFFERS = 2
"""For reads: the device fills one while the host empties the other."""
READ_BYTES = 4 << 20
"""The size of each."""
ONE_UNIFORM = ParamLayout()
"""How our own kernels take their parameters."""
AMD, INTEL, NVIDIA, QUALCOMM = 0x1002, 0x8086, 0x10DE, 0x5143
"""Values of `Adapter.vendor_id`."""

Kind = Literal["discrete", "integrated", "virtual", "other", "software"]
Buffer = Any
"""A backend's own handle; hashable by identity."""
Region = tuple[Buffer, int, int]
"""A buffer, and an offset and a size in bytes."""
Bindings = tuple[Region, ...]
"""The storage bindings 0 to n-1."""
Pipeline = Any
Recording = Any


class Dispatch(NamedTuple):
    pipeline: Pipeline
    bindings: Bindings
    params: bytes
    """The blocks of its `ParamLayout`; a multiple of 16 bytes, the same for every use of a pipeline."""
    groups: int
    barrier: bool
    """It conflicts with a dispatch since the last barrier of this submission."""
    yz: tuple[int, int] = (1, 1)
    """The grid's other axes."""


class Backend(ABC):
    """One open device. Writes, submissions and reads take effect in the order they are made.

    Sizes and offsets are multiples of 4 and sizes are never 0. Any call may raise `DeviceLostError`.
    """

    language: ClassVar[Literal["spirv", "wgsl"]]
    uniform_params: ClassVar[bool] = True
    """False where the parameter block has to be one more storage buffer."""
    asynchronous: ClassVar[bool] = True
    """False where a submission has ended by the time its call returns."""
    compile_only = False

    def run_nothing(self) -> None:
        """From here on pipelines are made and commands recorded, but no dispatch is started."""
        self.compile_only = True

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """A buffer with any content, or `OutOfMemoryError`."""

    def allocate_host(self, nbytes: int) -> Buffer:
        """As `allocate`, but in the system's memory. It needs the feature "host_memory"."""
        raise DeviceError("this backend cannot bind host memory")

    @abstractmethod
    def free(self, buffer: Buffer) -> None:
        """Give back a buffer. The device is idle."""

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, data: memoryview) -> None:
        """Upload bytes, which the caller may change as soon as this returns."""

    @abstractmethod
    def start_read(self, staging: int, regions: Sequence[Region], cleared: Sequence[Region] = ()) -> None:
        """Copy regions end to end into a staging buffer, then fill `cleared` with zeros, and do not wait.

        This is one submission. It replaces an earlier read through the same staging buffer.
        """

    @abstractmethod
    def finish_read(self, staging: int, into: memoryview, timeout: float) -> bool:
        """Wait up to `timeout` seconds for a read, but for nothing after it, and copy out its bytes.

        It may be repeated, also after a `KeyboardInterrupt`.
        """

    @abstractmethod
    def compile(
        self,
        code: bytes | str,
        writable: Sequence[bool],
        robust: bool = True,
        params: ParamLayout = ONE_UNIFORM,
    ) -> Pipeline:
        """A pipeline for the entry point `main`, with one storage binding per item of `writable`.

        Without `robust` the code is known to stay inside its bindings, and bounds checks may be left out.
        Raises `ShaderError` with the compiler's message, in which a line reads `wgsl:LINE:COLUMN`, and
        `LimitError` if the code needs what the device lacks.
        """

    def destroy(self, pipeline: Pipeline) -> None:  # noqa: B027
        """Give back a pipeline that no recording holds. The device is idle."""

    def statistics(self, pipeline: Pipeline) -> Statistics | None:
        """What the driver's compiler says of it, if anything. It may take as long as compiling."""
        return None

    def listings(self, pipeline: Pipeline) -> dict[str, str]:
        """The forms that the driver's compiler gave it, by their names."""
        return {}

    @abstractmethod
    def submit(self, dispatches: Sequence[Dispatch], timed: bool = False) -> None:
        """Start 1 to `MAX_BATCH` dispatches, after everything before them, and do not wait."""

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        """Prepare any number of dispatches to be replayed. Their buffers live until it is discarded.

        `Dispatch.barrier` counts from the start of the recording.
        """
        return tuple(dispatches)

    def replay(self, recording: Recording) -> None:
        """Start a recording as one submission, after everything before it, and do not wait."""
        for start in range(0, len(recording), MAX_BATCH):
            self.submit(recording[start : start + MAX_BATCH])

    def discard(self, recording: Recording) -> None:  # noqa: B027
        """Give back what a recording holds. The device is idle."""

    @abstractmethod
    def wait(self, timeout: float, running: int = 0) -> bool:
        """Wait up to `timeout` seconds until at most `running` submissions are unfinished.

        With `running` 0, true means that the device is idle, uploads included. A `KeyboardInterrupt`
        anywhere in here leaves the backend usable.
        """

    @abstractmethod
    def elapsed(self) -> float:
        """Device seconds of the last timed submission. The device is idle and has `timestamps`."""


class Heap(NamedTuple):
    size: int
    free: int | None
    """What is left of this process's budget, where the driver keeps one."""
    local: bool


@dataclass(frozen=True)
class Adapter:
    """A device that a backend could open."""

    name: str
    kind: Kind
    vendor_id: int
    driver: str
    """Name and version, such as "Mesa 22.3.6 (LLVM 15.0.6)"."""
    limits: Limits
    """As the driver reports them. The runtime adds known faults and measures the subgroup size."""
    open: Callable[[Limits], Backend]
    """Opens the device with just the features that these limits list."""
    device_id: int = 0
    """The model, as its vendor numbers it."""
    heaps: Callable[[], list[Heap]] | None = None
    """Those that can hold tensors, as they are now."""
    gpu_ids: frozenset[bytes] = frozenset()
    """Adapters that share one of these are the same GPU."""
    driver_rank: int = 0
    """Among the drivers of one GPU, the lowest is the best."""
    has_matrix_units: bool = False
    """Whether or not this backend can use them."""
