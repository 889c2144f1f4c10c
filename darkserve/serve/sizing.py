"""How many processes a server has, unless the flags say."""

import sys

from darkserve.system.resources import usable_cores, usable_memory

CORES_PER_ENGINE = 2
WORKERS_PER_ENGINE = 4  # fewer cannot keep one engine busy
RAM_PER_ENGINE = 4 * 10**9  # CUDA's libraries, pinned buffers, and those workers with their requests
MOST_ENGINES = 4
MOST_WORKERS = 16  # for each device


def default_workers(devices: int, engines: int | None) -> int:
    """The cores that the engines leave, up to five eighths of all: more only slow an engine."""
    cores = usable_cores()
    left = cores - 1 - CORES_PER_ENGINE * devices * (engines or 1)
    spare = min(left, cores * 5 // 8, MOST_WORKERS * devices)
    if sys.platform != "linux":  # forking is safe on Linux alone
        spare = 0
    least = max(devices - 1, 1 if engines and engines > 1 else 0)
    return max(spare, least)


def most_engines(devices: int, workers: int) -> int:
    """How many engines on each device the host has room for, and its workers can keep busy."""
    by_cores = (usable_cores() - workers) // CORES_PER_ENGINE
    in_all = min(by_cores, workers // WORKERS_PER_ENGINE, usable_memory() // RAM_PER_ENGINE)
    return max(1, min(in_all // devices, MOST_ENGINES))
