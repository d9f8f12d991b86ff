"""Every error that shadegrad raises on purpose."""


class Error(Exception):
    """Base of all shadegrad errors."""


class ArgumentError(Error, ValueError):
    """An argument has a wrong shape, value or device."""


class ArgumentTypeError(Error, TypeError):
    """An argument has a wrong Python type or element type."""


class OutOfRangeError(ArgumentError, IndexError):
    """An index, target or position lies outside its axis."""


class GradientError(Error, RuntimeError):
    """A gradient cannot be given: there is no rule for it, or what it needs was overwritten or freed."""


class DLPackError(Error, BufferError):
    """Values cannot be exchanged through DLPack in the way that was asked."""


class LimitError(Error):
    """The work cannot be cut into launches that the device accepts."""


class DispatchLimitError(LimitError):
    """The grid, the workgroup or the interface of a user's own shader is past one of the device's limits."""


class ShaderError(Error):
    """A kernel is declared wrongly, or a template or a shader does not compile."""


class CompilerError(Error):
    """glslang is missing, too old or cannot be run."""


class DeviceError(Error):
    """The device or its driver failed."""


class NoDeviceError(DeviceError):
    """No usable device matches the request."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device has too little free memory for an allocation."""


class DeviceLostError(DeviceError):
    """The driver dropped the device; its tensors are gone."""


class ForkError(DeviceError):
    """A forked child tried to use a driver that its parent had loaded."""


class CaptureError(Error, RuntimeError):
    """A function does what a plan cannot repeat, or a plan is called in a state it was not made for."""


class ModelError(Error):
    """A model, its tokenizer or an adapter cannot be found, read or used."""


class DataError(Error, ValueError):
    """A file of tensors or of training data cannot be read or written, or leaves nothing to learn."""


class TrainingError(Error):
    """A run cannot go on. What it saved before is kept."""
