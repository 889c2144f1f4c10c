"""The ways in which a server refuses a request, beyond those of a model."""

from darkserve.errors import DarkserveError


class UnknownModelError(DarkserveError):
    """No model has the name."""


class NotFoundError(DarkserveError):
    """There is no such stream or snapshot."""


class TooLargeError(DarkserveError):
    """A request is past a limit, and would be on any server with the same flags."""


class OverloadedError(DarkserveError):
    """The queue or the memory for requests is full just now."""


class NotReadyError(DarkserveError):
    """The engine or the model cannot answer just now."""


class DeadlineError(DarkserveError):
    """A request waited too long, or its client left."""


class InternalError(DarkserveError):
    """A fault of ours. The message is for the log, not for the client."""


class QuarantinedError(DarkserveError):
    """A request has crashed or hung an engine twice."""
