"""The faults of a camera, and what to do about each."""

from darkserve.errors import ImageError

_CHECK_HOST = "check the host in its address, and the network"
_CHECK_PATH = "check the path in its address"
_DROPPED = "the connection broke; check the network, and how many viewers the camera allows"
# By how the text of FFmpeg or of the system starts.
_PLAIN_WORDS = {
    "Connection refused": "nothing listens at its address; check the port, and that the camera is on",
    "no answer": f"it does not answer; {_CHECK_HOST}",
    "No route to host": f"it cannot be reached; {_CHECK_HOST}",
    "Network is unreachable": f"it cannot be reached; {_CHECK_HOST}",
    "Name or service not known": f"its name is not known; {_CHECK_HOST}",
    "Temporary failure in name resolution": f"its name cannot be looked up; {_CHECK_HOST}",
    "Input/output error": f"the connection failed; {_CHECK_HOST}",
    "Connection reset by peer": _DROPPED,
    "Broken pipe": _DROPPED,
    "End of file": _DROPPED,
    "Invalid data found": "what it sends is not video; check the scheme, the port and the path in its address",
    "Server returned 400": f"it does not understand the request; {_CHECK_PATH}",
    "Server returned 403": "it forbids this stream; check what the camera allows this user",
    "Server returned 404": f"it has no such stream; {_CHECK_PATH}",
    "Server returned 4XX": f"it refuses the request; {_CHECK_PATH}, and how many viewers the camera allows",
    "Server returned 5": "it is busy, or has a fault of its own",
    "No such file or directory": "there is no such device; check that it is plugged in",
    "Device or resource busy": "another program is using it",
}


def in_plain_words(why: str) -> str:
    """A known text of FFmpeg or of the system follows its meaning in brackets, since people search for it."""
    for start, meaning in _PLAIN_WORDS.items():
        if why.startswith(start):
            return f"{meaning} ({why})"
    return why


class RefusedError(ImageError):
    """The camera was reached, but its login, its certificate or its kind of stream cannot be used."""


def wrong_login() -> RefusedError:
    return RefusedError(
        "Server returned 401 Unauthorized (check the user name and the password. In a password, write % as %25)"
    )


def not_live() -> RefusedError:
    return RefusedError("this is a file, not a live stream; download it first")
