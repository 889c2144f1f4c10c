"""Keeps one engine's models in step with their files: it loads them, tries failed ones again, and does --watch."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

from darkserve.errors import ModelError
from darkserve.serve.engine.on_disk import ModelOnDisk, in_folder
from darkserve.serve.engine.status import StatusBoard
from darkserve.serve.engine.store import Store
from darkserve.serve.ipc.state import EngineSlot, SharedState

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
AWAY_SECONDS = 30  # a folder that is being replaced comes back sooner
FIRST_RETRY_SECONDS = 2
LONGEST_RETRY_SECONDS = 300


class Repository:
    def __init__(
        self,
        shared: SharedState,
        slot: EngineSlot,
        board: StatusBoard,
        store: Store,
        models: Sequence[ModelOnDisk],
        restarted: bool,
    ) -> None:
        self._shared = shared
        self._settings = shared.settings
        self._slot = slot
        self._board = board
        self._store = store
        self._restarted = restarted
        if self._settings.default_model or (models and models[0].required):
            self._shared.set_default_model(models[0].name)
        board.announce(default=self._shared.default_model)
        self._models = models
        self._changing = threading.Lock()  # between `poll` and `require`
        if not slot.cameras_only:
            for on_disk in models:
                store.add(on_disk)

    def require(self, name: str) -> None:
        """An engine that runs only cameras loads a model when one of them first needs it."""
        status = self._board.models.get(name)
        if not self._slot.cameras_only or (status and status.version):
            return
        with self._changing:
            if name in self._store.on_disk:
                return
            on_disk = next((each for each in chain(self._models, self._in_folder()) if each.name == name), None)
            if on_disk:
                self._store.add(on_disk)
                self._load(on_disk)

    def load_all(self) -> None:
        """At the first start, a broken MODEL ends the server. After a restart, it must not hold back the others."""
        for on_disk in self._store.on_disk.values():
            self._load(on_disk, must=on_disk.required and not self._restarted)
        if not (self._served() or self._settings.watch or self._restarted):
            raise ModelError("None of the models could be loaded")
        self._update_readiness()

    def poll(self, stop: threading.Event) -> None:
        """Looks at the files until `stop` is set. Change events would not cross network and container mounts."""
        while not stop.wait(POLL_SECONDS):
            if self._settings.watch and not self._slot.cameras_only:
                self._add_new_models()
            with self._changing:
                for on_disk in list(self._store.on_disk.values()):
                    self._follow(on_disk)

    def _add_new_models(self) -> None:
        for on_disk in self._in_folder():
            if on_disk.name not in self._store.on_disk:
                self._store.add(on_disk)

    def _in_folder(self) -> Iterator[ModelOnDisk]:
        with suppress(OSError):  # the folder may be in the middle of being replaced
            yield from in_folder(self._settings)

    def _follow(self, on_disk: ModelOnDisk) -> None:
        watch = self._settings.watch
        served = self._board.models[on_disk.name].version
        if watch and on_disk.seconds_away() >= AWAY_SECONDS:
            if served or not on_disk.required:
                self._unload(on_disk)
        elif (watch or not served) and (on_disk.has_changed() or time.monotonic() >= on_disk.retry_at):
            taken = self._load(on_disk)
            if self._slot.rank == 0:  # every engine of the device makes the same reload
                self._slot.metrics.record("reloads", "taken" if taken else "refused")
            self._update_readiness()

    def _load(self, on_disk: ModelOnDisk, must: bool = False) -> bool:
        started = time.monotonic()
        old = self._board.models[on_disk.name].version
        on_disk.retry_at = float("inf")
        try:
            loaded = self._store.load(on_disk.name)
        except ModelError as error:
            if must:
                raise
            log.error("%s %s: %s", on_disk.name, f"stays at version {old.id}" if old else "is not served", error)
            if self._restarted and not old:  # it may have served before, so the cause may pass with no file changed
                on_disk.retry_pause = min(2 * on_disk.retry_pause or FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
                on_disk.retry_at = time.monotonic() + on_disk.retry_pause
            return False
        log.info("%s: %s (%.1f s)", on_disk.name, loaded, time.monotonic() - started)
        return True

    def _unload(self, on_disk: ModelOnDisk) -> None:
        why = f"{on_disk.path} has been missing for {AWAY_SECONDS:g} s"
        log.warning("%s is unloaded: %s", on_disk.name, why)
        self._store.unload(on_disk, why)
        self._update_readiness()

    def _served(self) -> list[str]:
        return [name for name, status in self._board.models.items() if status.version]

    def _update_readiness(self) -> None:
        """The only model becomes the default, and stays it. One that is alone after a restart may just be the first."""
        served = self._served()
        may_have_others = self._slot.cameras_only or (self._restarted and len(self._store.on_disk) > 1)
        if len(served) == 1 and not (self._shared.default_model or may_have_others):
            self._shared.set_default_model(served[0])
        self._board.announce(default=self._shared.default_model)  # apart, so that all workers know before any is ready
        self._board.announce(ready=True)
