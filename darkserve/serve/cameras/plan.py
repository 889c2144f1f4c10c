"""Which engine runs which camera."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from darkserve.serve.sizing import CAMERAS_BESIDE_REQUESTS, TRACKED_CAMERAS_PER_ENGINE
from darkserve.streams.alerts import AlertSettings
from darkserve.streams.cameras_file import CameraConfig


class PlannedCamera(NamedTuple):
    config: CameraConfig  # with its model's name
    id: int  # it is never used again
    engine: int  # the place of its slot among all


class Plan(NamedTuple):
    """The last good file, as it runs."""

    cameras: dict[str, PlannedCamera]
    alerts: AlertSettings | None = None
    next_id: int = 0

    def updated(
        self, configs: Sequence[CameraConfig], alerts: AlertSettings, shared: Sequence[int], dedicated: Sequence[int]
    ) -> "Plan":
        """A camera keeps its engine and its id. New ones go to the engines with the fewest.

        `shared` are the engines that answer requests, and `dedicated` those that may be started for cameras alone.
        """
        loads = Counter(self.cameras[config.name].engine for config in configs if config.name in self.cameras)
        engines = _engines_for(len(configs), loads, shared, dedicated)
        next_id = self.next_id
        cameras = {}
        for config in configs:
            if config.name in self.cameras:
                cameras[config.name] = self.cameras[config.name]._replace(config=config)
                continue
            engine = min(engines, key=loads.__getitem__)
            cameras[config.name] = PlannedCamera(config, next_id, engine)
            loads[engine] += 1
            next_id += 1
        return Plan(cameras, alerts, next_id)


def _engines_for(total: int, loads: Counter[int], shared: Sequence[int], dedicated: Sequence[int]) -> Sequence[int]:
    """A few cameras share the requests' copy of the model. More would fight the requests for one GIL."""
    if not dedicated or total <= CAMERAS_BESIDE_REQUESTS * len(shared):
        return shared
    rest = total - sum(loads[engine] for engine in shared)
    return dedicated[: max(1, math.ceil(rest / TRACKED_CAMERAS_PER_ENGINE))]
