"""What the middleware knows of a request, and how a route gets at it."""

import hmac
import ipaddress
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request
from starlette.types import Scope

from darkserve.serve.worker.worker import Worker

Headers = dict[bytes, bytes]  # of two with one name, the first

SCOPE_KEY = "darkserve"


@dataclass(slots=True)
class Context:
    started: float  # time.monotonic() when its headers had come
    request_id: str
    headers: Headers
    authorized: bool  # it has the key as a bearer token, or the server has no key
    prefix: str  # of every route, as the client sees it: --root-path, or where the application is mounted
    trailing_slash: bool
    model: str = ""  # the served model that it is for, once that is known


def context_of(scope: Scope) -> Context:
    return scope[SCOPE_KEY]


def key_matches(offered: bytes, key: str | None) -> bool:
    return not key or hmac.compare_digest(offered, os.fsencode(key))


def may_see_streams(request: Request) -> bool:
    """With no key, Host must be loopback: any web page can point its own name at 127.0.0.1, and read the pictures.

    So must the client, since the program around `create_app` may listen anywhere.
    """
    if request.app.settings.api_key:
        return True
    with suppress(ValueError):  # a Unix socket has no address
        if request.client and not ipaddress.ip_address(request.client.host).is_loopback:
            return False
    try:
        host = urlsplit("//" + request.headers.get("host", "")).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


async def _worker_of(request: Request) -> Worker:
    return request.app.worker


CurrentWorker = Annotated[Worker, Depends(_worker_of)]
