"""All that serves one device: it loads the models, runs the batcher's lanes, and watches the files."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from darkserve.engines.choose import choose_device
from darkserve.errors import ModelError
from darkserve.serve.batcher import LANES, Batcher
from darkserve.serve.heap import stop_hoarding
from darkserve.serve.hub import Hub
from darkserve.serve.source import Source, Stamp, find_sources, in_folder
from darkserve.serve.store import Store
from darkserve.serve.wiring import Wiring

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5


class DeviceService:
    def __init__(self, wiring: Wiring, index: int) -> None:
        self._wiring, self._settings, self._asked = wiring, wiring.settings, wiring.settings.devices[index]
        self._hub = Hub(wiring.doors[index], wiring.arenas, self._asked)
        self._failures: queue.SimpleQueue[Exception] = queue.SimpleQueue()
        self._default: str | None = None

    def run(self, on_ready: Callable[[], object], restarted: bool = False) -> NoReturn:
        """Serves until something fails, and raises that. After a restart, no broken model holds back the others."""
        self._in_thread("models", lambda: self._keep_models(on_ready, restarted))
        failure = self._failures.get()
        self._hub.hang_up()
        raise failure

    def _in_thread(self, name: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._failures.put(error)

        threading.Thread(target=guarded, name=name, daemon=True).start()

    def _keep_models(self, on_ready: Callable[[], object], restarted: bool) -> None:
        settings = self._settings
        if sources := find_sources(settings):
            sources[0].read_ahead()  # while CUDA starts
        device = choose_device(self._asked)
        self._store = store = Store(settings, device, self._wiring.metrics, self._hub.announce)
        if settings.default_model or (sources and sources[0].required):
            self._default = sources[0].name
        self._hub.announce(device=device, default=self._default)
        for source in sources:
            store.add(source)
        batcher = Batcher(self._hub, store, self._wiring.metrics, settings)
        for _ in range(LANES):
            self._in_thread("lane", batcher.run_lane)

        for source in sources:
            self._load(source, must=source.required and not restarted)
        if not any(card.version for card in store.cards.values()) and not settings.watch:
            raise ModelError("None of the models could be loaded")
        if settings.workers and device.startswith("cuda"):  # from here on, only a load makes large arrays
            stop_hoarding()
        self._update_readiness()
        on_ready()
        if settings.watch:
            self._watch()

    def _load(self, source: Source, must: bool = False) -> bool:
        started, old = time.monotonic(), self._store.cards[source.name].version
        try:
            self._store.load(source.name)
        except ModelError as error:
            if must:
                raise
            log.error("%s %s: %s", source.name, f"stays at version {old.id}" if old else "is not served", error)
            return False
        new = self._store.cards[source.name].version
        assert new
        log.info(
            "%s: version %s is warm in %s (%.1f s)", source.name, new.id, new.precision, time.monotonic() - started
        )
        return True

    def _update_readiness(self) -> None:
        served = [name for name, card in list(self._store.cards.items()) if card.version]
        if self._default is None and len(served) == 1:  # it stays the default when others come
            self._default = served[0]
            self._hub.announce(default=self._default)  # apart, so that all workers know before any says it is ready
        self._hub.announce(ready=bool(served))

    def _watch(self) -> NoReturn:
        """Polls, since change events do not cross network and container mounts. A change must first come to rest."""
        store = self._store
        seen: dict[str, Stamp] = {}
        while True:
            time.sleep(WATCH_SECONDS)
            with suppress(OSError):  # the folder may be in the middle of being replaced
                for source in in_folder(self._settings):
                    if source.name not in store.sources:
                        store.add(source)
            for name, source in store.sources.items():
                earlier, seen[name] = seen.get(name), source.stamp()
                if earlier == seen[name] != source.tried:
                    self._wiring.metrics.reloads("taken" if self._load(source) else "refused").inc()
                    self._update_readiness()
