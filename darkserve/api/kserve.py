"""The routes of KServe v2 over HTTP, with Triton's extensions."""

import reprlib
from typing import Annotated, Any

from fastapi import Depends, Response

from darkserve.api import kserve_schemas as schemas
from darkserve.api import kserve_tensors as tensors
from darkserve.api.context import CurrentWorker
from darkserve.api.errors import IMAGE_STATUSES, Failure, error_responses
from darkserve.api.image_route import FILE_SCHEMA, Admitted, ImageRoute
from darkserve.api.routers import make_router
from darkserve.serve.errors import UnknownModelError
from darkserve.serve.ipc.messages import ModelStatus, Version
from darkserve.system.terminal import printable
from darkserve.system.version import VERSION

PREFIX = "/v2"
ANY_VERSION = "1"  # Triton's clients are often set up with it

_PLATFORM = "darkserve"  # what runs the model, whatever its file's format
_PROTOCOL_PARAMETERS = ("binary_data_output", "priority", "timeout")  # the rest are our options
_CONFIG_TYPES = {"BYTES": "TYPE_STRING", "FP32": "TYPE_FP32", "INT32": "TYPE_INT32"}


def error_body(failure: Failure) -> schemas.KServeError:
    return schemas.KServeError(error=failure.message)


def _errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return error_responses(schemas.KServeError, *statuses)


router = make_router("KServe v2", prefix=PREFIX, responses=_errors(401))
images = make_router("KServe v2", prefix=PREFIX, route_class=ImageRoute, responses=_errors(*IMAGE_STATUSES))


@router.get("")
async def kserve_metadata() -> schemas.ServerMetadata:
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    return schemas.ServerMetadata(name="darkserve", version=VERSION, extensions=extensions)


@router.get("/health/live", responses=_errors(503))
async def kserve_live(worker: CurrentWorker) -> schemas.ServerLive:
    worker.check_live()
    return schemas.ServerLive(live=True)


@router.get("/health/ready", responses=_errors(503))
async def kserve_ready(worker: CurrentWorker) -> schemas.ServerReady:
    worker.engines.check_ready()
    return schemas.ServerReady(ready=True)


@router.post("/repository/index", response_model_exclude_none=True, responses=_errors(503))
async def kserve_index(worker: CurrentWorker) -> list[schemas.RepositoryEntry]:
    worker.engines.check_models_known()
    return [_repository_entry(status) for status in worker.engines.models.values()]


def _repository_entry(status: ModelStatus) -> schemas.RepositoryEntry:
    if status.version:
        return schemas.RepositoryEntry(name=status.name, version=status.version.id, state="READY")
    if status.error:
        return schemas.RepositoryEntry(name=status.name, state="UNAVAILABLE", reason=printable(status.error))
    return schemas.RepositoryEntry(name=status.name, state="LOADING", reason="")


def _check_version(asked: str, serving: str) -> None:
    if asked not in (ANY_VERSION, serving):
        raise UnknownModelError(f"This model is at version {serving}, not {reprlib.repr(asked)}")


async def _serving_version(model: str, worker: CurrentWorker) -> Version:
    _, version = worker.engines.find(model)
    return version


_Serving = Annotated[Version, Depends(_serving_version)]


async def _require_version(version: str, serving: _Serving) -> None:
    _check_version(version, serving.id)


_MODEL: dict[str, Any] = {"responses": _errors(404, 503)}
_MODEL_VERSION: dict[str, Any] = {**_MODEL, "dependencies": [Depends(_require_version)]}


@router.get("/models/{model}/versions/{version}", name="kserve_version_metadata", **_MODEL_VERSION)
@router.get("/models/{model}", **_MODEL)
async def kserve_model_metadata(model: str, serving: _Serving) -> schemas.ModelMetadata:
    outputs = tensors.outputs_of(serving.task)
    return schemas.ModelMetadata(
        name=model, versions=[serving.id], platform=_PLATFORM, inputs=[tensors.INPUT], outputs=outputs
    )


@router.get("/models/{model}/versions/{version}/ready", name="kserve_version_ready", **_MODEL_VERSION)
@router.get("/models/{model}/ready", **_MODEL)
async def kserve_model_ready(model: str, serving: _Serving) -> schemas.ModelReady:
    return schemas.ModelReady(name=model, ready=True)


@router.get("/models/{model}/versions/{version}/config", name="kserve_version_config", **_MODEL_VERSION)
@router.get("/models/{model}/config", **_MODEL)
async def kserve_model_config(model: str, serving: _Serving) -> schemas.ModelConfig:
    return schemas.ModelConfig(
        name=model,
        platform=_PLATFORM,
        backend=_PLATFORM,
        max_batch_size=0,
        input=[_tensor_config(tensors.INPUT)],
        output=[_tensor_config(tensor) for tensor in tensors.outputs_of(serving.task)],
    )


def _tensor_config(tensor: schemas.TensorMetadata) -> schemas.TensorConfig:
    return schemas.TensorConfig(name=tensor.name, data_type=_CONFIG_TYPES[tensor.datatype], dims=tensor.shape)


_INFER: dict[str, Any] = {
    "response_model": schemas.InferReply,
    "responses": {200: {"content": {"application/octet-stream": {"schema": FILE_SCHEMA}}}},
}


@images.post("/models/{model}/infer", **_INFER)
async def kserve_infer(request: Admitted, model: str, body: tensors.InferBody) -> Response:
    """Run a model on the input `image`, which is one image file. `parameters` holds the options."""
    return await kserve_version_infer(request, model, ANY_VERSION, body)


@images.post("/models/{model}/versions/{version}/infer", **_INFER)
async def kserve_version_infer(request: Admitted, model: str, version: str, body: tensors.InferBody) -> Response:
    """The same, if the model is at this version."""
    _check_version(version, request.version.id)
    outputs = tensors.chosen_outputs(body, request.version.task)
    given = {name: value for name, value in (body.parameters or {}).items() if name not in _PROTOCOL_PARAMETERS}
    reply = await request.infer_first_stage(body.image, given, "KServe")
    _check_version(version, reply.result.model_version)  # a reload may have come between
    return tensors.write_reply(reply.result, body.id, outputs, request.upload.header(b"accept-encoding") or "")
