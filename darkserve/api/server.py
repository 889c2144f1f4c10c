"""The uvicorn server that runs an application."""

import logging
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from darkserve.api.app import Application
from darkserve.api.connection import Connection, Connections
from darkserve.serve.worker.worker import Worker

KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's usual 60 s, so that it is the one to close


def make_server(worker: Worker) -> uvicorn.Server:
    settings = worker.settings
    shutdown_seconds = int(settings.upload_timeout + settings.deadline) + 1
    return http_server(Application(settings, worker.running), settings.upload_timeout, shutdown_seconds)


def http_server(app: ASGIApp, upload_timeout: float, shutdown_seconds: int | None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        http=partial(Connection, Connections(upload_timeout)),  # type: ignore[arg-type]
        ws="none",
        lifespan="on",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=shutdown_seconds,
    )
    return uvicorn.Server(config)
