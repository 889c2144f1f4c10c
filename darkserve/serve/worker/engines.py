"""A worker's view of all the engines: which models they serve, and which engine takes the next request."""

import asyncio
import random
import reprlib
from collections.abc import Iterable
from contextlib import suppress

from prometheus_client.core import GaugeMetricFamily

from darkserve.errors import OptionError
from darkserve.options import DetectOptions, check_second_model, suggestion
from darkserve.serve.errors import NotReadyError, UnknownModelError
from darkserve.serve.ipc.messages import ModelStatus, Version
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.worker.client import EngineClient

FIRST_STATUS_SECONDS = 5


class Engines:
    """A model has one version at a time: the one that most engines have. Only those engines get its requests.

    So answers change once at a reload, though each engine loads the new files by itself.
    """

    def __init__(self, shared: SharedState, worker: int) -> None:
        self.clients = [EngineClient(shared, worker, slot, self._refresh) for slot in shared.engines]
        self.models: dict[str, ModelStatus] = {}  # replaced and never changed, so any thread may go through it
        self.default_model: str | None = None
        self._shared = shared
        self._serving: dict[str, list[EngineClient]] = {}
        devices = len(shared.settings.devices)
        self._by_device = [self.clients[number::devices] for number in range(devices)]

    async def wait_for_status(self) -> None:
        """Waits briefly, so that a worker which joins running engines does not begin by saying that they are down."""
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_STATUS_SECONDS):
                for engines in self._by_device:
                    await engines[0].heard.wait()

    def _refresh(self, names: Iterable[str]) -> None:
        """Follows a change in what one engine says of those models."""
        engines = sorted(self.clients, key=lambda engine: not engine.status.ready)
        models = self.models.copy()
        for name in names:
            listing = [engine for engine in engines if name in engine.models]
            if listing:
                self._serving[name] = _with_commonest_version(listing, name)
                models[name] = (self._serving[name] or listing)[0].models[name]
            else:
                self._serving.pop(name, None)
                models.pop(name, None)
        self.models = models
        self.default_model = next(filter(None, (engine.status.default for engine in engines)), None)

    @property
    def device(self) -> str:
        return ",".join(map(_device_name, self._by_device))

    def check_live(self) -> None:
        """With workers, the supervisor restarts a hung engine. Without, only a restart from outside helps."""
        if not self._shared.settings.workers and self.clients[0].heartbeat.hung:
            raise NotReadyError("The engine hangs. Restart the server")

    def check_ready(self) -> None:
        """Each device needs one engine that serves. At the server's start, it needs them all."""
        for engines in self._by_device:
            refusals = [_why_not_serving(engine) for engine in engines]
            if all(refusals):
                raise NotReadyError(refusals[0])
        if not self._shared.has_started:
            raise NotReadyError("More engines are starting")

    def check_models_known(self) -> None:
        """Refuses while an empty list of models would only mean that no engine has reported yet."""
        if not self.models:
            self._check_any_ready()

    def _check_any_ready(self) -> None:
        if not any(engine.ready for engine in self.clients):
            raise NotReadyError(_why_down(self.clients[0]))

    def find(self, model: str | None) -> tuple[ModelStatus, Version]:
        """The model that a request means."""
        name = model or self.default_model
        status = self.models.get(name or "")
        if status and status.version:
            return status, status.version
        if status and status.error:
            raise NotReadyError(_why_not_loaded(status))
        self._check_any_ready()
        if status:
            raise NotReadyError(_why_not_loaded(status))
        if not self.models:
            raise NotReadyError("No model is loaded")
        known = ", ".join(sorted(self.models)[:50])
        if not name:
            raise OptionError(f"This server has no default model, so name one with model=. It has {known}")
        hint = suggestion(name, self.models) or f" This server has {known}"
        raise UnknownModelError(f"There is no model {reprlib.repr(name)}.{hint}")

    def find_second(self, first: str, options: DetectOptions) -> Version:
        """The model that `then` names, if it can follow the first."""
        try:
            model, version = self.find(options.then)
        except UnknownModelError as error:
            raise UnknownModelError(f"then: {error}") from None
        check_second_model(first, options, model.name, version.defaults, same=model.name == first)
        return version

    def choose(self, name: str, second: str | None = None, under_load: bool = False) -> EngineClient:
        """The least busy engine that can run a request.

        Under load a worker keeps to its own, so that more requests share a message. That saves a sixth of its time.
        """
        engines = [engine for engine in self._serving.get(name, ()) if not engine.heartbeat.hung]
        if not engines:
            self._check_any_ready()
            raise NotReadyError(f"{name} is not loaded just now")
        if second:  # while both are reloaded, no engine may have the commoner version of each
            engines = [engine for engine in engines if engine in self._serving.get(second, ())] or engines
        if under_load:
            engines = [engine for engine in engines if engine.is_own and not engine.is_late] or engines
        return min(engines, key=_load) if len(engines) > 1 else engines[0]

    def gauges(self) -> list[GaugeMetricFamily]:
        ready = GaugeMetricFamily("darkserve_ready", "1 while a device has an engine that is ready", labels=["device"])
        count = GaugeMetricFamily("darkserve_engines", "A device's engines that are ready", labels=["device"])
        memory = GaugeMetricFamily(
            "darkserve_memory_bytes",
            "Weights and workspace on a device, and its shadow buffers",
            labels=["device", "use"],
        )
        for engines in self._by_device:
            device = _device_name(engines)
            models = [status for engine in engines for status in engine.models.values()]
            ready.add_metric([device], any(engine.ready for engine in engines))
            count.add_metric([device], sum(engine.ready for engine in engines))
            memory.add_metric([device, "weights"], sum(status.weight_bytes for status in models))
            memory.add_metric([device, "workspace"], sum(engine.status.workspace_bytes for engine in engines))
            memory.add_metric([device, "shadow"], sum(status.shadow_bytes for status in models))
            memory.add_metric([device, "standby"], sum(engine.status.standby_bytes for engine in engines))
        return [ready, count, memory]


def _with_commonest_version(engines: list[EngineClient], name: str) -> list[EngineClient]:
    """Of two versions that are as common, the earlier engine's counts."""
    groups: dict[object, list[EngineClient]] = {}
    for engine in engines:
        version = engine.models[name].version
        if version:
            groups.setdefault((version.id, version.input, version.labels), []).append(engine)
    return max(groups.values(), key=len, default=[])


def _load(engine: EngineClient) -> tuple[int, int, float]:
    """A light load is spread over the devices, but stays with each one's first engine: a card is slow to switch."""
    return len(engine.pending), engine.slot.rank, random.random()


def _device_name(engines: list[EngineClient]) -> str:
    """An engine that has just started still calls it by the flag's value, such as auto."""
    return next((engine for engine in engines if engine.ready), engines[0]).status.device


def _why_not_serving(engine: EngineClient) -> str | None:
    if not engine.ready:
        return _why_down(engine)
    for status in engine.models.values():
        if not status.version and (status.required or status.name == engine.status.default):
            return _why_not_loaded(status)
    if not any(status.version for status in engine.models.values()):
        return "No model is loaded"
    return None


def _why_down(engine: EngineClient) -> str:
    state = "hangs" if engine.heartbeat.hung else "is starting or restarting"
    return f"The engine for device {engine.status.device} {state}"


def _why_not_loaded(status: ModelStatus) -> str:
    return f"{status.name} could not be loaded: {status.error}" if status.error else f"{status.name} is loading"
