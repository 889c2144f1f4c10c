"""darkserve's own routes."""

import io
import re
import reprlib
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response

from darkserve.api import openapi
from darkserve.api.intake import (
    Headers,
    Part,
    admit,
    gateway_of,
    headers_of,
    infer,
    merge_fields,
    query_fields,
    read_parts,
)
from darkserve.api.replies import Failure, json_reply
from darkserve.engines.engine import decoded
from darkserve.errors import ImageError, OptionError
from darkserve.formats.darknet.output import result_json
from darkserve.media.drawing import draw
from darkserve.options import refusal
from darkserve.results import Detections
from darkserve.serve.ipc.messages import ModelStatus
from darkserve.serve.worker.gateway import Reply
from darkserve.serve.worker.lease import SCRATCH_PER_PIXEL, RequestLease
from darkserve.serve.worker.worker import Worker
from darkserve.system.terminal import printable

routes = openapi.Routes("darkserve")

IMAGE_FIELDS = ("image", "file")
_TEXT_BODY = re.compile(rb'(\xef\xbb\xbf)?\s*([{\["]|(\w+=)?data(:|%3A)|(\w+=)?[\w+/%\r\n-]{64})')  # JSON, or base64
_HOW_TO_SEND = (
    "This is JSON or base64 text, not an image. Send the file's own bytes, as the whole body "
    "(curl --data-binary @dog.jpg) or in the multipart field image (curl -F image=@dog.jpg)"
)


def error_body(failure: Failure) -> object:
    return {"error": {"code": failure.code, "message": failure.message}}


@routes.add("POST", "/detect", openapi.DETECT)
async def detect(request: Request) -> Response:
    """Find the objects in an image: the raw body, or the multipart field `image` or `file`."""
    return await _answer(request, "detect")


@routes.add("POST", "/classify", openapi.CLASSIFY)
async def classify(request: Request) -> Response:
    """The likeliest classes of an image, sent as to `/detect`."""
    return await _answer(request, "classify")


async def _answer(request: Request, task: str) -> Response:
    gateway, in_query = gateway_of(request), query_fields(request.scope["query_string"])
    if admitted := request.scope.get("lease"):
        admitted.hold()
    else:
        admit_unread(gateway, in_query, headers_of(request))
    with admitted or gateway.lease() as lease:
        image, fields = _image_and_fields(await read_parts(request, lease), in_query)
        if (form := fields.pop("format", "json")) not in (openapi.FORMATS if task == "detect" else ["json"]):
            raise refusal("format", "json, darknet or jpeg" if task == "detect" else "json for a classifier", form)
        try:
            reply = await infer(gateway, task, fields.pop("model", None), image.data, fields, lease, request.receive)
        except ImageError as error:
            raise ImageError(_HOW_TO_SEND) if _TEXT_BODY.match(image.data, 0, 1000) else error from None
        if form == "darknet":
            assert isinstance(reply.result, Detections)
            return Response(result_json(reply.result, image.filename or ""), media_type="application/json")
        if form == "jpeg":
            return Response(await lease.run_in(gateway.threads, _drawn, reply, lease), media_type="image/jpeg")
    return json_reply({**reply.result.to_dict(), "timing_ms": reply.timing_ms})


def admit_unread(gateway: Worker, in_query: list[tuple[str, str]], headers: Headers) -> ModelStatus | None:
    """Refusing before the body keeps an overload cheap. A form may choose among several models, so it must be read."""
    models, named = gateway.engines.models, dict(in_query).get("model")
    evident = named or len(models) == 1 or b"multipart" not in headers.get(b"content-type", b"").lower()
    if evident and (model := models.get(named or gateway.engines.default_model or "")):
        admit(gateway, model)
        return model
    return None


def _image_and_fields(parts: list[Part] | bytes, in_query: list[tuple[str, str]]) -> tuple[Part, dict[str, str]]:
    if isinstance(parts, bytes):
        parts = [Part("image", None, parts)]
    images = [part for part in parts if part.name in IMAGE_FIELDS]
    if len(images) > 1:
        raise ImageError(f"The form has {len(images)} images. Send one in each request")
    if not images:
        names = reprlib.repr([part.name for part in parts])
        raise ImageError(f"The form has no field called image or file. Its fields are {names}")
    for part in parts:
        if part.filename and part.name not in IMAGE_FIELDS:
            raise OptionError(f"The field {reprlib.repr(part.name)} is a file. Send one image in each request")
    in_form = [(part.name, part.text) for part in parts if part.name not in IMAGE_FIELDS]
    return images[0], merge_fields(in_query + in_form)


def _drawn(reply: Reply, lease: RequestLease) -> bytes:
    assert isinstance(reply.result, Detections)
    width, height = reply.result.image_size
    if max(width, height) > openapi.LONGEST_JPEG_SIDE:
        raise OptionError(f"format: a JPEG's sides are at most {openapi.LONGEST_JPEG_SIDE}, not {width}x{height}")
    lease.take(SCRATCH_PER_PIXEL * width * height)
    file = io.BytesIO()
    draw(decoded(reply.pixels), reply.result).save(file, "JPEG", quality=90)
    return file.getvalue()


@routes.add("GET", "/models", openapi.MODELS)
async def models(request: Request) -> Response:
    """Every model, and where it is now."""
    gateway = gateway_of(request)
    rows = [
        _model_fields(status, gateway.engines.device, gateway.engines.default_model)
        for status in gateway.engines.models.values()
    ]
    return json_reply({"models": rows})


def _model_fields(status: ModelStatus, device: str, default: str | None) -> dict[str, Any]:
    version = status.version
    return {
        "name": status.name,
        "model_version": version and version.id,
        "task": version and version.task,
        "input": version and version.input,
        "labels": version.labels if version else [],
        "device": device,
        "precision": version and version.precision,
        "threshold": getattr(version and version.defaults, "threshold", None),
        "state": status.state,
        "default": status.name == default,
        "error": status.error and printable(status.error),
    }


@routes.add("GET", "/healthz")
async def healthz(request: Request) -> Response:
    """200 unless only a restart from outside can help."""
    gateway_of(request).engines.check_live()
    return json_reply({"status": "ok"})


@routes.add("GET", "/readyz", openapi.READY)
async def readyz(request: Request) -> Response:
    """200 once every model is warm; 503 until then, and while an engine hangs or restarts."""
    gateway = gateway_of(request)
    gateway.engines.check_ready()
    versions = {name: status.version for name, status in gateway.engines.models.items() if status.version}
    version = versions.get(gateway.engines.default_model or "") or next(iter(versions.values()))
    return json_reply({"status": "ready", "device": gateway.engines.device, "precision": version.precision})


@routes.add("GET", "/metrics", openapi.METRICS)
async def metrics(request: Request) -> Response:
    """Prometheus text, for all the server's processes."""
    return Response(await gateway_of(request).scrape(), media_type=CONTENT_TYPE_LATEST)
