"""The addresses of live streams: which arguments are one, and how each is opened, shown and named."""

import re
from pathlib import Path
from urllib.parse import quote

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")
STDIN = "-"

_SECRETS = r"(?i)(?<![a-z0-9])(password|passwd|pass|passw|pwd|pw|loginpas|token|secret|key|apikey|auth|sign)=[^&;]*"
_HOST = r"(?:\[[^]/]*\]|[\w.-]+)(?::\d+)?(?:/|$)"
# Users paste passwords as they are, so a login runs to the last @ that lies before a path with a query.
_LOGIN = re.compile(rf"(?<=://)(?!{_HOST})(?:(?!/[^@]*[?&_]\w+=).)*@", re.DOTALL)


def is_stream(argument: str) -> bool:
    scheme, separator, _ = argument.partition("://")
    return scheme.lower() in SCHEMES if separator else webcam_device(argument) is not None


def webcam_device(argument: str) -> str | None:
    """A number means a webcam, as in Darknet, unless a file or folder has that name."""
    if re.fullmatch(r"[0-9]{1,3}", argument) and not Path(argument).exists():
        return f"/dev/video{int(argument)}"
    return argument if re.fullmatch(r"/dev/(video[0-9]+|v4l/.+)", argument) else None


def for_ffmpeg(url: str) -> str:
    """FFmpeg ends the host at the first #, ? or /, even in a password, and knows schemes in lower case only."""
    scheme, _, rest = url.partition("://")
    return _LOGIN.sub(lambda login: _escaped(login[0][:-1]) + "@", f"{scheme.lower()}://{rest}", count=1)


def _escaped(login: str) -> str:
    """Escapes that are already there, such as %23, stay."""
    return re.sub(r"[#?/@\s]|%(?![0-9a-fA-F]{2})", lambda found: quote(found[0], safe=""), login)


def is_ambiguous(url: str) -> bool:
    """Whether an @ that is taken for part of the path may end a password instead."""
    return "@" in re.sub(_SECRETS, "", _LOGIN.sub("", url, count=1))


def without_password(url: str) -> str:
    """A stream's address as it may appear in results and logs. Cameras also take passwords in the query."""
    url = _LOGIN.sub("", url, count=1)
    if re.search(_SECRETS + "@[^&;]*/", url):  # a password lies either before that @ or around it
        return f"{url.partition('://')[0]}://***"
    url = re.sub(_SECRETS, r"\1=***", url)
    return re.sub(r"(?s)(?<=://).*@", "", url)  # me:12/34@camera reads as a host and a path, but may be a login


def camera_name(address: str) -> str:
    """For its files: rtsp://me:secret@10.0.0.5:554/yard/main gives 10.0.0.5-554-yard-main."""
    if device := webcam_device(address):
        return Path(device).name
    place = re.sub(_SECRETS, "", without_password(address).partition("://")[2])
    return "-".join(re.findall(r"\w+(?:\.\w+)*", place))[:60] or "stream"
