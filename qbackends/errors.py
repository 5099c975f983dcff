"""Every error and warning that qbackends raises."""

import warnings


class Error(Exception):
    """The base of every qbackends error."""


class UsageError(Error, ValueError, TypeError):
    """An argument that cannot be used: an unknown scheme, a wrong kind of object."""


class InputError(Error, ValueError, TypeError, RuntimeError):
    """A layer's input has the wrong shape, dtype or device.

    It is a ``RuntimeError`` too, because that is what ``nn.Linear`` raises.
    """


class WeightError(Error, ValueError, RuntimeError):
    """A weight cannot be quantized, or its packed tensors do not fit together."""


class BackendError(Error, RuntimeError, ValueError):
    """A backend is unknown, refuses a layer, or failed with none left to fall back on."""


class CheckpointError(Error, ValueError, OSError):
    """A checkpoint cannot be read, or a format cannot hold a model."""


class CalibrationError(Error, ValueError):
    """Calibration data is unusable, or gives activations that are not finite."""


class QuantWarning(UserWarning):
    """The result is usable, but not quite what was asked for."""


def warn(message: str, stacklevel: int = 2) -> None:
    """Issue a QuantWarning. ``stacklevel`` counts from the caller, as in ``warnings.warn``."""
    warnings.warn(message, QuantWarning, stacklevel=stacklevel + 1)


def describe(error: BaseException) -> str:
    """Someone else's exception as one phrase, for quoting in our own messages."""
    return f"{type(error).__name__}: {error}".strip().removesuffix(":")
