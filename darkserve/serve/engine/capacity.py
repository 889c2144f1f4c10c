"""How many engines a card should have, which only an engine that has loaded its models can tell."""

from collections.abc import Sequence

from darkserve.engines.choose import free_gpu_bytes
from darkserve.runtime.costs import SMALL_NETWORK_SECONDS, seconds_per_image
from darkserve.runtime.runner import Runner
from darkserve.serve.sizing import camera_engines_that_fit

ENGINE_OVERHEAD_BYTES = 2 * 10**9  # a CUDA context, kernels and staging buffers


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
    return count if count > 1 and all(seconds_per_image(each) < SMALL_NETWORK_SECONDS for each in runners) else 1


def room_for_camera_engines(runners: Sequence[Runner], most: int) -> int:
    """How many engines that run only cameras the card has room for. The CPU gains nothing from them."""
    gpu = runners[0].engine.gpu_index if runners and most else None
    if gpu is None:
        return 0
    weights = max(runner.engine.weight_bytes for runner in runners)
    return min(most, camera_engines_that_fit(free_gpu_bytes(gpu), weights))
