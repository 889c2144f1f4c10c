"""One engine's shadow buffers, and their share of --shadow-memory."""

import logging
from collections.abc import Iterable
from contextlib import suppress

from darkserve.errors import DeviceMemoryError
from darkserve.runtime.runner import Runner
from darkserve.serve.ipc.state import EngineSlot
from darkserve.serve.settings import Settings, human

log = logging.getLogger(__name__)


class Shadows:
    """Holds the evicted models' weights on the host.

    Pinning a buffer takes many times as long as a return, and most returns must first evict. So while any model is
    parked, those on the device have their buffers on standby, as far as the cap allows.
    """

    def __init__(self, settings: Settings, slot: EngineSlot) -> None:
        self._settings = settings
        self._slot = slot
        self._warned_of_cap = False
        self.parked: dict[Runner, int] = {}  # the bytes of each
        self.standby: dict[Runner, int] = {}

    @property
    def _cap(self) -> int:
        return self._settings.shadow_memory // len(self._settings.devices) // self._slot.engines_on_device

    def park(self, runner: Runner) -> bool:
        """Moves a model off the device. False if there is no room for its buffer."""
        if sum(self.parked.values()) + runner.engine.shadow_bytes <= self._cap:
            while not self._make(runner) and self.standby:
                self._drop(next(iter(self.standby)))
            if runner not in self.standby:
                log.warning("%s: the host has no memory for its shadow buffer", runner.name)
        elif not self._warned_of_cap:
            self._warned_of_cap = True
            log.warning(
                "Shadow buffers have reached --shadow-memory (%s), so some models will come back from disk",
                human(self._settings.shadow_memory),
            )
        if runner in self.standby:
            runner.engine.park()
            self.parked[runner] = self.standby.pop(runner)
        return runner in self.parked

    def unpark(self, runner: Runner) -> None:
        runner.engine.unpark()
        self.standby[runner] = self.parked.pop(runner)

    def forget(self, runner: Runner) -> None:
        """Closing it has freed its buffer."""
        self.parked.pop(runner, None)
        self.standby.pop(runner, None)

    def settle(self, residents: Iterable[Runner]) -> None:
        """Makes the standby buffers or, once no model is parked, frees them."""
        for runner in residents:
            if self.parked:
                self._make(runner)
            elif runner in self.standby:
                self._drop(runner)

    def _make(self, runner: Runner) -> bool:
        """Makes its standby buffer if there is room, and says whether it has one."""
        size = runner.engine.shadow_bytes
        held = sum(self.parked.values()) + sum(self.standby.values())
        if runner not in self.standby and held + size <= self._cap:
            with suppress(MemoryError, DeviceMemoryError):
                runner.engine.keep_shadow(True)
                self.standby[runner] = size
        return runner in self.standby

    def _drop(self, runner: Runner) -> None:
        runner.engine.keep_shadow(False)
        del self.standby[runner]
