"""How many processes a server has, unless the flags say."""

import sys

from darkserve.system.resources import usable_cores


def default_workers(devices: int, engines: int | None) -> int:
    """The cores that the engines leave, up to half: more only slow an engine. Forking is safe on Linux alone."""
    cores = usable_cores()
    spare = min(cores - 1 - 2 * devices, cores // 2, 16 * devices) if sys.platform == "linux" else 0
    least = max(devices - 1, 1 if engines and engines > 1 else 0)
    return max(spare, least)
