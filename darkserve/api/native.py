"""darkserve's own routes."""

import io
import re
import reprlib
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import orjson
from fastapi import Form, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field, field_validator

from darkserve.api import schemas
from darkserve.api.context import CurrentWorker, may_see_streams
from darkserve.api.errors import IMAGE_STATUSES, Failure, error_responses
from darkserve.api.image_route import FILE_SCHEMA, Admitted, AdmittedRequest, ImageFile, ImageRoute
from darkserve.api.multipart import Part
from darkserve.api.routers import make_router
from darkserve.api.upload import Upload, merge_fields
from darkserve.engines.engine import decoded
from darkserve.errors import ImageError, OptionError
from darkserve.formats.darknet.output import result_json
from darkserve.media.drawing import draw
from darkserve.options import ClassifyOptions, DetectOptions, Options, refusal
from darkserve.results import Detections
from darkserve.serve.ipc.messages import ModelStatus
from darkserve.serve.worker.gateway import Reply
from darkserve.serve.worker.lease import SCRATCH_PER_PIXEL, RequestLease
from darkserve.system.terminal import printable

IMAGE_FIELDS = ("image", "file")
LONGEST_JPEG_SIDE = 65500

_TEXT_BODY = re.compile(rb'(\xef\xbb\xbf)?\s*([{\["]|(\w+=)?data(:|%3A)|(\w+=)?[\w+/%\r\n-]{64})')  # JSON, or base64
_HOW_TO_SEND = (
    "This is JSON or base64 text, not an image. Send the file's own bytes, as the whole body "
    "(curl --data-binary @dog.jpg) or in the multipart field image (curl -F image=@dog.jpg)"
)


class NativeImageRoute(ImageRoute):
    form_names_model = True

    def requested_model(self, upload: Upload) -> str | None:
        return _fields(upload).get("model")


def _fields(upload: Upload) -> dict[str, str]:
    """The text fields of the query and the form."""
    if not upload.query and not upload.parts:
        return {}
    pairs = list(upload.query)
    for part in upload.parts or ():
        if part.name not in IMAGE_FIELDS and not part.filename:
            pairs.append((part.name, part.text))
    return merge_fields(pairs)


def _image_part(parts: list[Part]) -> Part:
    images = [part for part in parts if part.name in IMAGE_FIELDS]
    if len(images) > 1:
        raise ImageError(f"The form has {len(images)} images. Send one in each request")
    if not images:
        names = reprlib.repr([part.name for part in parts])
        raise ImageError(f"The form has no field called image or file. Its fields are {names}")
    for part in parts:
        if part.filename and part.name not in IMAGE_FIELDS:
            raise OptionError(f"The field {reprlib.repr(part.name)} is a file. Send one image in each request")
    return images[0]


class ImageForm(BaseModel):
    """The image may also be the whole body, which is faster. The query's options may also be fields of the form."""

    image: ImageFile

    @classmethod
    async def read(cls, request: AdmittedRequest) -> Self:
        upload = request.upload
        return cls(image=upload.body if upload.parts is None else _image_part(upload.parts).data)


class _Query(Options):
    """A request's options, and the fields that are not the model's."""

    task: ClassVar[str]

    model: str = Field(default="", description="A name from `/models`. Left out: the default model.")

    @classmethod
    async def read(cls, request: AdmittedRequest) -> Self:
        request.require(cls.task)
        fields = _fields(request.upload)
        return cls.model_validate(fields) if fields else cls._empty()

    @classmethod
    @cache
    def _empty(cls) -> Self:
        return cls()

    def over(self, defaults: DetectOptions | ClassifyOptions) -> DetectOptions | ClassifyOptions:
        """The model's default options, with those that the request gives in their place."""
        given = self.model_fields_set - {"model", "format"}
        if not given:
            return defaults
        return defaults.model_copy(update={name: getattr(self, name) for name in given})


Format = Literal["json", "darknet", "jpeg"]


class DetectQuery(DetectOptions, _Query):
    task = "detect"

    format: Format = Field(default="json", description="`darknet` is Darknet's result.json; `jpeg` has boxes drawn.")

    @field_validator("format", mode="before")
    @classmethod
    def _check_format(cls, value: str) -> str:
        if value not in get_args(Format):
            raise refusal("format", "json, darknet or jpeg", value)
        return value


class ClassifyQuery(ClassifyOptions, _Query):
    task = "classify"

    format: Literal["json"] = "json"

    @field_validator("format", mode="before")
    @classmethod
    def _check_format(cls, value: str) -> str:
        if value != "json":
            raise refusal("format", "json for a classifier", value)
        return value


def error_body(failure: Failure) -> schemas.ErrorReply:
    return schemas.ErrorReply(error=schemas.ErrorDetail(code=failure.code, message=failure.message))


def _errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return error_responses(schemas.ErrorReply, *statuses)


images = make_router("darkserve", route_class=NativeImageRoute, responses=_errors(*IMAGE_STATUSES))
router = make_router("darkserve")

