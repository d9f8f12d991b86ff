"""Failures that read the same on every backend."""

from collections.abc import Iterator
from contextlib import contextmanager

from shadegrad.core.errors import DeviceError, DeviceLostError, OutOfMemoryError, ShaderError

DISCARDED = "A recording cannot be replayed after it has been discarded"
NEVER_TIMED = "No submission has been timed on this device"
AFTER_A_LOSS = (
    "The driver reset the device, usually because work outlasted its watchdog or memory ran out. "
    "Its tensors are gone: restart the process, and use smaller inputs or a newer driver."
)


def check_buffer_size(nbytes: int, largest: int) -> None:
    if nbytes > largest:
        raise OutOfMemoryError(
            f"A buffer of {nbytes:,} bytes exceeds the device's largest, {largest:,} bytes"
        )


@contextmanager
def blaming_the_shader() -> Iterator[None]:
    """While a driver compiles, any failure but these two is the code's."""
    try:
        yield
    except (OutOfMemoryError, DeviceLostError):
        raise
    except DeviceError as error:
        raise ShaderError(str(error)) from None
