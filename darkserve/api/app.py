"""The application: its routes, and the HTTP server that runs it."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from darkserve.api import deepstack, kserve, native
from darkserve.api.envelope import Envelope
from darkserve.api.short_cut import ShortCut
from darkserve.darknet.locate import BUILT_IN, shipped_cfgs
from darkserve.serve.gateway import Gateway
from darkserve.version import VERSION

PAGE = Path(__file__).with_name("page")


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(
        title="darkserve",
        summary="An inference server for Darknet (YOLO) models.",
        version=VERSION,
        lifespan=lambda _: gateway.connected(),
        redirect_slashes=False,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        swagger_ui_parameters={"tryItOutEnabled": True},
        exception_handlers={HTTPException: _leave_to_envelope},
    )
    app.state.gateway = gateway
    app.add_middleware(Envelope, gateway=gateway)
    for wire in (native, deepstack, kserve):
        app.include_router(wire.router)
    app.add_route("/", _page)
    app.add_route("/static/sample.jpg", lambda _: FileResponse(shipped_cfgs()[BUILT_IN].with_name("sample.jpg")))
    app.mount("/static", StaticFiles(directory=PAGE, check_dir=False))
    if gateway.settings.api_key:
        document: dict[str, Any] = app.openapi()
        document.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return app


async def _leave_to_envelope(request: Request, error: Exception) -> Response:
    raise error


async def _page(request: Request) -> Response:
    return FileResponse(PAGE / "index.html", headers={"Cache-Control": "no-cache"})


def make_server(gateway: Gateway) -> uvicorn.Server:
    settings = gateway.settings
    config = uvicorn.Config(
        create_app(gateway),
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        http=partial(ShortCut, gateway),  # type: ignore[arg-type]
        ws="none",
        lifespan="on",
        timeout_keep_alive=75,  # longer than a load balancer's usual 60 s, so that it is the one to close
        timeout_graceful_shutdown=int(settings.upload_timeout + settings.deadline) + 1,
    )
    return uvicorn.Server(config)
