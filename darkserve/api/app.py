"""The application: its routes, and the HTTP server that runs it."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from darkserve.api import deepstack, kserve, native, openapi
from darkserve.api.connection import Connection
from darkserve.api.fast_refusal import FastRefusal
from darkserve.api.middleware import Middleware
from darkserve.api.replies import json_reply
from darkserve.formats.locate import BUILT_IN, shipped_cfgs
from darkserve.serve.worker.worker import Worker

PAGE = Path(__file__).with_name("page")
WIRE_FORMATS = (native.routes, deepstack.routes, kserve.routes)


def file_route(path: str, source: Path) -> Route:
    return Route(path, lambda _: FileResponse(source, headers={"Cache-Control": "no-cache"}))


def create_app(gateway: Worker) -> ASGIApp:
    async def document(request: Request) -> Response:
        names = filter(
            None, [gateway.engines.default_model, *gateway.engines.models] if request.state.authorized else []
        )
        return json_reply(openapi.document(WIRE_FORMATS, gateway.settings, next(names, BUILT_IN)))

    routes = [
        *(route for wire in WIRE_FORMATS for route, _ in wire.routes),
        Route("/openapi.json", document),
        file_route("/docs", PAGE.with_name("docs.html")),
        file_route("/", PAGE / "index.html"),
        Route("/static/sample.jpg", lambda _: FileResponse(shipped_cfgs()[BUILT_IN].with_name("sample.jpg"))),
        Mount("/static", StaticFiles(directory=PAGE, check_dir=False)),
    ]
    app = Middleware(Router(routes, redirect_slashes=False, lifespan=lambda _: gateway.running()), gateway)
    if origins := gateway.settings.allow_origins:
        exposed = ("X-Request-ID", "Retry-After", kserve.JSON_LENGTH)
        return CORSMiddleware(app, origins, ("GET", "HEAD", "POST"), allow_headers=("*",), expose_headers=exposed)
    return app


def make_server(gateway: Worker) -> uvicorn.Server:
    patience = int(gateway.settings.upload_timeout + gateway.settings.deadline) + 1
    return http_server(create_app(gateway), partial(FastRefusal, gateway, idle={}), patience)


def http_server(app: ASGIApp, connection: Callable[..., Connection], shutdown_seconds: int | None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        http=connection,  # type: ignore[arg-type]
        ws="none",
        lifespan="on",
        timeout_keep_alive=75,  # longer than a load balancer's usual 60 s, so that it is the one to close
        timeout_graceful_shutdown=shutdown_seconds,
    )
    return uvicorn.Server(config)
