"""How many engine processes a run of `detect` should have. With 1, it has none besides its own."""

import math
from contextlib import suppress
from pathlib import Path

from darkserve.engines.choose import free_gpu_bytes
from darkserve.media.inputs import STDIN, Inputs, is_video
from darkserve.runtime.runner import Runner
from darkserve.serve.sizing import (
    CAMERAS_PER_ENGINE,
    CORES_PER_ENGINE,
    TRACKED_CAMERAS_PER_ENGINE,
    camera_engines_that_fit,
)
from darkserve.streams.video_files import MOST_VIDEOS
from darkserve.system.resources import usable_cores

VIDEOS_PER_ENGINE = 4
LEAST_VIDEO_BYTES = 64 << 20  # for each process. Less is done before it has started.


def wanted_engines(inputs: Inputs, track: bool) -> int:
    """On a GPU, as far as the inputs and the cores say."""
    sizes = list(filter(None, map(video_bytes, inputs.files)))
    for_videos = min(min(len(sizes), MOST_VIDEOS) // VIDEOS_PER_ENGINE, sum(sizes) // LEAST_VIDEO_BYTES)
    for_cameras = math.ceil(len(inputs.streams) / (TRACKED_CAMERAS_PER_ENGINE if track else CAMERAS_PER_ENGINE))
    return max(1, min(max(for_videos, for_cameras), usable_cores() // CORES_PER_ENGINE))


def engines_that_fit(wanted: int, runner: Runner, second: Runner | None = None) -> int:
    gpu = runner.engine.gpu_index
    if gpu is None or wanted <= 1:
        return 1
    weights = sum(each.engine.weight_bytes for each in (runner, second) if each)
    return max(1, min(wanted, camera_engines_that_fit(free_gpu_bytes(gpu), weights)))


def videos_at_once(inputs: Inputs) -> int:
    """In all the engines."""
    return min(sum(video_bytes(name) > 0 for name in inputs.files), MOST_VIDEOS)


def video_bytes(name: str) -> int:
    """0 for an input that stays in the parent: an image, standard input, a pipe, or a file that cannot be read."""
    with suppress(OSError, ValueError):
        if is_video(name) and name != STDIN and Path(name).is_file():
            return Path(name).stat().st_size
    return 0
