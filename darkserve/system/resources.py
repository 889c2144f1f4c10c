"""The cores, memory and file descriptors that this process may use. A container has fewer than its machine."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

if sys.platform != "win32":
    import resource

PROC = Path("/proc/self")
MEMINFO = Path("/proc/meminfo")


def usable_cores() -> int:
    """The cores that the affinity mask allows, or the cgroup's CPU quota rounded up, whichever is less."""
    return min([_allowed_cores(), *_cpu_quotas()])


def descriptor_limit() -> int:
    """How many files and sockets may be open at once."""
    if sys.platform == "win32":
        return 512  # sockets, in an event loop that uses `select`
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_descriptor_limit() -> None:
    """As far as the system allows. Each connection is a file, and the usual soft limit is 1,024."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def usable_memory() -> int:
    """The bytes of RAM, or the cgroup's memory limit, whichever is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory"):
        limits += _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
    return min(limits)


def available_memory() -> int:
    """The bytes of RAM that are unused, or hold files that Linux would drop. It is 0 on other systems."""
    found = re.search(r"^MemAvailable: +(\d+) kB", _text(MEMINFO), re.MULTILINE)
    return int(found[1]) << 10 if found else 0


def limit_blas_threads() -> None:
    """NumPy's OpenBLAS starts a thread for each core as it is imported, whatever the quota. So call this first."""
    if (cores := usable_cores()) < _allowed_cores() and "OMP_NUM_THREADS" not in os.environ:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", str(cores))


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_quotas() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                yield math.ceil(quota / period)


def _numbers(folder: Path, *names: str) -> list[int]:
    """No limit is `max` in cgroup v2 and -1 in v1. Both are left out, as are the other version's files."""
    return [int(word) for name in names for word in _text(folder / name).split() if word.isdecimal()]


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, whose limits hold too. See cgroups(7) and proc(5)."""
    groups = {}  # by controller; v2 names none
    for line in _text(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for line in _text(PROC / "mountinfo").splitlines():
        fields = [re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field) for field in line.split(" ")]
        match fields:
            case [_, _, _, root, mount_point, *_, "cgroup2", _, _]:
                group = groups.get("")
            case [_, _, _, root, mount_point, *_, "cgroup", _, options] if controller in options.split(","):
                group = groups.get(controller)
            case _:
                continue
        if group and group.is_relative_to(root):  # a container's mount may show only its own part of the tree
            inside = group.relative_to(root)
            yield from (Path(mount_point, folder) for folder in (inside, *inside.parents))


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
