"""The OpenAPI document. The routes read their own requests, for speed and for the limits, so it is written out here."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from starlette.routing import Route

from darkserve.api.replies import CODES
from darkserve.options import ClassifyOptions, DetectOptions, Options
from darkserve.serve.settings import Settings
from darkserve.system.version import VERSION

FORMATS = ("json", "darknet", "jpeg")
LONGEST_JPEG_SIDE = 65500

Schema = dict[str, Any]

TEXT, NUMBER, WHOLE, SWITCH = ({"type": kind} for kind in ("string", "number", "integer", "boolean"))
FILE = {"type": "string", "format": "binary"}


class Routes:
    """One wire format's routes, each with its part of the document."""

    def __init__(self, tag: str, prefix: str = "") -> None:
        self.tag, self._prefix = tag, prefix
        self.routes: list[tuple[Route, dict[str, Any]]] = []

    def add(self, method: str, path: str, openapi: dict | None = None, shown: bool = True) -> Callable:
        def decorate(handler: Callable) -> Callable:
            route = Route(self._prefix + path, handler, methods=[method], include_in_schema=shown)
            self.routes.append((route, openapi or {}))
            return handler

        return decorate


def document(wire_formats: Iterable[Routes], settings: Settings, example_model: str) -> Schema:
    paths: Schema = {}
    for wire in wire_formats:
        for route, own in wire.routes:
            if route.include_in_schema:
                method, model = min(route.methods or ()).lower(), {"name": "model", "in": "path", "required": True}
                paths.setdefault(route.path, {})[method] = {
                    "tags": [wire.tag],
                    "summary": route.name.replace("_", " ").title(),
                    "description": route.endpoint.__doc__ or "",
                    "operationId": re.sub(r"\W", "_", f"{route.name}{route.path}_{method}"),
                    "parameters": [{**model, "schema": TEXT, "example": example_model}] * ("{model}" in route.path),
                    **_replies(_json({})),
                    **own,
                }
    info = {"title": "darkserve", "summary": "An inference server for Darknet (YOLO) models.", "version": VERSION}
    whole: Schema = {"openapi": "3.1.0", "info": info, "servers": [{"url": settings.root_path or "/"}], "paths": paths}
    if settings.api_key:
        whole["components"] = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
        whole["security"] = [{"key": []}]
    return whole


def record(*optional: str, **fields: Schema) -> Schema:
    return {"type": "object", "properties": fields, "required": [name for name in fields if name not in optional]}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def body(*, required: bool = True, **by_type: Schema) -> Schema:
    kinds = {"form": "multipart/form-data", "raw": "application/octet-stream", "json": "application/json"}
    content = {kinds[kind]: {"schema": schema} for kind, schema in by_type.items()}
    return {"requestBody": {"required": required, "content": content}}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _parameter(name: str, schema: Schema, text: str) -> Schema:
    return {"name": name, "in": "query", "schema": schema, "description": text}


def _query(options: type[Options]) -> list[Schema]:
    """With no `default`: Swagger UI would send it, and so override the model's own."""
    return [
        _parameter("model", TEXT, "A name from `/models`. Left out: the default model."),
        *(
            _parameter(name, o.kind.json_schema, f"{o.help} Default: {o.default}.")
            for name, o in options.describe().items()
        ),
    ]


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _replies(success: Schema, *statuses: int) -> Schema:
    replies: Schema = {"200": {"description": "Success", "content": success}}
    for status in statuses:
        codes = list(dict.fromkeys(code for its_status, code in CODES.values() if its_status == status))
        error = record(error=record(code={**TEXT, "enum": codes}, message=TEXT))
        replies[str(status)] = {"description": ", ".join(codes), "content": _json(error)}
    return {"responses": replies}


_ALL_ERRORS = sorted({status for status, _ in CODES.values()})
_FORMAT = _parameter("format", {**TEXT, "enum": FORMATS}, "`darknet` is Darknet's result.json; `jpeg` has boxes drawn.")
_IMAGE = body(form=record(image=FILE), raw=FILE)
_CLASS = {"label": TEXT, "class_id": WHOLE, "confidence": NUMBER, "path": list_of(TEXT)}
_ANSWER = {
    **dict.fromkeys(("model", "model_version", "device", "precision"), TEXT),
    **dict.fromkeys(("width", "height"), WHOLE),
    "timing_ms": record(decode=NUMBER, queue=NUMBER, infer=NUMBER),
}
_DETECTION = record("path", **_CLASS, box=record(x1=NUMBER, y1=NUMBER, x2=NUMBER, y2=NUMBER))
_DETECTIONS = record(**_ANSWER, truncated=SWITCH, detections=list_of(_DETECTION))
_DARKNET = list_of(record(frame_id=WHOLE, filename=TEXT, objects=list_of({"type": "object"})))
_MODEL = record(
    name=TEXT,
    **dict.fromkeys(("model_version", "task", "precision", "error"), _or_null(TEXT)),
    input=_or_null(list_of(WHOLE)),
    labels=list_of(TEXT),
    threshold=_or_null(NUMBER),
    device=TEXT,
    state={**TEXT, "enum": ["loading", "ready", "shadow", "disk", "failed"]},
    default=SWITCH,
)

DETECT = {
    "parameters": [*_query(DetectOptions), _FORMAT],
    **_IMAGE,
    **_replies({**_json({"anyOf": [_DETECTIONS, _DARKNET]}), "image/jpeg": {"schema": FILE}}, *_ALL_ERRORS),
}
CLASSIFY = {
    "parameters": _query(ClassifyOptions),
    **_IMAGE,
    **_replies(_json(record(**_ANSWER, classes=list_of(record("path", **_CLASS)))), *_ALL_ERRORS),
}
MODELS = _replies(_json(record(models=list_of(_MODEL))), 401)
READY = _replies(_json(record(status=TEXT, device=TEXT, precision=TEXT)), 503)
METRICS = _replies({"text/plain": {"schema": TEXT}}, 401)
