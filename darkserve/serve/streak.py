"""Notices one client that sends image after image, for which the server does best not to sleep."""

import time

from darkserve.serve.settings import Settings, default_workers

GAP_SECONDS = 0.005
LEAST_WORKERS = 3  # fewer tell of a small machine, or of a container's CPU quota


class Streak:
    """True while lone requests follow each other closely.

    A core that has slept is slow to wake and has lost its caches, which such a request pays for at every step. So
    during a streak its worker and its engine poll their sockets. That keeps two cores busy.
    """

    def __init__(self, settings: Settings) -> None:
        self._possible = min(settings.workers, default_workers(len(settings.devices))) >= LEAST_WORKERS
        self._latest = self._end = 0.0

    def note(self, lone: bool) -> None:
        now = time.monotonic()
        self._end = now + GAP_SECONDS if lone and self._possible and now < self._latest + GAP_SECONDS else 0.0
        self._latest = now if lone else 0.0

    def __bool__(self) -> bool:
        return time.monotonic() < self._end
