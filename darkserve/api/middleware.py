"""What every request passes through: its id, the check of its key, the reply to an error, the metrics and the log."""

import logging
import random
import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Protocol

from pydantic import BaseModel
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from darkserve.api import deepstack, kserve, native
from darkserve.api.context import SCOPE_KEY, Context, Headers, context_of, key_matches
from darkserve.api.errors import CODES, Failure, UnauthorizedError, failure_of, headers_of
from darkserve.serve.metrics import Metrics
from darkserve.serve.settings import HttpSettings

log = logging.getLogger(__name__)
access_log = logging.getLogger("darkserve.access")

_PROBES = ("/healthz", "/readyz")
_OPEN_PATHS = (*_PROBES, "/", "/live", "/docs", "/openapi.json")
_POLLED_BY_PAGES = ("/streams", "/alerts")
_PLAIN_ID = re.compile(rb"[\w.:=+/@-]{1,128}")
_LOGGED_PATH_LENGTH = 200


class Service(Protocol):
    """The application, or the live view."""

    @property
    def settings(self) -> HttpSettings: ...
    @property
    def metrics(self) -> Metrics | None: ...
    @property
    def routes(self) -> Sequence[BaseRoute]: ...


def needs_key(path: str) -> bool:
    return path not in _OPEN_PATHS and not path.startswith("/static/")


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._settings = service.settings
        self._fixed_paths = {getattr(route, "path", None) for route in service.routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        context = self._context(scope)
        path = self._route_path(scope)
        scope = {**scope, SCOPE_KEY: context, "path": path, "root_path": "", "route": None}
        status = 0
        code = ""

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", context.request_id.encode())]
            await send(message)

        try:
            if not path:  # the page's links are relative to a folder
                await RedirectResponse(f"{context.prefix}/")(scope, receive, send_with_id)
            # DeepStack's clients send the key in the form, so its routes check it themselves.
            elif context.authorized or not needs_key(path) or path.startswith(deepstack.PATHS):
                await self._app(scope, receive, send_with_id)
            else:
                raise UnauthorizedError("This server needs its key, in the header Authorization: Bearer KEY")
        except Exception as error:
            if status:
                raise
            reply, code = error_reply(path, error, context.request_id)
            await reply(scope, receive, send_with_id)
        self._record(scope, status, code)

    def _context(self, scope: Scope) -> Context:
        headers = dict(reversed(scope["headers"]))
        prefix = self._settings.root_path + scope.get("root_path", "")
        trailing_slash = scope["path"].endswith("/")
        return Context(time.monotonic(), _request_id(headers), headers, self._has_key(headers), prefix, trailing_slash)

    def _has_key(self, headers: Headers) -> bool:
        key = self._settings.api_key
        if not key:
            return True
        scheme, _, offered = headers.get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and key_matches(offered.strip(), key)

    def _route_path(self, scope: Scope) -> str:
        """The path with no prefix and no last slash, since few clients follow a redirect with their body."""
        path = scope["path"]
        mount = scope.get("root_path")
        if mount and _is_under(path, mount):
            path = path.removeprefix(mount)
        root = self._settings.root_path
        # A proxy may have stripped --root-path or kept it, and a route may begin like it, as with /v1.
        if root and _is_under(path, root) and not self._is_route(scope, _without_last_slash(path)):
            path = path.removeprefix(root)
        return _without_last_slash(path)

    def _is_route(self, scope: Scope, path: str) -> bool:
        scope = {**scope, "path": path, "root_path": ""}
        return any(route.matches(scope)[0] == Match.FULL for route in self._service.routes)

    def _record(self, scope: Scope, status: int, code: str) -> None:
        context = context_of(scope)
        seconds = time.monotonic() - context.started
        path = scope["path"]
        metrics = self._service.metrics
        if metrics:
            route = path if path in self._fixed_paths else getattr(scope["route"], "path", "other")
            metrics.record("requests", route, str(status), context.model)
            metrics.record("request_seconds", route, context.model, value=seconds)
        is_poll = path in _PROBES or (status == 200 and (path == "/models" or path.startswith(_POLLED_BY_PAGES)))
        if self._settings.access_log and not is_poll:
            _log_access(scope, context, status, code, seconds)


def _is_under(path: str, prefix: str) -> bool:
    return f"{path}/".startswith(f"{prefix}/")


def _without_last_slash(path: str) -> str:
    return path if path == "/" else path.removesuffix("/")


def _request_id(headers: Headers) -> str:
    offered = headers.get(b"x-request-id")
    if offered and _PLAIN_ID.fullmatch(offered):
        return offered.decode()
    return f"{random.getrandbits(64):016x}"


def _log_access(scope: Scope, context: Context, status: int, code: str, seconds: float) -> None:
    method = scope["method"]
    path = scope["path"][:_LOGGED_PATH_LENGTH]
    ms = round(1000 * seconds, 1)
    client = scope["client"][0] if scope.get("client") else None
    model = context.model or None
    outcome = f"{status} {code}" if code else status
    fields = {
        "request_id": context.request_id,
        "method": method,
        "path": path,
        "status": status,
        "ms": ms,
        "client": client,
        "model": model,
    }
    access_log.info(f"{method} {path} {outcome} {ms} ms client={client or '-'} model={model or '-'}", extra=fields)


def error_reply(path: str, error: Exception, request_id: str) -> tuple[Response, str]:
    """The reply, in the schema that the path's clients expect, and the error's code."""
    failure = failure_of(error, request_id)
    if failure.status == 500:
        cause = None if type(error) in CODES else error
        log.error("%s failed: %s", path, failure.message, exc_info=cause, extra={"request_id": request_id})
    headers = headers_of(error, failure.status) or {}
    return _error_response(_error_schema(path), failure, tuple(headers.items())), failure.code


def _error_schema(path: str) -> Callable[[Failure], BaseModel]:
    if path.startswith(deepstack.PATHS):
        return deepstack.error_body
    if path.startswith(kserve.PREFIX):
        return kserve.error_body
    return native.error_body


@lru_cache(8)  # an overload repeats one error
def _error_response(
    schema: Callable[[Failure], BaseModel], failure: Failure, headers: tuple[tuple[str, str], ...]
) -> Response:
    return Response(schema(failure).model_dump_json(), failure.status, dict(headers), "application/json")
