"""The routes of DeepStack and CodeProject.AI, as Frigate, Home Assistant and Blue Iris call them."""

import time
from typing import Annotated, Literal, Self
from urllib.parse import parse_qsl

from fastapi import Depends, Form, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from darkserve.api.context import CurrentWorker, key_matches
from darkserve.api.errors import IMAGE_STATUSES, Failure, UnauthorizedError, error_responses
from darkserve.api.image_route import Admitted, AdmittedRequest, ImageFile, ImageRoute
from darkserve.api.multipart import MAX_FIELD_BYTES
from darkserve.api.routers import make_router
from darkserve.api.upload import Upload
from darkserve.engines.choose import is_gpu
from darkserve.errors import ImageError
from darkserve.options import FRACTION
from darkserve.results import Detections
from darkserve.system.version import VERSION

PREFIX = "/v1"
PATHS = f"{PREFIX}/"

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


class DeepStackForm(BaseModel):
    image: ImageFile
    min_confidence: Annotated[float, FRACTION] = DEFAULT_CONFIDENCE
    api_key: str = Field(default="", description="The server's key, unless it is sent as a bearer token")

    @classmethod
    async def read(cls, request: AdmittedRequest) -> Self:
        parts = request.upload.parts or []
        files = [part for part in parts if part.name == "image"] or [part for part in parts if part.filename]
        if not files:
            raise ImageError("No image was sent. It goes in the multipart field image")
        confidence = _fields(request.upload).get("min_confidence", "").strip().replace(",", ".")
        return cls.model_validate({"image": files[0].data, "min_confidence": confidence or DEFAULT_CONFIDENCE})


class DeepStackPrediction(BaseModel):
    """A box, in whole pixels."""

    label: str
    confidence: float
    x_min: int
    y_min: int
    x_max: int
    y_max: int


class _Success(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        json_schema_serialization_defaults_required=True,
    )

    success: bool = True


class DeepStackDetections(_Success):
    predictions: list[DeepStackPrediction] = Field(description="Best first")
    duration: int = Field(description="Milliseconds")
    message: str
    count: int
    code: int = 200
    inference_ms: int
    process_ms: int
    analysis_round_trip_ms: int
    command: Literal["detect", "custom"]
    module_id: str = "darkserve"
    module_name: str = "darkserve"
    inference_device: Literal["CPU", "GPU"]
    warnings: list[str] = Field(
        description="Such as that only the first frame ran. Left out if there are none.",
        exclude_if=lambda warnings: not warnings,
    )


class DeepStackModels(_Success):
    models: list[str]


class DeepStackVersion(BaseModel):
    major: int
    minor: int
    patch: int


class DeepStackStatus(_Success):
    message: str
    version: DeepStackVersion


class DeepStackUpdate(DeepStackStatus):
    update_available: bool = False
    current: DeepStackVersion
    latest: DeepStackVersion


class DeepStackError(BaseModel):
    success: bool
    error: str
    code: int = Field(description="The reply's status")


def error_body(failure: Failure) -> DeepStackError:
    return DeepStackError(success=False, error=failure.message, code=failure.status)


_FORM_FIELDS = ("api_key", "min_confidence", "then")


def _fields(upload: Upload) -> dict[str, str]:
    """The text fields of the query and the form. These clients send fields of their own too, which are ignored."""
    fields = dict(upload.query)
    if upload.parts is None:
        fields.update(parse_qsl(upload.body[:MAX_FIELD_BYTES].decode(errors="replace")))
    else:
        fields.update((part.name, part.text) for part in upload.parts if part.name in _FORM_FIELDS)
    return fields


def _check_key(upload: Upload, key: str | None) -> None:
    if not upload.context.authorized and not key_matches(_fields(upload).get("api_key", "").encode(), key):
        raise UnauthorizedError("Incorrect api key")


async def _require_key(request: Request, worker: CurrentWorker) -> None:
    """For the routes that take no image."""
    upload = Upload(request.scope, {})
    if not upload.context.authorized:
        with worker.lease() as lease:
            await upload.read(request.receive, worker, lease)
            _check_key(upload, worker.settings.api_key)


