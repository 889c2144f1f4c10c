"""What a client sent: reading its body within the limits, and the fields of its query and form."""

import reprlib
from collections.abc import Iterable
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope

from darkserve.api.context import context_of
from darkserve.api.errors import UploadTimeoutError
from darkserve.api.multipart import Part, boundary_of, is_form, split_form
from darkserve.errors import OptionError
from darkserve.serve.errors import DeadlineError, TooLargeError
from darkserve.serve.settings import Settings, human
from darkserve.serve.worker.deadline import Deadline
from darkserve.serve.worker.lease import RequestLease
from darkserve.serve.worker.worker import Worker

ON_LOOP_BYTES = 1 << 19  # a larger body is parsed on a thread, so that it holds up no other request


class Upload:
    """Until `read` is called, it has only what came before the body."""

    def __init__(self, scope: Scope, path_params: dict[str, str]) -> None:
        self.context = context_of(scope)
        self.path_params = path_params
        query = scope["query_string"]
        self.query = parse_qsl(query.decode("latin-1"), keep_blank_values=True) if query else []
        self.content_type = self.context.headers.get(b"content-type", b"")
        self.body = b""
        self.parts: list[Part] | None = None  # None unless the body is a multipart form

    def header(self, name: bytes) -> str | None:
        value = self.context.headers.get(name)
        return None if value is None else value.decode("latin-1")

    async def read(self, receive: Receive, worker: Worker, lease: RequestLease) -> None:
        declared = self.context.headers.get(b"content-length", b"").lstrip(b"0")  # HTTP allows more zeros than `int`
        check_size(int(declared or 0), worker.settings.max_body)
        self.body = await _receive_body(receive, worker.settings, lease)
        if not is_form(self.content_type, self.body):
            return
        boundary = boundary_of(self.content_type)
        if len(self.body) > ON_LOOP_BYTES:
            self.parts = await lease.run_in(worker.threads, split_form, self.body, boundary)
        else:
            self.parts = split_form(self.body, boundary)


async def _receive_body(receive: Receive, settings: Settings, lease: RequestLease) -> bytes:
    chunks = []
    size = 0
    try:
        with Deadline(settings.upload_timeout):
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise DeadlineError("The client left during its upload")
                chunk = message.get("body", b"")
                size += len(chunk)
                check_size(size, settings.max_body)
                lease.take(len(chunk))
                chunks.append(chunk)
                if not message.get("more_body"):
                    return b"".join(chunks)
    except TimeoutError:
        raise UploadTimeoutError(f"The body took longer than --upload-timeout, {settings.upload_timeout:g} s") from None


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"The body is larger than --max-body, {human(limit)}")


def merge_fields(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """One value for each name. `classes` may be repeated, and two values for any other name are refused."""
    fields: dict[str, str] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            if name != "classes":
                raise OptionError(f"{reprlib.repr(name)} is given twice, with different values")
            fields[name] += f",{value}"
    return fields
