"""darkserve's own routes."""

import io
import reprlib
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import Receive

from darkserve.api import schema
from darkserve.api.intake import Part, gateway_of, merge_fields, query_fields, read_parts
from darkserve.api.replies import Failure, json_reply
from darkserve.darknet_output import result_json
from darkserve.drawing import draw
from darkserve.engines.engine import decoded
from darkserve.errors import ImageError, OptionError
from darkserve.options import refusal
from darkserve.results import Detections, reply_fields
from darkserve.serve.decoding import SCRATCH_PER_PIXEL
from darkserve.serve.errors import NotReadyError
from darkserve.serve.gateway import Gateway, Question, Reply
from darkserve.serve.messages import Card
from darkserve.serve.ticket import Ticket

router = APIRouter(tags=["darkserve"])

IMAGE_FIELDS = ("image", "file")

Fields = dict[str, str]


def error_body(failure: Failure) -> object:
    return {"error": {"code": failure.code, "message": failure.message}}


@router.post("/detect", openapi_extra=schema.DETECT)
async def detect(request: Request) -> Response:
    """Find the objects in an image: the raw body, or the multipart field `image` or `file`."""
    return await _read_and_answer(request, "/detect")


@router.post("/classify", openapi_extra=schema.CLASSIFY)
async def classify(request: Request) -> Response:
    """The likeliest classes of an image, sent as to `/detect`."""
    return await _read_and_answer(request, "/classify")


async def _detection(gateway: Gateway, ticket: Ticket, image: Part, fields: Fields, receive: Receive) -> Response:
    if (form := fields.pop("format", "json")) not in schema.FORMATS:
        raise refusal("format", "json, darknet or jpeg", form)
    reply = await gateway.ask(Question("detect", fields.pop("model", None), image.data, fields), ticket, receive)
    assert isinstance(reply.result, Detections)
    if form == "darknet":
        return Response(result_json(reply.result, image.filename or ""), media_type="application/json")
    if form == "jpeg":
        return Response(await gateway.in_thread(ticket, _drawn, reply, ticket), media_type="image/jpeg")
    return json_reply({**reply_fields(reply.result), "timing_ms": reply.timing_ms})


async def _classification(gateway: Gateway, ticket: Ticket, image: Part, fields: Fields, receive: Receive) -> Response:
    if (form := fields.pop("format", "json")) != "json":
        raise refusal("format", "json for a classifier", form)
    reply = await gateway.ask(Question("classify", fields.pop("model", None), image.data, fields), ticket, receive)
    return json_reply({**reply_fields(reply.result), "timing_ms": reply.timing_ms})


IMAGE_ROUTES = {"/detect": _detection, "/classify": _classification}


async def _read_and_answer(request: Request, route: str) -> Response:
    gateway = gateway_of(request)
    with gateway.ticket() as ticket:
        image, fields = image_and_fields(await read_parts(request, ticket), query_fields(request.scope["query_string"]))
        return await IMAGE_ROUTES[route](gateway, ticket, image, fields, request.receive)


def image_and_fields(parts: list[Part] | bytes, in_query: list[tuple[str, str]]) -> tuple[Part, Fields]:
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


def _drawn(reply: Reply, ticket: Ticket) -> bytes:
    assert isinstance(reply.result, Detections)
    width, height = reply.result.image_size
    if max(width, height) > schema.LONGEST_JPEG_SIDE:
        raise OptionError(f"format: a JPEG's sides are at most {schema.LONGEST_JPEG_SIDE}, not {width}x{height}")
    ticket.take(SCRATCH_PER_PIXEL * width * height)
    file = io.BytesIO()
    draw(decoded(reply.pixels), reply.result).save(file, "JPEG", quality=90)
    return file.getvalue()


@router.get("/models", openapi_extra=schema.MODELS)
async def models(request: Request) -> Response:
    """Every model, and where it is now."""
    gateway = gateway_of(request)
    cards = gateway.cards.values()
    return json_reply({"models": [_model_fields(card, gateway.device, gateway.default_model) for card in cards]})


def _model_fields(card: Card, device: str, default: str | None) -> dict[str, Any]:
    version = card.version
    return {
        "name": card.name,
        "model_version": version and version.id,
        "task": version and version.task,
        "input": version and version.input,
        "labels": version.labels if version else [],
        "device": device,
        "precision": version and version.precision,
        "state": card.state,
        "default": card.name == default,
        "error": card.error,
    }


@router.get("/healthz")
async def healthz() -> Response:
    """200 while the process lives."""
    return json_reply({"status": "ok"})


@router.get("/readyz", openapi_extra=schema.READY)
async def readyz(request: Request) -> Response:
    """200 once every model is warm; 503 until then, and while an engine restarts."""
    gateway = gateway_of(request)
    if gateway.waiting_for:
        raise NotReadyError(f"The engine for device {', '.join(gateway.waiting_for)} is starting or restarting")
    versions = {name: card.version for name, card in gateway.cards.items() if card.version}
    version = versions.get(gateway.default_model or "") or next(iter(versions.values()))
    return json_reply({"status": "ready", "device": gateway.device, "precision": version.precision})


@router.get("/metrics", response_class=Response, openapi_extra=schema.METRICS)
async def metrics(request: Request) -> Response:
    """Prometheus text, for all the server's processes."""
    gateway = gateway_of(request)
    with gateway.ticket() as ticket:
        text = await gateway.in_thread(ticket, gateway.metrics.text, gateway.gauges())
    return Response(text, media_type=CONTENT_TYPE_LATEST)
