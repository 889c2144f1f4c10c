"""KServe v2 over HTTP, with Triton's binary tensors and compression. An image file goes in, and boxes come out."""

import base64
import reprlib
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from darkserve.api import intake, openapi
from darkserve.api.intake import MAX_FIELD_BYTES, ON_LOOP_BYTES, check_size, gateway_of, read_body
from darkserve.api.replies import Failure, json_reply
from darkserve.errors import ImageError, OptionError
from darkserve.results import Detections, Result
from darkserve.serve.errors import UnknownModelError
from darkserve.serve.ipc.messages import Version
from darkserve.serve.worker.lease import RequestLease
from darkserve.system.terminal import printable
from darkserve.system.version import VERSION

PREFIX = "/v2"
routes = openapi.Routes("KServe v2", PREFIX)

JSON_LENGTH = "Inference-Header-Content-Length"
_LENGTH = struct.Struct("<I")
_OUTPUTS = {
    "boxes": ("FP32", [-1, 4]),
    "scores": ("FP32", [-1]),
    "class_ids": ("INT32", [-1]),
    "labels": ("BYTES", [-1]),
}
_PROTOCOL_PARAMETERS = ("binary_data_output", "priority", "timeout")  # the rest are our options
_WINDOW_BITS = {"gzip": 31, "deflate": 15}
_MOST_JSON_MARKS = 1000  # parsed, a long list of numbers takes many times the memory of its text

_Parameters = dict[str, bool | int | float | str]


class _InputParameters(BaseModel):
    binary_data_size: NonNegativeInt | None = None


class _Input(BaseModel):
    name: str
    shape: list[int]
    datatype: str
    parameters: _InputParameters = _InputParameters()
    data: tuple[str] | tuple[tuple[str]] | None = None


class _Output(BaseModel):
    name: str
    parameters: _Parameters = {}


class _Infer(BaseModel):
    inputs: list[_Input] = Field(min_length=1, max_length=1)
    id: str | None = Field(None, max_length=MAX_FIELD_BYTES)
    parameters: _Parameters = {}
    outputs: list[_Output] = []


def error_body(failure: Failure) -> object:
    return {"error": failure.message}


@routes.add("GET", "")
async def server_metadata(request: Request) -> Response:
    extensions = ["binary_tensor_data", "parameters"]
    return json_reply({"name": "darkserve", "version": VERSION, "extensions": extensions})


@routes.add("GET", "/health/live")
async def live(request: Request) -> Response:
    gateway_of(request).engines.check_live()
    return json_reply({"live": True})


@routes.add("GET", "/health/ready")
async def ready(request: Request) -> Response:
    gateway_of(request).engines.check_ready()
    return json_reply({"ready": True})


@routes.add("POST", "/repository/index")
async def index(request: Request) -> Response:
    return json_reply(
        [
            {"name": status.name, "version": status.version.id, "state": "READY"}
            if status.version
            else {
                "name": status.name,
                "state": "UNAVAILABLE" if status.error else "LOADING",
                "reason": printable(status.error or ""),
            }
            for status in gateway_of(request).engines.models.values()
        ]
    )


def _find(request: Request) -> tuple[str, Version]:
    status, version = gateway_of(request).engines.find(request.path_params["model"])
    _check_version(request, version.id)
    return status.name, version


def _check_version(request: Request, serving: str) -> None:
    """Triton's clients are often set up with version 1, which here means whichever is serving."""
    if (asked := request.path_params.get("version", "1")) not in ("1", serving):
        raise UnknownModelError(f"This model is at version {serving}, not {reprlib.repr(asked)}")


def _output_names(version: Version) -> list[str]:
    return [name for name in _OUTPUTS if name != "boxes" or version.task == "detect"]


@routes.add("GET", "/models/{model}/ready")
@routes.add("GET", "/models/{model}/versions/{version}/ready", shown=False)
async def model_ready(request: Request) -> Response:
    model, _ = _find(request)
    return json_reply({"name": model, "ready": True})


