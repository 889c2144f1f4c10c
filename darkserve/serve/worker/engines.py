"""A worker's view of all the engines: which models they serve, and which engine takes the next request."""

import asyncio
import random
import reprlib
from collections.abc import Mapping
from contextlib import suppress

from prometheus_client.core import GaugeMetricFamily

from darkserve.errors import OptionError
from darkserve.options import suggestion
from darkserve.serve.errors import NotReadyError, UnknownModelError
from darkserve.serve.ipc.messages import ModelStatus, Version
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.worker.client import EngineClient

FIRST_STATUS_SECONDS = 5


class Engines:
    def __init__(self, shared: SharedState, worker: int) -> None:
        self._settings = shared.settings
        self.clients = [EngineClient(shared, worker, engine) for engine in range(len(shared.channels))]

    async def wait_for_status(self) -> None:
        """Waits briefly, so that a worker which joins running engines does not begin by saying that they are down."""
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_STATUS_SECONDS):
                for engine in self.clients:
                    await engine.heard.wait()

    def check_live(self) -> None:
        """With workers, the supervisor restarts a hung engine. Without, only a restart from outside helps."""
        if not self._settings.workers and self.clients[0].heartbeat.hung:
            raise NotReadyError("The engine hangs. Restart the server")

    def check_ready(self) -> None:
        for engine in self.clients:
            _check_engine(engine)
            for status in engine.models.values():
                if not status.version and (status.required or status.name == engine.status.default):
                    raise _not_loaded(status)
            if not any(status.version for status in engine.models.values()):
                raise NotReadyError("No model is loaded")

    @property
    def device(self) -> str:
        return ",".join(engine.status.device for engine in self.clients)

    @property
    def default_model(self) -> str | None:
        return self._first_ready().status.default

    @property
    def models(self) -> Mapping[str, ModelStatus]:
        return self._first_ready().models

    def check_models_known(self) -> None:
        """Refuses while an empty list of models would only mean that no engine has reported yet."""
        engine = self._first_ready()
        if not engine.models:
            _check_engine(engine)

    def _first_ready(self) -> EngineClient:
        for engine in self.clients:
            if engine.ready:
                return engine
        return self.clients[0]

    def find(self, model: str | None) -> tuple[ModelStatus, Version]:
        """The model that a request means."""
        engine = self._first_ready()
        name = model or engine.status.default
        status = engine.models.get(name or "")
        if status and not engine.heartbeat.hung:
            if status.version:
                return status, status.version
            raise _not_loaded(status)
        _check_engine(engine)
        if not engine.models:
            raise NotReadyError("No model is loaded")
        known = ", ".join(sorted(engine.models)[:50])
        if not name:
            raise OptionError(f"This server has no default model, so name one with model=. It has {known}")
        hint = suggestion(name, engine.models) or f" This server has {known}"
        raise UnknownModelError(f"There is no model {reprlib.repr(name)}.{hint}")

    def least_busy(self, name: str) -> EngineClient:
        engines = [e for e in self.clients if name in e.models and e.models[name].version and not e.heartbeat.hung]
        if not engines:
            raise NotReadyError(f"{name} is not loaded just now")
        random.shuffle(engines)  # so that a light load is spread too
        return min(engines, key=lambda engine: len(engine.pending))

    def gauges(self) -> list[GaugeMetricFamily]:
        ready = GaugeMetricFamily("darkserve_ready", "1 while a device's engine is ready", labels=["device"])
        memory = GaugeMetricFamily(
            "darkserve_memory_bytes",
            "Weights and workspace on a device, and its shadow buffers",
            labels=["device", "use"],
        )
        for engine in self.clients:
            device = engine.status.device
            models = engine.models.values()
            ready.add_metric([device], engine.ready)
            memory.add_metric([device, "weights"], sum(status.weight_bytes for status in models))
            memory.add_metric([device, "workspace"], engine.status.workspace_bytes)
            memory.add_metric([device, "shadow"], sum(status.shadow_bytes for status in models))
            memory.add_metric([device, "standby"], engine.status.standby_bytes)
        return [ready, memory]


def _check_engine(engine: EngineClient) -> None:
    if not engine.ready:
        state = "hangs" if engine.heartbeat.hung else "is starting or restarting"
        raise NotReadyError(f"The engine for device {engine.status.device} {state}")


def _not_loaded(status: ModelStatus) -> NotReadyError:
    if status.error:
        return NotReadyError(f"{status.name} could not be loaded: {status.error}")
    return NotReadyError(f"{status.name} is loading")
