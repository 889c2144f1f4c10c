"""The routes that take an image, and the admitted request that each of them gets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, get_type_hints

from fastapi import Depends, Request
from fastapi.routing import APIRoute
from pydantic import WithJsonSchema
from starlette.types import Receive, Scope, Send

from darkserve.api.upload import Upload
from darkserve.errors import OptionError, WrongTaskError
from darkserve.options import ClassifyOptions, DetectOptions
from darkserve.serve.errors import DeadlineError
from darkserve.serve.ipc.messages import Version
from darkserve.serve.worker.deadline import Deadline
from darkserve.serve.worker.gateway import Reply
from darkserve.serve.worker.lease import RequestLease
from darkserve.serve.worker.worker import Worker

ADMITTED_KEY = "darkserve.admitted"

FILE_SCHEMA = {"type": "string", "format": "binary"}
ImageFile = Annotated[bytes, WithJsonSchema(FILE_SCHEMA)]


@dataclass(slots=True)
class AdmittedRequest:
    """A request that has been read, and holds a place in its model's queue."""

    upload: Upload
    model: str
    version: Version
    worker: Worker
    lease: RequestLease
    receive: Receive  # with the body read, it returns only when the client disconnects

    def require(self, task: str) -> None:
        if self.version.task != task:
            raise WrongTaskError(f"{self.model} cannot {task}. Use /{self.version.task}")

    async def infer(self, image: bytes, options: DetectOptions | ClassifyOptions) -> Reply:
        seconds = self.worker.settings.deadline
        try:
            with Deadline(seconds, self.receive):
                return await self.worker.gateway.infer(self.model, self.version, image, options, self.lease)
        except TimeoutError:
            raise DeadlineError(f"There was no answer within --deadline, {seconds:g} s") from None

    async def infer_first_stage(self, image: bytes, given: Mapping[str, Any], protocol: str) -> Reply:
        """For a protocol with no place for children. It refuses a `given` second model, and warns of a default one."""
        options = self.version.defaults.updated(given)
        if not options.then:
            return await self.infer(image, options)
        why = f"{protocol} replies cannot hold a second model's results"
        if given.get("then"):
            raise OptionError(f"then: {why}. Use /detect")
        reply = await self.infer(image, options.updated({"then": "off"}))
        warnings = (*reply.result.warnings, f"{why}, so {options.then} did not run")
        return reply._replace(result=replace(reply.result, warnings=warnings))


async def _admitted(request: Request) -> AdmittedRequest:
    return request.scope[ADMITTED_KEY]


Admitted = Annotated[AdmittedRequest, Depends(_admitted)]


class ImageRoute(APIRoute):
    """A route that `AdmissionMiddleware` admits requests to. A wire format's subclass says how it names a model.

    The endpoint's signature gives the OpenAPI document as usual. But FastAPI's dependency solver would cost up to 90 µs
    a request, and read the body a second time. So each parameter is `Admitted`, a part of the path, or a schema with a
    classmethod `read(admitted)`. The endpoint returns a `Response`.
    """

    form_names_model = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        types = get_type_hints(self.endpoint)
        self._readers = {name: kind.read for name, kind in types.items() if hasattr(kind, "read")}
        self.app = self._serve

    def requested_model(self, upload: Upload) -> str | None:
        """None for the default model. It is asked before the body is read, and again after."""
        return upload.path_params.get("model")

    def check_key(self, upload: Upload, key: str | None) -> None:
        """For a wire format whose clients may send the key in the body."""

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        admitted: AdmittedRequest = scope[ADMITTED_KEY]
        schemas = {}
        for name, read in self._readers.items():
            schemas[name] = await read(admitted)
        response = await self.endpoint(admitted, **admitted.upload.path_params, **schemas)
        admitted.lease.close()  # a client that is slow to read its reply must not keep its place
        await response(scope, receive, send)
