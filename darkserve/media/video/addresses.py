"""The addresses of live streams: which arguments are one, and how each is opened and named."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from darkserve.errors import OptionError
from darkserve.redaction import STREAM_SCHEMES, may_hold_login, redact_address, split_login

STDIN = "-"

_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
_ADDRESS_SIGNS = re.compile(
    rf"""://
    | ^(?:{"|".join(STREAM_SCHEMES)})[:;/]+[/\\]  # a mistyped scheme
    | ^(?://)?[^/\\:]{{2,}}:.*@  # a login
    | ^(?://)?(?:\d+(?:\.\d+){{3}}|localhost|[\w.-]+\.[a-z]+):\d+/  # a host and a port
    | [?&]\w+=  # a query""",
    re.IGNORECASE | re.VERBOSE,
)
_HOST_WITH_NO_PORT = re.compile(
    r"(?://)?(\d+(?:\.\d+){3}|localhost|[\w.-]+\.(?:local|lan|home|arpa|internal|com|net|org|io))/", re.IGNORECASE
)
_LONGEST_STEM = 60


def is_stream(argument: str) -> bool:
    return scheme_of(argument) in STREAM_SCHEMES or webcam_device(argument) is not None


def scheme_of(address: str) -> str:
    """In lower case. It is empty for what is no URL."""
    scheme, separator, _ = address.partition("://")
    return scheme.lower() if separator else ""


def looks_like_address(text: str) -> bool:
    """Also one that is mistyped, such as `rtsp:/cam` or `me:secret@cam`."""
    if _ADDRESS_SIGNS.search(text):
        return True
    host = _HOST_WITH_NO_PORT.match(text)
    return host is not None and not os.path.isdir(host[1])  # noqa: PTH112 (people name folders after cameras)


def webcam_device(argument: str) -> str | None:
    """A number means a webcam, as in Darknet, unless a file or folder has that name."""
    if re.fullmatch(r"[0-9]{1,3}", argument) and not Path(argument).exists():
        return f"/dev/video{int(argument)}"
    return argument if re.fullmatch(r"/dev/(video[0-9]+|v4l/.+)", argument) else None


def expand_variables(text: str) -> str:
    """With each ${NAME} taken from the environment. In a login or a setting, a value is escaped as it needs."""
    login, place = split_login(text.partition("://")[2])
    place_start = len(text) - len(place)

    def value_of(variable: re.Match[str]) -> str:
        value = os.environ.get(variable[1])
        if value is None:
            raise OptionError(f"the environment variable {variable[1]} is not set")
        if login and variable.end() < place_start:
            return _escaped(value)
        if scheme_of(text) and text[: variable.start()].endswith("="):
            return _escaped(value, "#&")
        return value

    return _VARIABLE.sub(value_of, text)


def standard_url(address: str) -> str:
    """A URL's host ends at the first #, ? or /, even in a password. FFmpeg knows schemes in lower case only."""
    login, place = split_login(address.partition("://")[2])
    at = "@" if login else ""
    return f"{scheme_of(address)}://{_escaped(login)}{at}{place}"


def _escaped(text: str, reserved: str = "#?/@[]\\") -> str:
    """Escapes that are already there, such as %23, stay."""
    unsafe = rf"[{re.escape(reserved)}\s]|%(?![0-9a-fA-F]{{2}})"
    return re.sub(unsafe, lambda found: quote(found[0], safe=""), text)


def is_ambiguous(address: str) -> bool:
    """Whether an @ that is taken for part of the path may end a password instead."""
    _, place = split_login(address.partition("://")[2])
    return may_hold_login(place)


def source_names(addresses: Iterable[str]) -> list[str]:
    """What results and logs call each camera. Of those that would look alike, the second ends in ` (2)`."""
    names = []
    counts: Counter[str] = Counter()
    for address in addresses:
        name = redact_address(address) if scheme_of(address) else address
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return names


def file_stem(source: str) -> str:
    """For a camera's files, from its name: rtsp://10.0.0.5:554/yard/main gives 10.0.0.5-554-yard-main."""
    device = webcam_device(source)
    if device:
        return Path(device).name
    words = re.findall(r"\w+(?:\.\w+)*", source.rpartition("://")[2])
    return "-".join(words)[:_LONGEST_STEM] or "stream"
