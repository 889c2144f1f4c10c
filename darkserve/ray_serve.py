"""The server as a Ray Serve application, `darkserve.ray_serve:app`.

A replica is what `darkserve serve --workers 0` runs, less the listening socket, and reads the same variables.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import Future
from typing import Any

from ray import serve

from darkserve.api.app import Application
from darkserve.cli.serve import configure_from_environment
from darkserve.errors import OptionError
from darkserve.serve.engine.on_disk import find_models
from darkserve.serve.engine.service import EngineService
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.launch import prepare_interpreter
from darkserve.serve.worker.worker import Worker

__all__ = ["app"]

log = logging.getLogger(__name__)

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
Asgi = Callable[[Message, Callable[[], Awaitable[Message]], Send], Awaitable[None]]


class Replica:
    """Ray sends it no request until it is built, which is when its models are warm."""

    async def __serve_build_asgi_app__(self) -> Asgi:
        settings = configure_from_environment().model_copy(update={"workers": 0, "engines": 1})
        if len(settings.devices) > 1:
            raise OptionError("A replica has one device, which Ray chooses. Set DARKSERVE_DEVICE to cuda or cpu")
        prepare_interpreter()
        shared, ready = SharedState(settings), Future[None]()
        engine = EngineService(shared, 0, find_models(settings))
        threading.Thread(target=_run_engine, args=(engine, ready), name="engine", daemon=True).start()
        await asyncio.wrap_future(ready)
        self._gateway = Worker(shared, 0)
        return _without_request_id(Application(settings, self._gateway.running))

    def check_health(self) -> None:
        """Ray replaces a replica whose engine hangs."""
        self._gateway.engines.check_live()


def _run_engine(engine: EngineService, ready: Future[None]) -> None:
    try:
        engine.run(lambda: ready.set_result(None))
    except Exception as error:
        if not ready.done():
            return ready.set_exception(error)
        # Ray routes around a dead replica at once, but around a sick one only after several health checks.
        log.exception("The engine failed, so this replica ends")
        os._exit(1)


def _without_request_id(inner: Asgi) -> Asgi:
    """Ray's proxy puts the id on every reply, and two such headers would read as "id, id"."""

    async def outer(scope: Message, receive: Callable[[], Awaitable[Message]], send: Send) -> None:
        async def send_without(message: Message) -> None:
            if "headers" in message:
                message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
            await send(message)

        await inner(scope, receive, send_without)

    return outer


# Ray's own limit, 5 requests at a time, would keep the batches small.
app = serve.deployment(serve.ingress()(Replica), name="darkserve", max_ongoing_requests=64).bind()
