"""From a setting as people write it to its value. Each error names the flag."""

import re
from collections.abc import Iterable
from contextlib import suppress

from pydantic import ByteSize, TypeAdapter, ValidationError

from darkserve.errors import OptionError
from darkserve.system.resources import usable_memory


def parse_devices(text: str) -> tuple[str, ...]:
    """`cuda:0,1` is short for `cuda:0,cuda:1`."""
    names = [name.strip().lower() for name in str(text).split(",")]
    if len(names) == 1:
        return (names[0],)
    matches = [re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", name) for name in names]
    devices = tuple(f"cuda:{int(match[1])}" for match in matches if match)
    if len(set(devices)) < len(names):
        raise OptionError(f"--device takes one device, or a list of different GPUs such as cuda:0,1, not {text!r}")
    return devices


def parse_origins(given: str | Iterable[str]) -> tuple[str, ...]:
    """As browsers send them: in lower case, with no slash at the end and no default port."""
    text = given if isinstance(given, str) else " ".join(given)
    origins = [origin.removesuffix("/") for origin in text.lower().replace(",", " ").split()]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
            raise OptionError(f"--allow-origin takes a scheme and a host, such as https://example.com, not {origin!r}")
    return tuple(origin.removesuffix(":443" if origin.startswith("https:") else ":80") for origin in origins)


def parse_root_path(text: str) -> str:
    """Empty, or with a first slash and no last one."""
    root = f"/{text.strip().removeprefix('/')}".removesuffix("/")
    if not re.fullmatch(r"(/[\w~-][\w.~-]*)*", root, re.ASCII):
        raise OptionError(f"--root-path takes a proxy's path prefix, such as /vision, not {text!r}")
    return root


def parse_bytes(flag: str, given: str | int, wanted: str = "a size such as 500MB or 8GiB") -> int:
    text = str(given).strip()
    with suppress(ValidationError, OverflowError):
        size = int(TypeAdapter(ByteSize).validate_python(text))
        # A small bare number has lost its unit. The parser would read a prefix of other text, such as "1,5GB".
        if re.fullmatch(r"[0-9.]+ *[a-zA-Z]+|[0-9]{4,}", text) and size > 0:
            return size
    raise OptionError(f"{flag} takes {wanted}, not {given!r}")


def parse_bytes_or_share(flag: str, given: str | float) -> int:
    with suppress(ValueError):
        share = float(given)
        if 0 <= share <= 1:
            return int(share * usable_memory())
    return parse_bytes(flag, str(given), "a size such as 8GB, or a share of RAM from 0 to 1")


def parse_seconds(flag: str, value: float) -> float:
    if not 0 < value <= 86400:
        raise OptionError(f"{flag} takes a number of seconds, more than 0 and at most a day's, not {value:g}")
    return value
