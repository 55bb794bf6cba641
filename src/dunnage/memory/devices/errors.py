"""The errors of devices."""


class DeviceError(RuntimeError):
    """A GPU, or its driver, is missing or has failed."""


class OutOfDeviceMemoryError(DeviceError, MemoryError):
    """A GPU has no room for an allocation."""