_Image = Annotated[ImageForm, Form(media_type="multipart/form-data")]
_PLAIN_TEXT = {"content": {"text/plain": {"schema": {"type": "string"}}}}
_RAW_BODY = {"requestBody": {"content": {"application/octet-stream": {"schema": FILE_SCHEMA}}}}


@images.post(
    "/detect",
    response_model=schemas.DetectReply | list[schemas.DarknetFrame],
    responses={200: {"content": {"image/jpeg": {"schema": FILE_SCHEMA}}}},
    openapi_extra=_RAW_BODY,
)
async def detect(request: Admitted, form: _Image, query: Annotated[DetectQuery, Query()]) -> Response:
    """Find the objects in an image: the raw body, or the multipart field `image` or `file`."""
    options = query.over(request.version.defaults)
    if options.then and query.format == "darknet":
        raise OptionError("format=darknet cannot hold a second model's results. Use format=json, or add then=off")
    reply = await _infer(request, form.image, options)
    if query.format == "json":
        return _json_response(reply)
    assert isinstance(reply.result, Detections)
    if query.format == "darknet":
        parts = request.upload.parts
        filename = _image_part(parts).filename if parts else None
        return Response(result_json(reply.result, filename or ""), media_type="application/json")
    drawn = await request.lease.run_in(request.worker.threads, _draw_jpeg, reply, request.lease)
    return Response(drawn, media_type="image/jpeg")


@images.post("/classify", response_model=schemas.ClassifyReply, openapi_extra=_RAW_BODY)
async def classify(request: Admitted, form: _Image, query: Annotated[ClassifyQuery, Query()]) -> Response:
    """The likeliest classes of an image, sent as to `/detect`."""
    return _json_response(await _infer(request, form.image, query.over(request.version.defaults)))


async def _infer(request: AdmittedRequest, image: bytes, options: DetectOptions | ClassifyOptions) -> Reply:
    try:
        return await request.infer(image, options)
    except ImageError:
        if _TEXT_BODY.match(image, 0, 1000):
            raise ImageError(_HOW_TO_SEND) from None
        raise


def _json_response(reply: Reply) -> Response:
    """`to_dict` is the one writer of this schema, for Python and `--json` too. The tests hold the two together."""
    fields = reply.result.to_dict()
    fields["timing_ms"] = reply.timing_ms
    return Response(orjson.dumps(fields), media_type="application/json")


def _draw_jpeg(reply: Reply, lease: RequestLease) -> bytes:
    assert isinstance(reply.result, Detections)
    width, height = reply.result.image_size
    if max(width, height) > LONGEST_JPEG_SIDE:
        raise OptionError(f"format: a JPEG's sides are at most {LONGEST_JPEG_SIDE}, not {width}x{height}")
    lease.take(SCRATCH_PER_PIXEL * width * height)
    file = io.BytesIO()
    draw(decoded(reply.pixels), reply.result).save(file, "JPEG", quality=90)
    return file.getvalue()


@router.get("/models", responses=_errors(401, 503))
async def list_models(worker: CurrentWorker) -> schemas.ModelList:
    """Every model and its state. 503 for the moment until an engine has reported them."""
    engines = worker.engines
    engines.check_models_known()
    models = [_model_info(status, engines.device, engines.default_model) for status in engines.models.values()]
    return schemas.ModelList(models=models)


def _model_info(status: ModelStatus, device: str, default: str | None) -> schemas.ModelInfo:
    version = status.version
    fields = {
        "name": status.name,
        "model_version": version and version.id,
        "task": version and version.task,
        "input": version and version.input,
        "labels": version.labels if version else [],
        "device": device,
        "precision": version and version.precision,
        "threshold": getattr(version and version.defaults, "threshold", None),
        "then": version and version.defaults.then,
        "state": status.state,
        "default": status.name == default,
        "error": status.error and printable(status.error),
    }
    return schemas.ModelInfo.model_validate(fields)


@router.get("/healthz", responses=_errors(503))
async def healthz(worker: CurrentWorker) -> schemas.Health:
    """200 unless only a restart from outside can help."""
    worker.check_live()
    return schemas.Health(status="ok")


@router.get("/readyz", responses=_errors(503))
async def readyz(worker: CurrentWorker) -> schemas.Readiness:
    """200 once every model is warm; 503 until then, and while an engine hangs or restarts."""
    engines = worker.engines
    engines.check_ready()
    versions = {name: status.version for name, status in engines.models.items() if status.version}
    version = versions.get(engines.default_model or "") or next(iter(versions.values()))
    return schemas.Readiness(status="ready", device=engines.device, precision=version.precision)


@router.get("/metrics", response_class=Response, responses={200: _PLAIN_TEXT, **_errors(401)})
async def metrics(request: Request, worker: CurrentWorker) -> Response:
    """Prometheus text, for all the server's processes."""
    return Response(await worker.scrape(with_cameras=may_see_streams(request)), media_type=CONTENT_TYPE_LATEST)
