"""The faults of a camera that waiting does not mend, and what to do about each."""

from darkserve.errors import ImageError


class RefusedError(ImageError):
    """The camera was reached, but its login, its certificate or its kind of stream cannot be used."""


def wrong_login() -> RefusedError:
    return RefusedError(
        "Server returned 401 Unauthorized (check the user name and the password. In a password, write % as %25)"
    )


def not_live() -> RefusedError:
    return RefusedError("this is a file, not a live stream; download it first")
