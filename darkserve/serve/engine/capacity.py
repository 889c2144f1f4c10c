"""How many engines a card should have, which only an engine that has loaded its models can tell."""

import time
from collections.abc import Sequence

import numpy as np

from darkserve.engines.choose import free_gpu_bytes
from darkserve.errors import DeviceMemoryError, ModelError
from darkserve.options import ClassifyOptions, DetectOptions
from darkserve.runtime.runner import Runner

# For each image of a full batch. Below this, an engine's Python takes about as long as its network, or longer.
SMALL_NETWORK_SECONDS = 120e-6
ENGINE_OVERHEAD_BYTES = 2 * 10**9  # a CUDA context, kernels and staging buffers
_TRIES = 3


def useful_engines(runners: Sequence[Runner], most: int, budget: int | None) -> int:
    """One, unless the networks are small and more fit: in half of the card's free memory, and in any budget."""
    gpu = runners[0].engine.gpu_index if runners else None
    if gpu is None:  # an engine on the CPU uses every core
        return 1
    weights = sum(runner.engine.weight_bytes for runner in runners)
    workspace = max(runner.engine.workspace_bytes for runner in runners)
    needed = 2 * weights + workspace  # during a reload, two versions are on the card
    count = min(most, 1 + free_gpu_bytes(gpu) // 2 // (needed + ENGINE_OVERHEAD_BYTES))
    if budget:
        count = min(count, budget // needed)
    return count if count > 1 and all(map(_is_small, runners)) else 1


def _is_small(runner: Runner) -> bool:
    images = [np.zeros((32, 32, runner.channels), np.uint8)] * runner.max_batch
    options = DetectOptions(threshold=1) if runner.task == "detect" else ClassifyOptions()
    for _ in range(_TRIES):  # another program may slow one
        started = time.perf_counter()
        try:
            runner.run(images, options)
        except (ModelError, DeviceMemoryError):
            return False
        if time.perf_counter() - started < SMALL_NETWORK_SECONDS * len(images):
            return True
    return False
