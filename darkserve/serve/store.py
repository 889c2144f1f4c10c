"""One device's models: which are on it, which wait in shadow buffers, and which only on disk."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from darkserve.errors import DarkserveError, DeviceError, DeviceMemoryError, ModelError
from darkserve.runner import Runner
from darkserve.serve.errors import NotReadyError
from darkserve.serve.heap import trim_heap
from darkserve.serve.messages import Card, State, Version
from darkserve.serve.metrics import Metrics
from darkserve.serve.settings import Settings, human
from darkserve.serve.shadows import Shadows
from darkserve.serve.source import Parsed, Source

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(eq=False)
class Loaded:
    """One version of a model, on the device or in a shadow buffer."""

    runner: Runner
    leases: int = 0
    available: bool = False  # on the device, and not about to leave it
    last_used: float = 0.0
    weight_bytes: int = 0  # when it was last on the device
    just_came: bool = True  # to the device, and has not answered yet
    settling: bool = False


class Store:
    """A batch holds a lease on its model, and a leased model stays on the device."""

    def __init__(self, settings: Settings, device: str, metrics: Metrics, announce: Callable[..., None]) -> None:
        self._settings, self._device, self._metrics, self._announce = settings, device, metrics, announce
        self._shadows = Shadows(settings)
        self.sources: dict[str, Source] = {}
        self.cards: dict[str, Card] = {}
        self._loaded: dict[str, Loaded] = {}
        self._leases = threading.Condition()
        self._moving = threading.RLock()  # whoever moves weights on or off the device; may wait for leases to end
        self._reading = threading.Lock()  # so that an older reading of a model's files cannot replace a newer one
        # Apart, so that a return does not queue behind the reading of files.
        self._returns, self._loads = ThreadPoolExecutor(1, "return"), ThreadPoolExecutor(1, "load")

    def add(self, source: Source) -> None:
        self.sources[source.name] = source
        self._publish(Card(source.name))

    def try_lease(self, name: str) -> Loaded | None:
        """The model, if it is on the device. This never waits."""
        with self._leases:
            model = self._loaded.get(name)
            if not (model and model.available):
                return None
            model.leases += 1
            return model

    def release(self, model: Loaded) -> None:
        grown = model.runner.engine.weight_bytes > model.weight_bytes  # an overflow has brought the fp32 master up
        with self._leases:
            model.leases -= 1
            model.last_used = time.monotonic()
            self._leases.notify_all()
            if (grown or model.just_came) and not model.settling:
                model.just_came, model.settling = False, True
                self._returns.submit(self._settle, model)

    def fetch(self, name: str) -> Future[Loaded]:
        """A lease on a model that has left the device."""
        return (self._returns if name in self._loaded else self._loads).submit(self._fetch, name)

    def load(self, name: str) -> None:
        """Read a model's files, warm it, and put it in the place of any older version, which stays if this fails."""
        self.release(self._load(name))
        self._returns.submit(lambda: None).result()  # until it has settled

    def evict_idle(self) -> bool:
        """Free some device memory, if that needs no waiting. For one who holds a lease."""
        if not self._moving.acquire(blocking=False):
            return False
        try:
            return self._evict_one(idle_only=True)
        finally:
            self._moving.release()

    def _fetch(self, name: str) -> Loaded:
        try:
            with self._moving:
                if leased := self.try_lease(name):
                    return leased
                if model := self._loaded.get(name):
                    return self._bring_back(model)
            return self._load(name)
        except DeviceMemoryError as error:
            raise NotReadyError(f"The device has no memory for {name} just now: {error}") from None
        except ModelError as error:
            raise NotReadyError(f"{name} could not be loaded: {error}") from None

    def _bring_back(self, model: Loaded) -> Loaded:
        self._make_room(model.weight_bytes)
        with self._timed("return", model):
            self._evicting(lambda: self._shadows.unpark(model.runner))
            model.weight_bytes = model.runner.engine.weight_bytes
        with self._leases:
            model.available = model.just_came = True
            model.leases += 1
        self._describe(model, "ready")
        return model

    def _load(self, name: str) -> Loaded:
        started = time.monotonic()
        try:
            with self._reading:
                parsed = self.sources[name].read()
                with self._moving:
                    model = self._open(name, parsed)
                    self._swap_in(model)
        except Exception as error:
            if isinstance(error, DeviceError) and not isinstance(error, DeviceMemoryError):
                raise
            if not isinstance(error, DarkserveError | OSError):
                log.exception("%s: loading failed", name)
            card = self.cards[name]
            self._publish(card._replace(state=card.state if card.version else "failed", error=str(error)))
            raise ModelError(str(error)) from None
        self._metrics.moves("load").observe(time.monotonic() - started)
        self._metrics.moved_bytes("load").inc(model.weight_bytes)
        trim_heap()
        return model

    def _open(self, name: str, parsed: Parsed) -> Loaded:
        budget = self._settings.gpu_memory
        if budget and parsed.likely_bytes // 4 > budget:  # too large in any precision: spare the others their eviction
            raise ModelError(f"{name} cannot fit: its weights alone are larger than --gpu-memory, {human(budget)}")
        self._make_room(parsed.likely_bytes)
        runner = self._evicting(lambda: parsed.open(self._device))
        engine = runner.engine
        try:
            self._evicting(lambda: engine.warm(self._settings.max_batch))
            if budget and engine.weight_bytes + engine.workspace_bytes > budget:
                raise ModelError(
                    f"{name} cannot fit: it needs {human(engine.weight_bytes)} for weights and "
                    f"{human(engine.workspace_bytes)} of workspace, and --gpu-memory is {human(budget)}. "
                    "Raise that, or lower --max-batch"
                )
        except DeviceMemoryError as error:
            runner.close()
            raise ModelError(f"{name} cannot fit on {self._device}: {error}. Lower --max-batch") from None
        except ModelError:
            runner.close()
            self._make_room(0)  # the shared workspace may have grown for it
            raise
        return Loaded(runner, leases=1, available=True, weight_bytes=engine.weight_bytes)

    def _swap_in(self, model: Loaded) -> None:
        name = model.runner.name
        with self._leases:
            old, self._loaded[name] = self._loaded.get(name), model
        self.cards[name] = self.cards[name]._replace(version=_version(model.runner), error=None)
        self._describe(model, "ready")
        if old:
            self._wait_until_idle(old)
            old.runner.close()
            self._shadows.forget(old.runner)
        self._make_room(0, keep=model)

    def _settle(self, model: Loaded) -> None:
        """What can wait until a model that has come, or grown, has answered."""
        with self._moving:
            model.settling = False
            if model.available:
                model.weight_bytes = model.runner.engine.weight_bytes
                self._make_room(0, keep=model)
                self._shadows.settle(other.runner for other in self._residents())
                self._describe(model, "ready")

    def _residents(self) -> list[Loaded]:
        return [model for model in self._loaded.values() if model.runner not in self._shadows.parked]

    def _workspace_bytes(self) -> int:
        return max((model.runner.engine.workspace_bytes for model in list(self._loaded.values())), default=0)

    def _make_room(self, size: int, keep: Loaded | None = None) -> None:
        if (budget := self._settings.gpu_memory) is None:
            return
        spare = budget - size - self._workspace_bytes()
        while sum(model.weight_bytes for model in self._residents()) > spare:
            if not self._evict_one(keep=keep):
                return

    def _evicting(self, allocate: Callable[[], T]) -> T:
        """Other programs use the device too, so it may be full before the budget is."""
        while True:
            try:
                return allocate()
            except DeviceMemoryError:
                if not self._evict_one():
                    raise

    def _evict_one(self, *, idle_only: bool = False, keep: Loaded | None = None) -> bool:
        """The least recently used idle model goes. If all are busy, one takes no new batch, and goes when idle."""
        with self._leases:
            models = [m for m in self._loaded.values() if m.available and m is not keep]
            model = min(models, key=lambda m: (m.leases > 0, m.last_used), default=None)
            if model is None or (idle_only and model.leases):
                return False
            self._wait_until_idle(model)
        with self._timed("eviction", model):
            if not (parked := self._shadows.park(model.runner)):
                del self._loaded[model.runner.name]
                model.runner.close()
        self._describe(model, "shadow" if parked else "disk")
        return True

    def _wait_until_idle(self, model: Loaded) -> None:
        with self._leases:
            model.available = False
            self._leases.wait_for(lambda: not model.leases)

    @contextmanager
    def _timed(self, move: str, model: Loaded) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._metrics.moves(move).observe(time.monotonic() - started)
        self._metrics.moved_bytes(move).inc(model.weight_bytes)

    def _describe(self, model: Loaded, state: State) -> None:
        weight_bytes = model.weight_bytes if state == "ready" else 0
        card = self.cards[model.runner.name]
        shadow_bytes, standby_bytes = self._shadows.parked.get(model.runner, 0), sum(self._shadows.standby.values())
        card = card._replace(state=state, weight_bytes=weight_bytes, shadow_bytes=shadow_bytes)
        self._publish(card, workspace_bytes=self._workspace_bytes(), standby_bytes=standby_bytes)

    def _publish(self, card: Card, **changes: int) -> None:
        self.cards[card.name] = card
        self._announce(card, **changes)


def _version(runner: Runner) -> Version:
    channels, height, width = runner.graph.input_shape
    labels, precision = runner.labels.names, runner.engine.precision
    task, shape = str(runner.task), (channels, height, width)
    return Version(runner.version, task, shape, labels, precision, runner.defaults, runner.takes_jpeg())
