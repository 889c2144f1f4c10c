"""One engine's models: which are on its device, which wait in shadow buffers, and which only on disk."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from darkserve.engines.host import parameter_bytes
from darkserve.errors import DarkserveError, DeviceMemoryError, ModelError
from darkserve.formats.loader import HostModel
from darkserve.options import ClassifyOptions
from darkserve.runtime.batch import ModelLease, is_fatal
from darkserve.runtime.costs import host_jpeg_pixels
from darkserve.runtime.runner import Runner
from darkserve.serve.engine.on_disk import ModelOnDisk
from darkserve.serve.engine.shadows import Shadows
from darkserve.serve.engine.status import StatusBoard
from darkserve.serve.errors import NotReadyError
from darkserve.serve.ipc.messages import ModelStatus, State, Version
from darkserve.serve.ipc.state import QUEUES, EngineSlot
from darkserve.serve.settings import Settings, human
from darkserve.system.heap import trim_heap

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
    first_batch_due: bool = True  # it has come to the device, and has not answered yet
    settling: bool = False  # `_settle` is queued for it


class Store:
    """A batch holds a lease on its model, and a leased model stays on the device."""

    def __init__(
        self, settings: Settings, slot: EngineSlot, board: StatusBoard, fail: Callable[[Exception], None]
    ) -> None:
        self.concurrency = 1  # until a model has been loaded, and its engine has said
        self.on_gpu = False
        self._settings = settings
        self._slot = slot
        self._metrics = slot.metrics
        self._heartbeat = slot.heartbeat
        self._board = board
        self._fail = fail
        self._shadows = Shadows(settings, slot)
        self.on_disk: dict[str, ModelOnDisk] = {}
        self._queues: dict[str, int] = {}
        self._loaded: dict[str, Loaded] = {}
        self._leases = threading.Condition()
        self._moving = threading.RLock()  # whoever moves weights on or off the device; may wait for leases to end
        self._reading = threading.Lock()  # so that an older reading of a model's files cannot replace a newer one
        # Apart, so that a return does not queue behind the reading of files.
        self._returns = ThreadPoolExecutor(1, "return")
        self._loads = ThreadPoolExecutor(1, "load")

    @property
    def _device(self) -> str:
        return self._board.status.device

    @property
    def _budget(self) -> int | None:
        """This engine's share of --gpu-memory."""
        total = self._settings.gpu_memory
        return total and total // self._slot.engines_on_device

    def _budget_text(self) -> str:
        total = human(self._settings.gpu_memory or 0)
        engines = self._slot.engines_on_device
        return total if engines == 1 else f"{total}, shared by {engines} engines (--engines)"

    def close(self) -> None:
        """Frees every model. No batch may be running."""
        self._loads.shutdown(cancel_futures=True)
        self._returns.shutdown(cancel_futures=True)
        for model in self._loaded.values():
            model.runner.close()
        self._loaded.clear()

    def add(self, on_disk: ModelOnDisk) -> None:
        self.on_disk[on_disk.name] = on_disk
        queue = self._queues.setdefault(on_disk.name, len(self._queues) % QUEUES)
        self._board.announce(ModelStatus(on_disk.name, queue, on_disk.required))

    def lease(self, name: str) -> ModelLease | Future[ModelLease]:
        mover = self._returns if name in self._loaded else self._loads
        return self._try_lease(name) or mover.submit(self._fetch, name)

    @contextmanager
    def all_leased(self) -> Iterator[list[Runner]]:
        """Every loaded model, kept on the device. None at all, if some have been evicted."""
        names = [name for name, status in self._board.models.items() if status.version]
        leases = list(filter(None, map(self._try_lease, names)))
        try:
            yield [lease.runner for lease in leases] if len(leases) == len(names) else []
        finally:
            for lease in leases:
                lease.release()

    def load(self, name: str) -> str:
        """Reads a model's files, warms it, and puts it in the place of any older version, which stays if this fails."""
        runner, release = self._load(name)
        release()
        self._returns.submit(lambda: None).result()  # until it has settled
        return f"version {runner.version} is warm in {runner.engine.precision}"

    def unload(self, on_disk: ModelOnDisk, why: str) -> None:
        """Frees a model. One that was named on the command line stays listed, as failed."""
        with self._reading, self._moving:
            model = self._loaded.pop(on_disk.name, None)
            if model:
                self._close(model)
            self._shadows.settle(other.runner for other in self._residents())
            state = "failed" if on_disk.required else "removed"
            self._publish(on_disk.name, state=state, version=None, error=why, weight_bytes=0, shadow_bytes=0)
            on_disk.forget_files()
            if not on_disk.required:
                del self.on_disk[on_disk.name]
        trim_heap()

    def evict_idle(self) -> bool:
        """Frees some device memory, if that needs no waiting. A thread that holds a lease may call it."""
        if not self._moving.acquire(blocking=False):
            return False
        try:
            return self._evict_one(idle_only=True)
        finally:
            self._moving.release()

    def _try_lease(self, name: str) -> ModelLease | None:
        with self._leases:
            model = self._loaded.get(name)
            if not (model and model.available):
                return None
            model.leases += 1
            return ModelLease(model.runner, partial(self._release, model))

    def _release(self, model: Loaded) -> None:
        grown = model.runner.engine.weight_bytes > model.weight_bytes  # an overflow has brought the fp32 master up
        with self._leases:
            model.leases -= 1
            model.last_used = time.monotonic()
            self._leases.notify_all()
            if (grown or model.first_batch_due) and not model.settling:
                model.first_batch_due = False
                model.settling = True
                self._returns.submit(self._settle, model)

    def _fetch(self, name: str) -> ModelLease:
        with self._moving:
            lease = self._try_lease(name)
            if lease:
                return lease
            if name in self._loaded:
                return self._bring_back(self._loaded[name])
        try:
            return self._load(name)
        except ModelError as error:
            raise NotReadyError(f"{name} could not be loaded: {error}") from None

    def _bring_back(self, model: Loaded) -> ModelLease:
        self._make_room(model.weight_bytes)
        started = time.monotonic()
        self._evicting(lambda: self._shadows.unpark(model.runner))
        model.weight_bytes = model.runner.engine.weight_bytes
        self._record_move("return", model, started)
        with self._leases:
            model.available = True
            model.first_batch_due = True
            model.leases += 1
        self._describe(model, "ready")
        return ModelLease(model.runner, partial(self._release, model))

    def _load(self, name: str) -> ModelLease:
        started = time.monotonic()
        with self._reading:
            if name not in self.on_disk:
                raise ModelError("its files are gone")
            try:
                with self._heartbeat.loading():
                    on_host = self.on_disk[name].read()
                with self._moving:
                    model = self._open(name, on_host)
                    self._swap_in(model)
            except Exception as error:
                if is_fatal(error):
                    raise
                if not isinstance(error, DarkserveError | OSError):
                    log.exception("%s: loading failed", name)
                status = self._board.models[name]
                self._publish(name, state=status.state if status.version else "failed", error=str(error))
                raise ModelError(str(error)) from None
        self._record_move("load", model, started)
        trim_heap()
        return ModelLease(model.runner, partial(self._release, model))

    def _open(self, name: str, on_host: HostModel) -> Loaded:
        # The fp32 master and its narrower weight shadow are both on the device while one is made from the other.
        likely_bytes = sum(map(parameter_bytes, on_host.graph.nodes)) * (2 if on_host.precision == "fp32" else 3) // 2
        budget = self._budget
        if budget and likely_bytes // 4 > budget:  # too large in any precision: spare the others their eviction
            raise ModelError(
                f"{name} cannot fit: its weights alone are larger than --gpu-memory, {self._budget_text()}"
            )
        self._make_room(likely_bytes)
        runner = self._evicting(lambda: on_host.open(self._device))
        engine = runner.engine
        try:
            self._warm(runner)
            if budget and engine.weight_bytes + engine.workspace_bytes > budget:
                raise ModelError(
                    f"{name} cannot fit: it needs {human(engine.weight_bytes)} for weights and "
                    f"{human(engine.workspace_bytes)} of workspace, and --gpu-memory is {self._budget_text()}. "
                    "Raise that, or lower --max-batch"
                )
        except DeviceMemoryError as error:
            runner.close()
            cure = ". Lower --max-batch, or leave it out" if self._settings.max_batch else ""
            raise ModelError(f"{name} cannot fit on {self._device}: {error}{cure}") from None
        except ModelError:
            runner.close()
            self._make_room(0)  # the shared workspace may have grown for it
            raise
        return Loaded(runner, leases=1, available=True, weight_bytes=engine.weight_bytes)

    def _warm(self, runner: Runner) -> None:
        size = self._settings.max_batch
        if self._settings.cameras and runner.engine.gpu_index is None:  # frames would wait seconds for a full batch
            size = size or runner.engine.best_batch
        with self._heartbeat.loading():
            runner.warm(size, self._evict_one, uploads=not self._slot.cameras_only)

    def _swap_in(self, model: Loaded) -> None:
        name = model.runner.name
        self.concurrency = model.runner.engine.concurrency
        self.on_gpu = model.runner.engine.gpu_index is not None
        with self._leases:
            old = self._loaded.get(name)
            self._loaded[name] = model
        self._describe(model, "ready", version=_version(model.runner), error=None)
        if old:
            self._close(old)
        self._make_room(0, keep=model)

    def _close(self, model: Loaded) -> None:
        self._wait_until_idle(model)
        model.runner.close()
        self._shadows.forget(model.runner)

    def _settle(self, model: Loaded) -> None:
        """Restores the budget and the standby buffers after a model has come or grown. Its first answer goes first."""
        try:
            with self._moving:
                model.settling = False
                if model.available:
                    model.weight_bytes = model.runner.engine.weight_bytes
                    self._make_room(0, keep=model)
                    self._shadows.settle(other.runner for other in self._residents())
                    self._describe(model, "ready")
        except Exception as error:  # nobody waits for this call's result
            self._fail(error)

    def _residents(self) -> list[Loaded]:
        return [model for model in self._loaded.values() if model.runner not in self._shadows.parked]

    def _workspace_bytes(self) -> int:
        return max((model.runner.engine.workspace_bytes for model in list(self._loaded.values())), default=0)

    def _make_room(self, size: int, keep: Loaded | None = None) -> None:
        budget = self._budget
        if budget is None:
            return
        spare = budget - size - self._workspace_bytes()
        while sum(model.weight_bytes for model in self._residents()) > spare:
            if not self._evict_one(keep=keep):
                return

    def _evicting(self, allocate: Callable[[], T]) -> T:
        """Evicts until `allocate` succeeds. Other programs may fill the device before the budget is reached."""
        while True:
            try:
                with self._heartbeat.loading():
                    return allocate()
            except DeviceMemoryError:
                if not self._evict_one():
                    raise

    def _evict_one(self, *, idle_only: bool = False, keep: Loaded | None = None) -> bool:
        """Evicts the least recently used idle model. If all are busy, one takes no new batch, and goes when idle."""
        with self._leases:
            models = [m for m in self._loaded.values() if m.available and m is not keep]
            model = min(models, key=lambda m: (m.leases > 0, m.last_used), default=None)
            if model is None or (idle_only and model.leases):
                return False
            self._wait_until_idle(model)
        started = time.monotonic()
        parked = self._shadows.park(model.runner)
        if not parked:
            del self._loaded[model.runner.name]
            model.runner.close()
        self._record_move("eviction", model, started)
        self._describe(model, "shadow" if parked else "disk")
        return True

    def _wait_until_idle(self, model: Loaded) -> None:
        with self._leases:
            model.available = False
            self._leases.wait_for(lambda: not model.leases)

    def _record_move(self, move: str, model: Loaded, started: float) -> None:
        self._metrics.record("move_seconds", move, value=time.monotonic() - started)
        self._metrics.record("moved_bytes", move, value=model.weight_bytes)

    def _describe(self, model: Loaded, state: State, **changes: Any) -> None:
        weights = model.weight_bytes if state == "ready" else 0
        shadow = self._shadows.parked.get(model.runner, 0)
        self._publish(model.runner.name, state=state, weight_bytes=weights, shadow_bytes=shadow, **changes)

    def _publish(self, name: str, **changes: Any) -> None:
        status = self._board.models[name]._replace(**changes)
        standby = sum(list(self._shadows.standby.values()))
        self._board.announce(status, workspace_bytes=self._workspace_bytes(), standby_bytes=standby)


def _version(runner: Runner) -> Version:
    channels, height, width = runner.graph.input_shape
    return Version(
        id=runner.version,
        task=str(runner.task),
        input=(channels, height, width),
        labels=runner.labels.names,
        precision=runner.engine.precision,
        defaults=runner.defaults if runner.task == "detect" else ClassifyOptions(),
        takes_jpeg=runner.takes_jpeg(),
        host_jpeg_pixels=host_jpeg_pixels(runner),
    )