@routes.add("GET", "/models/{model}")
@routes.add("GET", "/models/{model}/versions/{version}", shown=False)
async def model_metadata(request: Request) -> Response:
    model, version = _find(request)
    outputs = [{"name": n, "datatype": _OUTPUTS[n][0], "shape": _OUTPUTS[n][1]} for n in _output_names(version)]
    inputs = [{"name": "image", "datatype": "BYTES", "shape": [1]}]
    return json_reply(
        {"name": model, "versions": [version.id], "platform": "darknet", "inputs": inputs, "outputs": outputs}
    )


_TENSOR = openapi.record(
    name={"const": "image"}, datatype={"const": "BYTES"}, shape={"const": [1]}, data=openapi.list_of(openapi.TEXT)
)
_BLACK_DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
_EXAMPLE = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": [_BLACK_DOT]}]}
_REQUEST = openapi.record("parameters", inputs=openapi.list_of(_TENSOR), parameters={"type": "object"})
_BODY = openapi.body(json={**_REQUEST, "example": _EXAMPLE})


@routes.add("POST", "/models/{model}/infer", _BODY)
@routes.add("POST", "/models/{model}/versions/{version}/infer", shown=False)
async def infer(request: Request) -> Response:
    """The input `image` is one image file: a binary tensor or, in JSON, base64. `parameters` holds the options."""
    gateway = gateway_of(request)
    with gateway.lease() as lease:
        body = await read_body(request, lease)
        model, version = _find(request)
        if (encoding := request.headers.get("content-encoding", "identity").lower()) != "identity":
            body = await lease.run_in(gateway.threads, _expand, body, encoding, gateway.settings.max_body, lease)
        length = request.headers.get(JSON_LENGTH)
        if len(body) > ON_LOOP_BYTES:
            asked, image = await lease.run_in(gateway.threads, _parse, body, length)
        else:
            asked, image = _parse(body, length)
        outputs = _chosen_outputs(asked, _output_names(version))
        options = {name: value for name, value in asked.parameters.items() if name not in _PROTOCOL_PARAMETERS}
        result = (await intake.infer(gateway, version.task, model, image, options, lease, request.receive)).result
    _check_version(request, result.model_version)
    return _reply(result, asked.id, outputs, request.headers.get("accept-encoding", ""))


def _expand(body: bytes, encoding: str, limit: int, lease: RequestLease) -> bytes:
    if encoding not in _WINDOW_BITS:
        raise OptionError(f"Content-Encoding must be gzip or deflate, not {reprlib.repr(encoding)}")
    stream, pieces, size = zlib.decompressobj(_WINDOW_BITS[encoding]), [], 0
    try:
        while not stream.eof and (piece := stream.decompress(body, 1 << 20)):
            check_size(size := size + len(piece), limit)
            lease.take(len(piece))
            pieces.append(piece)
            body = stream.unconsumed_tail
    except zlib.error as error:
        raise OptionError(f"The body is not valid {encoding}: {error}") from None
    if not stream.eof:
        raise OptionError(f"The {encoding} body is cut off")
    return b"".join(pieces)


def _parse(body: bytes, json_length: str | None) -> tuple[_Infer, bytes]:
    """The request, and its image file."""
    split = len(body)
    if json_length is not None:
        if not (json_length.isdecimal() and len(json_length) < 20 and (split := int(json_length)) <= len(body)):
            raise OptionError(f"{JSON_LENGTH} is {reprlib.repr(json_length)}, but the body has {len(body)} bytes")
        if split == 0:
            prefixed = len(body) >= _LENGTH.size and _LENGTH.unpack_from(body)[0] == len(body) - _LENGTH.size
            asked = _Infer.model_construct(inputs=[], parameters={"binary_data_output": True})
            return asked, body[_LENGTH.size :] if prefixed else body
    if body.count(b",", 0, split) > _MOST_JSON_MARKS:
        raise OptionError("The JSON has too many values. The input is one image file as BYTES, not a tensor of pixels")
    try:
        asked = _Infer.model_validate_json(body[:split])
    except ValidationError as error:
        first = error.errors()[0]
        raise OptionError(f"{'.'.join(map(str, first['loc']))[:200] or 'The request'}: {first['msg']}") from None
    return asked, _image_of(asked.inputs[0], body[split:])


