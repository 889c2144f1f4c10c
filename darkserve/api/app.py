"""The FastAPI application, for `darkserve serve` and for other programs."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, NoReturn

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from darkserve.api import deepstack, document, kserve, native, pages, streams
from darkserve.api.admission import AdmissionMiddleware
from darkserve.api.kserve_tensors import JSON_LENGTH
from darkserve.api.middleware import RequestMiddleware
from darkserve.errors import OptionError
from darkserve.serve.embedded import check_files, run_embedded
from darkserve.serve.errors import NotReadyError
from darkserve.serve.live_streams import LiveStreams
from darkserve.serve.metrics import Metrics
from darkserve.serve.settings import Settings
from darkserve.serve.worker.worker import Worker
from darkserve.system.version import VERSION

StartWorker = Callable[[], AbstractAsyncContextManager[Worker]]

# The first route that matches wins, so DeepStack's custom/list comes before its custom/{model}.
ROUTERS = (native.images, native.router, deepstack.router, deepstack.images, kserve.images, kserve.router, pages.router)
CAMERA_ROUTERS = (streams.router, streams.alerts)
NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False}

_NOT_STARTED = (
    "darkserve's application has not been started. If it is mounted, give its lifespan to the parent: "
    "FastAPI(lifespan=lambda _: inner.router.lifespan_context(inner))"
)
_OF_THE_HOST_PROGRAM = ("host", "port", "workers", "engines", "log_format")


def create_app(*model: str | os.PathLike[str], **flags: Any) -> FastAPI:
    """The server as a FastAPI application, which runs in this process. With no `model`, it serves the built-in one.

    `flags` are those of `darkserve serve`, as keywords: `half=True`, `max_body="8MB"`, `models="folder/"`. The key is
    `api_key`, or else DARKSERVE_API_KEY. The models load when the application's lifespan starts.
    """
    for name in _OF_THE_HOST_PROGRAM:
        if name in flags:
            raise OptionError(f"create_app takes no {name}: the program that runs the application decides that")
    if "model" in flags:
        raise OptionError("create_app takes its models as positional arguments, or a folder of them as models=")
    if "," in str(flags.get("device")):
        raise OptionError("create_app runs in one process, so it takes one device")
    settings = Settings.parse({**flags, "model": [os.fspath(path) for path in model], "workers": 0})
    check_files(settings)
    return Application(settings, partial(run_embedded, settings))


class Application(FastAPI):
    """`start_worker` gives the worker behind the routes, for as long as the application's lifespan lasts."""

    def __init__(self, settings: Settings, start_worker: StartWorker) -> None:
        super().__init__(
            title="darkserve",
            summary="An inference server for Darknet (YOLO) models.",
            version=VERSION,
            lifespan=lambda _: self._lifespan(start_worker),
            exception_handlers={HTTPException: _leave_to_middleware},
            redirect_slashes=False,
            openapi_url=None,  # pages.py serves the document and /docs
            telemetry=NO_TELEMETRY,
        )
        self.settings = settings
        self._worker: Worker | None = None
        for router in ROUTERS + (CAMERA_ROUTERS if settings.cameras else ()):
            self.router.routes.extend(router.routes)  # flat, since the middleware matches them too

        # The last one added is the first that a request meets.
        self.add_middleware(AdmissionMiddleware, service=self)
        self.add_middleware(RequestMiddleware, service=self)
        if settings.allow_origins:
            self.add_middleware(
                CORSMiddleware,
                allow_origins=settings.allow_origins,
                allow_methods=("GET", "HEAD", "POST"),
                allow_headers=("*",),
                expose_headers=("X-Request-ID", "Retry-After", JSON_LENGTH),
            )

    @property
    def worker(self) -> Worker:
        if self._worker is None:
            raise NotReadyError(_NOT_STARTED)
        return self._worker

    @property
    def streams(self) -> LiveStreams:
        return self.worker.cameras

    @property
    def metrics(self) -> Metrics | None:
        return self._worker.metrics if self._worker else None

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        document.correct(schema, has_key=bool(self.settings.api_key))
        return schema

    @asynccontextmanager
    async def _lifespan(self, start_worker: StartWorker) -> AsyncIterator[None]:
        async with start_worker() as worker:
            self._worker = worker
            try:
                yield
            finally:
                self._worker = None


async def _leave_to_middleware(request: Request, error: Exception) -> NoReturn:
    """In place of FastAPI's reply to a 404 or a 405: `RequestMiddleware` writes every error."""
    raise error
