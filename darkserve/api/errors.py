"""The status, code and headers of each error. Each wire format has its own schema for an error's body."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from pydantic import BaseModel
from starlette.exceptions import HTTPException

from darkserve import errors
from darkserve.serve import errors as refusals
from darkserve.system.terminal import printable


class UnauthorizedError(errors.DarkserveError):
    """The key is missing or wrong."""


class UploadTimeoutError(errors.DarkserveError):
    """The body came too slowly."""


class Failure(NamedTuple):
    status: int
    code: str
    message: str


CODES: dict[type[Exception], tuple[int, str]] = {
    errors.ImageError: (400, "bad_image"),
    errors.OptionError: (400, "bad_option"),
    errors.WrongTaskError: (400, "wrong_task"),
    UnauthorizedError: (401, "unauthorized"),
    refusals.UnknownModelError: (404, "unknown_model"),
    refusals.NotFoundError: (404, "not_found"),
    UploadTimeoutError: (408, "upload_timeout"),
    errors.ImageTooLargeError: (413, "too_large"),
    refusals.TooLargeError: (413, "too_large"),
    refusals.OverloadedError: (429, "overloaded"),
    errors.ModelError: (500, "model_error"),
    refusals.QuarantinedError: (500, "internal"),
    refusals.NotReadyError: (503, "not_ready"),
    refusals.DeadlineError: (504, "deadline"),
}
IMAGE_STATUSES = (400, 401, 404, 408, 413, 429, 500, 503, 504)  # of any route that takes an image

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "2"},
}
_MEANINGS = {
    400: "The image or an option is bad, or the model has another task",
    401: "The key is missing or wrong",
    403: "With no key, streams are shown only at a loopback address",
    404: "There is no such model, stream or snapshot",
    408: "The body came too slowly",
    413: "The request has too many bytes or pixels",
    429: "The queue or the memory for requests is full",
    500: "The server or the model failed",
    503: "The model or its engine is not ready",
    504: "There was no answer within the deadline",
}


def failure_of(error: Exception, request_id: str) -> Failure:
    for kind in type(error).__mro__:
        if kind in CODES:
            status, code = CODES[kind]
            return Failure(status, code, printable(str(error)))
    if isinstance(error, HTTPException):
        return _routing_failure(error)
    return Failure(500, "internal", f"The server failed. The cause is in its log, under the request id {request_id}")


def headers_of(error: Exception, status: int) -> Mapping[str, str] | None:
    return error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)


def _routing_failure(error: HTTPException) -> Failure:
    status = HTTPStatus(error.status_code)
    if error.detail != status.phrase:  # it has a message of its own
        return Failure(status.value, status.name.lower(), error.detail)
    if status == HTTPStatus.METHOD_NOT_ALLOWED:
        return Failure(405, "method_not_allowed", "This route takes another method. See /docs")
    return Failure(404, "not_found", "There is no such route. See /docs")


def error_responses(schema: type[BaseModel], *statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`, for the OpenAPI document."""
    responses: dict[int | str, dict[str, Any]] = {}
    for status in statuses:
        responses[status] = {"model": schema, "description": _MEANINGS[status]}
        if "Retry-After" in _HEADERS.get(status, {}):
            header = {"description": "Seconds to wait before trying again", "schema": {"type": "integer"}}
            responses[status]["headers"] = {"Retry-After": header}
    return responses
