"""How many processes a server has, unless the flags say."""

import sys

from darkserve.system.resources import usable_cores, usable_memory

CORES_PER_ENGINE = 2
WORKERS_PER_ENGINE = 4  # fewer cannot keep one engine busy
RAM_PER_ENGINE = 4 * 10**9  # CUDA's libraries, pinned buffers, and those workers with their requests
MOST_ENGINES = 4
MOST_WORKERS = 16  # for each device
# What one process keeps up with at 30 frames a second, on a slow core.
CAMERAS_PER_ENGINE = 24
TRACKED_CAMERAS_PER_ENGINE = 12
CAMERAS_BESIDE_REQUESTS = 8  # in an engine that answers requests too
MOST_CAMERA_ENGINES = 16  # on each device
CAMERA_ENGINE_BYTES = 1 << 30  # of a card, besides the weights: a context, staging buffers and a workspace


def default_workers(devices: int, engines: int | None, has_cameras: bool = False) -> int:
    """The cores that the engines leave, up to 11 in 16: more only slow an engine.

    Cameras need most of the cores themselves, and always a supervisor.
    """
    cores = usable_cores()
    left = cores - 1 - CORES_PER_ENGINE * devices * (engines or 1)
    spare = min(left, cores * 11 // 16, MOST_WORKERS * devices)
    if has_cameras:
        spare = max(1, min(spare // 2, WORKERS_PER_ENGINE * devices))
    if sys.platform != "linux":  # forking is safe on Linux alone
        spare = 0
    least = max(devices - 1, 1 if engines and engines > 1 else 0)
    return max(spare, least)


def most_engines(devices: int, workers: int) -> int:
    """How many engines on each device the host has room for, and its workers can keep busy."""
    by_cores = (usable_cores() - workers) // CORES_PER_ENGINE
    in_all = min(by_cores, workers // WORKERS_PER_ENGINE, usable_memory() // RAM_PER_ENGINE)
    return max(1, min(in_all // devices, MOST_ENGINES))


def most_camera_engines(devices: int) -> int:
    """How many engines that run only cameras each device may get, by the host's cores."""
    return max(1, min(usable_cores() // CORES_PER_ENGINE // devices, MOST_CAMERA_ENGINES))


def camera_engines_that_fit(free_bytes: int, weight_bytes: int) -> int:
    """In half of a card's free memory."""
    return free_bytes // 2 // (CAMERA_ENGINE_BYTES + weight_bytes)