def _image_of(tensor: _Input, binary: bytes) -> bytes:
    if (tensor.name, tensor.datatype) != ("image", "BYTES") or tensor.shape not in ([1], [1, 1]):
        given = reprlib.repr((tensor.name, tensor.datatype, tensor.shape))
        raise OptionError(f"The input must be image, of datatype BYTES and shape [1]: one image file. It is {given}")
    size = tensor.parameters.binary_data_size
    if (size or 0) != len(binary):
        raise OptionError(f"binary_data_size is {size}, but {len(binary)} bytes follow the JSON")
    if size is not None:
        if size < _LENGTH.size or _LENGTH.unpack_from(binary)[0] != size - _LENGTH.size:
            raise OptionError("A BYTES element is a 4-byte little-endian length and then that many bytes")
        return binary[_LENGTH.size :]
    if tensor.data is None:
        raise OptionError("The input has neither data nor binary_data_size")
    (text,) = tensor.data
    try:
        return base64.b64decode(text if isinstance(text, str) else text[0])
    except ValueError as error:
        raise ImageError(f"In JSON, the image must be base64: {error}") from None


def _chosen_outputs(asked: _Infer, names: list[str]) -> dict[str, bool]:
    """Whether each is to be binary."""
    binary = asked.parameters.get("binary_data_output", False)
    for output in asked.outputs:
        if output.name not in names:
            raise OptionError(f"There is no output {reprlib.repr(output.name)}. The outputs are {', '.join(names)}")
        for parameter in output.parameters.keys() - {"binary_data"}:
            raise OptionError(f"The output parameter {reprlib.repr(parameter)} is not supported")
    chosen = {output.name: bool(output.parameters.get("binary_data", binary)) for output in asked.outputs}
    return chosen or dict.fromkeys(names, bool(binary))


def _tensors(result: Result, outputs: dict[str, bool]) -> Iterator[tuple[dict[str, Any], bytes]]:
    for name, binary in outputs.items():
        datatype, shape = _OUTPUTS[name]
        values = getattr(result, name)
        if datatype == "BYTES":
            data = values
            raw = b"".join(_LENGTH.pack(len(label)) + label for label in map(str.encode, values))
        else:
            array = np.asarray(values, "<f4" if datatype == "FP32" else "<i4")
            data, raw = array.ravel().tolist(), array.tobytes()
        content = {"parameters": {"binary_data_size": len(raw)}} if binary else {"data": data}
        yield {"name": name, "datatype": datatype, "shape": [len(result), *shape[1:]], **content}, raw * binary


def _reply(result: Result, request_id: str | None, outputs: dict[str, bool], accepted: str) -> Response:
    tensors, binaries = zip(*_tensors(result, outputs), strict=True)
    parameters = {"width": result.image_size[0], "height": result.image_size[1], "precision": result.precision}
    if isinstance(result, Detections):
        parameters["truncated"] = result.truncated
    fields = {"model_name": result.model, "model_version": result.model_version, "parameters": parameters}
    body = to_json({**fields, **({} if request_id is None else {"id": request_id}), "outputs": tensors})
    headers = {"Content-Type": "application/json"}
    if any(outputs.values()):
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(body))}
        body += b"".join(binaries)
    for encoding in [name for name in map(str.strip, accepted.lower().split(",")) if name in _WINDOW_BITS][:1]:
        body, headers["Content-Encoding"] = zlib.compress(body, 1, _WINDOW_BITS[encoding]), encoding
    return Response(body, headers=headers)
