"""Reading a request, within the limits: its key, its body, and the fields of its query and form."""

import asyncio
import hmac
import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import QueryParams
from starlette.requests import Request

from darkserve.api.replies import UploadTimeoutError
from darkserve.errors import ImageError, OptionError, WrongTaskError
from darkserve.serve.errors import DeadlineError, OverloadedError, TooLargeError
from darkserve.serve.ipc.messages import ModelStatus
from darkserve.serve.settings import human
from darkserve.serve.worker.deadline import Deadline, Disconnect
from darkserve.serve.worker.gateway import Reply
from darkserve.serve.worker.lease import RequestLease
from darkserve.serve.worker.worker import Worker

MAX_PARTS = 32
MAX_FIELD_BYTES = 1 << 16
ON_LOOP_BYTES = 1 << 19  # work on a larger body goes to a thread, so that it holds up no other request

Headers = dict[bytes, bytes]  # of two with one name, the first


class Part(NamedTuple):
    name: str
    filename: str | None
    data: bytes

    @property
    def text(self) -> str:
        if len(self.data) > MAX_FIELD_BYTES:
            raise OptionError(f"The field {reprlib.repr(self.name)} is longer than {MAX_FIELD_BYTES} bytes")
        return self.data.decode(errors="replace")


def gateway_of(request: Request) -> Worker:
    return request.app.service


def admit(worker: Worker, model: ModelStatus, lease: RequestLease | None = None) -> None:
    """With no lease it takes no place: a request holds none while its body arrives."""
    if not (lease.join_queue(model.queue) if lease else worker.queue_depth(model) < worker.settings.queue_size):
        raise OverloadedError("This model's queue (--queue-size) is full. Try again soon")


async def infer(
    worker: Worker, task: str, model: str | None, image: bytes, given: Mapping, lease: RequestLease, left: Disconnect
) -> Reply:
    status, version = worker.engines.find(model)
    if version.task != task:
        raise WrongTaskError(f"{status.name} cannot {task}. Use /{version.task}")
    options = version.defaults.updated(given)
    admit(worker, status, lease)
    with Deadline(worker.settings.deadline, left):
        return await worker.gateway.infer(status.name, version, image, options, lease)


def headers_of(request: Request) -> Headers:
    return request.scope["state"]["headers"]


def key_fits(offered: bytes, key: str | None) -> bool:
    return not key or hmac.compare_digest(offered, os.fsencode(key))


async def read_body(request: Request, lease: RequestLease) -> bytes:
    settings = gateway_of(request).settings
    chunks, size, more = [], 0, True
    declared = headers_of(request).get(b"content-length", b"").lstrip(b"0")  # HTTP allows more zeros than `int`
    check_size(int(declared or 0), settings.max_body)
    try:
        async with asyncio.timeout(settings.upload_timeout):
            while more:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise DeadlineError("The client left during its upload")
                chunk, more = message.get("body", b""), message.get("more_body", False)
                check_size(size := size + len(chunk), settings.max_body)
                lease.take(len(chunk))
                chunks.append(chunk)
    except TimeoutError:
        raise UploadTimeoutError(f"The body took longer than --upload-timeout, {settings.upload_timeout:g} s") from None
    return b"".join(chunks)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"The body is larger than --max-body, {human(limit)}")


async def read_parts(request: Request, lease: RequestLease) -> list[Part] | bytes:
    """The parts of a multipart form; any other body as it is."""
    body = await read_body(request, lease)
    kind, parameters = parse_options_header(headers_of(request).get(b"content-type"))
    boundary = parameters.get(b"boundary")
    if kind.lower() != b"multipart/form-data" or not body.lstrip(b"\r\n").startswith(b"--"):
        return body
    if not boundary:
        raise ImageError("The form's Content-Type has no boundary. Let the HTTP library set that header")
    if len(body) > ON_LOOP_BYTES:
        return await lease.run_in(gateway_of(request).threads, _split_form, body, boundary)
    return _split_form(body, boundary)


def _split_form(body: bytes, boundary: bytes) -> list[Part]:
    parts: list[Part] = []
    name, value = bytearray(), bytearray()
    disposition: dict[bytes, bytes] = {}
    pieces: list[bytes] = []
    ended: list[bool] = []

    def end_header() -> None:
        if name.lower() == b"content-disposition":
            disposition.update(parse_options_header(bytes(value))[1])
        name.clear()
        value.clear()

    def end_part() -> None:
        if len(parts) == MAX_PARTS:
            raise OptionError(f"The form has more than {MAX_PARTS} fields")
        text = {key: given.decode(errors="replace") for key, given in disposition.items()}
        parts.append(Part(text.get(b"name", ""), text.get(b"filename"), b"".join(pieces)))
        disposition.clear()
        pieces.clear()

    try:
        MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_part_data": lambda data, start, end: pieces.append(data[start:end]),
                "on_part_end": end_part,
                "on_end": lambda: ended.append(True),
            },
        ).write(body)
    except FormParserError as error:
        raise ImageError(f"The multipart form is damaged: {error}") from None
    if not ended:
        raise ImageError("The multipart form is cut off")
    return parts


def query_fields(query: bytes) -> list[tuple[str, str]]:
    return QueryParams(query).multi_items() if query else []


def merge_fields(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """`classes` may be repeated. Two values for any other name are ambiguous."""
    fields: dict[str, str] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            if name != "classes":
                raise OptionError(f"{reprlib.repr(name)} is given twice, with different values")
            fields[name] += f",{value}"
    return fields
