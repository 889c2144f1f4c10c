"""The routes of DeepStack and CodeProject.AI, as Frigate, Home Assistant and Blue Iris call them."""

import time
from typing import Any
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response

from darkserve.api import openapi
from darkserve.api.intake import MAX_FIELD_BYTES, gateway_of, infer, key_fits, read_parts
from darkserve.api.replies import Failure, UnauthorizedError, json_reply
from darkserve.errors import ImageError
from darkserve.options import FRACTION, parse_fraction
from darkserve.results import Detections
from darkserve.serve.worker.lease import RequestLease
from darkserve.system.version import VERSION

PREFIX = "/v1/"
routes = openapi.Routes("DeepStack and CodeProject.AI", "/v1")

DEFAULT_CONFIDENCE = 0.4
FRIGATE_MOST = 20  # it fails on a longer reply
FRIGATE_LABELS = {  # it stops reading at a label that it does not know
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "pottedplant": "potted plant",
    "diningtable": "dining table",
    "tvmonitor": "tv",
}

_VERSION = dict(zip(("major", "minor", "patch"), map(int, VERSION.split(".")), strict=False))
_FIELDS: dict[str, Any] = {  # Swagger UI fills a field that has no default with a value of its own
    "image": openapi.FILE,
    "min_confidence": {**FRACTION.json_schema, "default": DEFAULT_CONFIDENCE},
    "api_key": {**openapi.TEXT, "default": ""},
}
_FORM = openapi.body(form=openapi.record("min_confidence", "api_key", **_FIELDS))


def error_body(failure: Failure) -> object:
    return {"success": False, "error": failure.message, "code": failure.status}


async def _read(request: Request, lease: RequestLease) -> tuple[bytes | None, dict[str, str]]:
    """The image and the fields, once the key is checked. These clients send fields of their own, which are ignored."""
    parts = await read_parts(request, lease)
    fields, image = dict(request.query_params), None
    if isinstance(parts, bytes):
        fields.update(parse_qsl(parts[:MAX_FIELD_BYTES].decode(errors="replace")))
    else:
        files = [part for part in parts if part.name == "image"] or [part for part in parts if part.filename]
        image = files[0].data if files else None
        fields.update((part.name, part.text) for part in parts if part.name in ("api_key", "min_confidence"))
    offered = fields.get("api_key", "").encode()
    if not (request.state.authorized or key_fits(offered, gateway_of(request).settings.api_key)):
        raise UnauthorizedError("Incorrect api key")
    return image, fields


async def _check_key(request: Request) -> None:
    with gateway_of(request).lease() as lease:
        await _read(request, lease)


@routes.add("POST", "/vision/detection", _FORM)
async def detection(request: Request) -> Response:
    """Detect with the default model."""
    return await _detect(request, None)


@routes.add("POST", "/vision/custom/list")
async def custom_models(request: Request) -> Response:
    """The detectors' names."""
    await _check_key(request)
    models = gateway_of(request).engines.models.values()
    return json_reply({"success": True, "models": [m.name for m in models if m.version and m.version.task == "detect"]})


@routes.add("POST", "/vision/custom/{model}", _FORM)
async def custom_detection(request: Request) -> Response:
    """Detect with a named model."""
    return await _detect(request, request.path_params["model"])


async def _detect(request: Request, model: str | None) -> Response:
    gateway, started = gateway_of(request), time.monotonic()
    with gateway.lease() as lease:
        image, fields = await _read(request, lease)
        if image is None:
            raise ImageError("No image was sent. It goes in the multipart field image")
        least = fields.get("min_confidence", "").strip().replace(",", ".") or DEFAULT_CONFIDENCE
        options: dict[str, float] = {"threshold": parse_fraction("min_confidence", least)}
        if gateway.settings.frigate:
            options["max_detections"] = FRIGATE_MOST
        found, _, timing_ms = await infer(gateway, "detect", model, image, options, lease, request.receive)
    assert isinstance(found, Detections)
    predictions = _predictions(found, FRIGATE_LABELS if gateway.settings.frigate else {})
    labels = list(dict.fromkeys(prediction["label"] for prediction in predictions))
    whole_ms = round(1000 * (time.monotonic() - started))
    return json_reply(
        {
            "success": True,
            "predictions": predictions,
            "duration": whole_ms,
            "message": f"Found {', '.join(labels)}" if labels else "No objects found",
            "count": len(predictions),
            "code": 200,
            "inferenceMs": round(timing_ms["infer"]),
            "processMs": round(sum(timing_ms.values())),
            "analysisRoundTripMs": whole_ms,
            "command": "custom" if model else "detect",
            "moduleId": "darkserve",
            "moduleName": "darkserve",
            "inferenceDevice": "GPU" if found.device.startswith("cuda") else "CPU",
        }
    )


def _predictions(found: Detections, spellings: dict[str, str]) -> list[dict[str, Any]]:
    rows = zip(found.labels, found.scores.tolist(), found.boxes.round().astype(int).tolist(), strict=True)
    return [
        {
            "label": spellings.get(label, label),
            "confidence": round(score, 6),
            **dict(zip(("x_min", "y_min", "x_max", "y_max"), box, strict=True)),
        }
        for label, score, box in rows
    ]


@routes.add("GET", "/status/ping")
@routes.add("GET", "/status/version")
async def status(request: Request) -> Response:
    """darkserve's version."""
    await _check_key(request)
    return json_reply({"success": True, "message": ".".join(map(str, _VERSION.values())), "version": _VERSION})


@routes.add("GET", "/status/updateavailable")
async def update_available(request: Request) -> Response:
    """Always no: the server looks nothing up."""
    await _check_key(request)
    versions = dict.fromkeys(("version", "current", "latest"), _VERSION)
    return json_reply({"success": True, "message": "Updates are not looked for", "updateAvailable": False, **versions})
