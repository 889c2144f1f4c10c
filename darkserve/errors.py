"""Every error that darkserve raises on purpose. A message names the cause and, where there is one, the cure."""

from darkserve.redaction import redact


class DarkserveError(Exception):
    """The base of all darkserve's errors. An address in its message loses its secrets."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redact(argument) if isinstance(argument, str) else argument for argument in arguments))


class ModelError(DarkserveError):
    """A model's files are missing, ambiguous, broken or unsupported."""


class ImageError(DarkserveError):
    """An image cannot be read."""


class ImageTooLargeError(ImageError):
    """An image has more pixels than the limit."""


class ChannelsError(ImageError):
    """Pixels were decoded for another number of channels than the model takes."""


class OptionError(DarkserveError):
    """An argument or option has a value that cannot be used."""


class WrongTaskError(DarkserveError):
    """A detector was asked to classify, or the reverse."""


class DeviceError(DarkserveError):
    """The device is missing, unusable or has failed."""


class DeviceMemoryError(DeviceError):
    """The device has too little free memory. It is still usable."""


def root_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
