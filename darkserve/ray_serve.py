"""The server as a Ray Serve application, `darkserve.ray_serve:app`.

A replica is what `darkserve serve --workers 0` runs, less the listening socket, and reads the same variables.
"""

from collections.abc import Awaitable, Callable, MutableMapping
from functools import partial
from typing import Any

from ray import serve

from darkserve.api.app import Application
from darkserve.cli.serve import configure_from_environment
from darkserve.errors import OptionError
from darkserve.serve.embedded import run_embedded
from darkserve.serve.launch import prepare_interpreter
from darkserve.serve.worker.worker import exit_process

__all__ = ["app"]

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Asgi = Callable[[Message, Receive, Send], Awaitable[None]]


class Replica:
    """Ray sends it no request until the application's lifespan has started, which is when its models are warm."""

    async def __serve_build_asgi_app__(self) -> Application:
        settings = configure_from_environment().model_copy(update={"workers": 0, "engines": 1})
        if len(settings.devices) > 1:
            raise OptionError("A replica has one device, which Ray chooses. Set DARKSERVE_DEVICE to cuda or cpu")
        if settings.cameras:
            raise OptionError(
                "Each replica would run every camera and repeat its alerts. Use darkserve serve --cameras"
            )
        prepare_interpreter()
        # Ray routes around a dead replica at once, but around a sick one only after several health checks.
        self._application = Application(settings, partial(run_embedded, settings, on_failure=exit_process))
        self._application.add_middleware(_without_request_id)
        return self._application

    def check_health(self) -> None:
        """Ray replaces a replica whose engine hangs."""
        self._application.worker.check_live()


def _without_request_id(app: Asgi) -> Asgi:
    """Ray's proxy puts the id on every reply, and two such headers would read as "id, id"."""

    async def middleware(scope: Message, receive: Receive, send: Send) -> None:
        async def send_without(message: Message) -> None:
            if "headers" in message:
                message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
            await send(message)

        await app(scope, receive, send_without)

    return middleware


# Ray's own limit, 5 requests at a time, would keep the batches small.
app = serve.deployment(serve.ingress()(Replica), name="darkserve", max_ongoing_requests=64).bind()