class DeepStackImageRoute(ImageRoute):
    def check_key(self, upload: Upload, key: str | None) -> None:
        _check_key(upload, key)


_TAG = "DeepStack and CodeProject.AI"
router = make_router(
    _TAG, prefix=PREFIX, dependencies=[Depends(_require_key)], responses=error_responses(DeepStackError, 401)
)
images = make_router(
    _TAG,
    prefix=PREFIX,
    route_class=DeepStackImageRoute,
    responses=error_responses(DeepStackError, *IMAGE_STATUSES),
)

_Form = Annotated[DeepStackForm, Form(media_type="multipart/form-data")]


@images.post("/vision/detection", response_model=DeepStackDetections)
async def deepstack_detect(request: Admitted, form: _Form) -> Response:
    """Detect with the default model."""
    return await _detect(request, form, "detect")


@images.post("/vision/custom/{model}", response_model=DeepStackDetections)
async def deepstack_detect_custom(request: Admitted, model: str, form: _Form) -> Response:
    """Detect with a named model."""
    return await _detect(request, form, "custom")


async def _detect(request: AdmittedRequest, form: DeepStackForm, command: Literal["detect", "custom"]) -> Response:
    request.require("detect")
    frigate = request.worker.settings.frigate
    given: dict[str, object] = {"threshold": form.min_confidence, "max_detections": FRIGATE_MOST if frigate else None}
    given["then"] = _fields(request.upload).get("then")
    found, _, timing_ms = await request.infer_first_stage(form.image, given, "DeepStack")
    assert isinstance(found, Detections)
    predictions = _predictions(found, FRIGATE_LABELS if frigate else {})
    labels = dict.fromkeys(prediction.label for prediction in predictions)
    total_ms = round(1000 * (time.monotonic() - request.upload.context.started))
    reply = DeepStackDetections(
        predictions=predictions,
        duration=total_ms,
        message=f"Found {', '.join(labels)}" if labels else "No objects found",
        count=len(predictions),
        inference_ms=round(timing_ms["infer"]),
        process_ms=round(sum(timing_ms.values())),
        analysis_round_trip_ms=total_ms,
        command=command,
        inference_device="GPU" if is_gpu(found.device) else "CPU",
        warnings=list(found.warnings),
    )
    return Response(reply.model_dump_json(), media_type="application/json")


def _predictions(found: Detections, spellings: dict[str, str]) -> list[DeepStackPrediction]:
    rows = zip(found.labels, found.scores.tolist(), found.boxes.round().astype(int).tolist(), strict=True)
    return [
        DeepStackPrediction(
            label=spellings.get(label, label), confidence=round(score, 6), x_min=x1, y_min=y1, x_max=x2, y_max=y2
        )
        for label, score, (x1, y1, x2, y2) in rows
    ]


@router.post("/vision/custom/list", responses=error_responses(DeepStackError, 503))
async def deepstack_list_models(worker: CurrentWorker) -> DeepStackModels:
    """The detectors' names."""
    worker.engines.check_models_known()
    models = worker.engines.models.values()
    return DeepStackModels(models=[model.name for model in models if model.version and model.version.task == "detect"])


def _version() -> DeepStackVersion:
    major, minor, patch = map(int, VERSION.split(".")[:3])
    return DeepStackVersion(major=major, minor=minor, patch=patch)


# CodeProject.AI moved these routes under /server in its version 2.4.
@router.get("/server/status/ping", name="codeproject_ping")
@router.get("/server/status/version", name="codeproject_version")
@router.get("/status/ping", name="deepstack_ping")
@router.get("/status/version")
async def deepstack_version() -> DeepStackStatus:
    """darkserve's version."""
    return DeepStackStatus(message=VERSION, version=_version())


@router.get("/server/status/updateavailable", name="codeproject_update_available")
@router.get("/status/updateavailable")
async def deepstack_update_available() -> DeepStackUpdate:
    """Always no: the server looks nothing up."""
    version = _version()
    return DeepStackUpdate(message="Updates are not looked for", version=version, current=version, latest=version)
