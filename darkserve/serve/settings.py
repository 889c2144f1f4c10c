"""What `darkserve serve` was asked for, checked."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from darkserve.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Sizes are in bytes and times in seconds. The flags' help says what each one means."""

    models: tuple[str, ...]
    models_folder: Path | None
    default_model: str | None
    weights: Path | None
    names: Path | None
    class_map: Path | None
    size: tuple[int, int] | None
    precision: str | None
    watch: bool
    devices: tuple[str, ...]
    workers: int  # 0: everything in one process
    max_batch: int
    gpu_memory: int | None
    shadow_memory: int
    queue_size: int
    deadline: float
    upload_timeout: float
    max_body: int
    max_pixels: int
    request_memory: int
    host: str
    port: int
    api_key: str | None = field(repr=False)
    frigate: bool
    access_log: bool


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def ram() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def default_workers(devices: int) -> int:
    """The cores that the engines leave, up to half: more only slow an engine. Forking is safe on Linux alone."""
    spare = min(cores() - 1 - 2 * devices, cores() // 2)
    return max(0, min(spare, 16 * devices)) if sys.platform == "linux" else 0


def parse_devices(text: str) -> tuple[str, ...]:
    """`cuda:0,1` is short for `cuda:0,cuda:1`."""
    names = [name.strip().lower() for name in text.split(",")]
    if len(names) == 1:
        return (names[0],)
    matches = [re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", name) for name in names]
    devices = tuple(f"cuda:{int(match[1])}" for match in matches if match)
    if len(set(devices)) < len(names):
        raise OptionError(f"--device takes one device, or a list of different GPUs such as cuda:0,1, not {text!r}")
    return devices


def parse_bytes(flag: str, text: str, wanted: str = "a size such as 500MB or 8GiB") -> int:
    with suppress(ValidationError, OverflowError):
        size = int(TypeAdapter(ByteSize).validate_python(text.strip()))
        # A small bare number has lost its unit. The parser would read a prefix of other text, such as "1,5GB".
        if re.fullmatch(r"[0-9.]+ *[a-zA-Z]+|[0-9]{4,}", text.strip()) and size > 0:
            return size
    raise OptionError(f"{flag} takes {wanted}, not {text!r}")


def parse_bytes_or_share(flag: str, text: str) -> int:
    with suppress(ValueError):
        if 0 <= (share := float(text)) <= 1:
            return int(share * ram())
    return parse_bytes(flag, text, "a size such as 8GB, or a share of RAM from 0 to 1")


def human(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True)
