"""What a network costs its GPU, and what follows for the work around it."""

from darkserve.runtime.runner import Runner
from darkserve.system.resources import usable_cores

# For each image of a full batch. Below this, an engine's Python takes about as long as its network, or longer.
SMALL_NETWORK_SECONDS = 100e-6
HOST_SECONDS_PER_PIXEL = 7e-9  # libjpeg-turbo on a slow server's core, for a photo of quality 85
_SHARE_OF_CORES = 0.6  # that decoding may take


def seconds_per_image(runner: Runner) -> float:
    with runner.in_use():
        return runner.engine.time_batch(runner.max_batch) / runner.max_batch


def host_jpeg_pixels(runner: Runner) -> int:
    """The size of JPEG up to which the cores can feed a large network, so that decoding takes nothing from the card.

    It is 0 for a small network, whose limit is the host.
    """
    seconds = seconds_per_image(runner) if runner.takes_jpeg() else 0
    if seconds < SMALL_NETWORK_SECONDS:
        return 0
    return int(seconds * usable_cores() * _SHARE_OF_CORES / HOST_SECONDS_PER_PIXEL)
