"""What every request passes through."""

import logging
import random
import re
import time
from typing import NamedTuple

from fastapi import Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from darkserve.api import deepstack, kserve, native
from darkserve.api.intake import key_fits, query_fields
from darkserve.api.replies import Failure, UnauthorizedError, failure_of, json_reply
from darkserve.serve.errors import OverloadedError
from darkserve.serve.gateway import Gateway
from darkserve.serve.ticket import QUEUE_FULL

log = logging.getLogger(__name__)

_PROBES = ("/healthz", "/readyz")
_OPEN = (*_PROBES, "/", "/docs", "/openapi.json")
_PLAIN_ID = re.compile(rb"[\w.:=+/@-]{1,128}")

Headers = dict[bytes, bytes]


class Outcome(NamedTuple):
    request_id: str
    method: str
    path: str
    route: str
    status: int
    code: str  # of the error, if there was one


class Envelope:
    """Gives a request its id, checks its key, turns an error into a reply, and counts and logs the outcome."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._gateway = app, gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        method, path, headers = scope["method"], scope["path"].removesuffix("/") or "/", dict(scope["headers"])
        # Few clients follow a redirect with their body and key. The server drops the body of a reply to HEAD.
        scope = {**scope, "path": path, "method": "GET" if method == "HEAD" else method}
        started = scope.setdefault("state", {}).get("started") or time.monotonic()  # `ShortCut` may have held it
        request_id, status, code = request_id_of(headers), 0, ""

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            self._admit(scope, headers)
            if path == "/detect" and method == "POST":  # FastAPI's routing would take a quarter of its time
                response = await native.detect(Request(scope, receive))
                await response(scope, receive, send_with_id)
            else:
                await self._app(scope, receive, send_with_id)
        except Exception as error:
            failure = logged_failure(error, request_id, method, path)
            code = failure.code
            if status:
                raise
            await error_reply(path, failure)(scope, receive, send_with_id)

        route = path if path in native.IMAGE_ROUTES else getattr(scope.get("route"), "path", "other")
        record(self._gateway, Outcome(request_id, method, path, route, status, code), started)

    def _admit(self, scope: Scope, headers: Headers) -> None:
        path, authorized = scope["path"], has_key(self._gateway, headers)
        scope["state"]["authorized"] = authorized
        # DeepStack's clients send the key in the form, so its routes check it themselves.
        if not (authorized or path in _OPEN or path.startswith(("/static/", deepstack.PREFIX))):
            raise UnauthorizedError("This server needs its key, in the header Authorization: Bearer KEY")
        if path in native.IMAGE_ROUTES:  # refusing it unread keeps an overload cheap
            model = evident_model(self._gateway, query_fields(scope["query_string"]), headers)
            if self._gateway.is_full(model):
                raise OverloadedError(QUEUE_FULL)


def request_id_of(headers: Headers) -> str:
    offered = headers.get(b"x-request-id", b"")
    return offered.decode() if _PLAIN_ID.fullmatch(offered) else random.randbytes(8).hex()


def has_key(gateway: Gateway, headers: Headers) -> bool:
    scheme, _, offered = headers.get(b"authorization", b"").partition(b" ")
    return key_fits(offered.strip() if scheme.lower() == b"bearer" else b"", gateway.settings.api_key)


def evident_model(gateway: Gateway, in_query: list[tuple[str, str]], headers: Headers) -> str | None:
    """None where only the body can tell, as a form may choose among several models."""
    if named := dict(in_query).get("model"):
        return named
    is_form = b"multipart" in headers.get(b"content-type", b"").lower()
    return None if is_form and len(gateway.cards) > 1 else gateway.default_model


def logged_failure(error: Exception, request_id: str, method: str, path: str) -> Failure:
    failure = failure_of(error, request_id)
    if failure.status == 500:
        log.error("%s %s failed", method, path, exc_info=error, extra={"request_id": request_id})
    return failure


def error_reply(path: str, failure: Failure) -> Response:
    """In the form that the path's clients expect."""
    wire = next((wire for wire in (deepstack, kserve) if path.startswith(wire.PREFIX)), native)
    return json_reply(wire.error_body(failure), failure.status, failure.headers)


def record(gateway: Gateway, outcome: Outcome, started: float) -> None:
    request_id, method, path, route, status, code = outcome
    seconds = time.monotonic() - started
    gateway.metrics.requests(route, status).inc()
    gateway.metrics.latency(route).observe(seconds)
    if gateway.settings.access_log and path not in _PROBES:
        ms = round(1000 * seconds, 1)
        fields = {"request_id": request_id, "method": method, "path": path[:200], "status": status, "ms": ms}
        log.info("%s %s %d%s %s ms", method, path[:200], status, code and f" {code}", ms, extra=fields)
