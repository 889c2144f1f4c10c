"""The bodies of KServe's inference, with Triton's binary tensors and compression. An image goes in; boxes come out."""

import base64
import reprlib
import struct
import zlib

import numpy as np
from fastapi import Response
from pydantic import PrivateAttr, ValidationError

from darkserve.api.image_route import AdmittedRequest
from darkserve.api.kserve_schemas import (
    InferReply,
    InferReplyParameters,
    InferRequest,
    InputTensor,
    OutputTensor,
    TensorMetadata,
    TensorParameters,
)
from darkserve.api.upload import ON_LOOP_BYTES, check_size
from darkserve.errors import ImageError, OptionError
from darkserve.results import Detections, Result
from darkserve.serve.worker.lease import RequestLease

JSON_LENGTH = "Inference-Header-Content-Length"

INPUT = TensorMetadata(name="image", datatype="BYTES", shape=[1])
_OUTPUTS = {
    "boxes": TensorMetadata(name="boxes", datatype="FP32", shape=[-1, 4]),
    "scores": TensorMetadata(name="scores", datatype="FP32", shape=[-1]),
    "class_ids": TensorMetadata(name="class_ids", datatype="INT32", shape=[-1]),
    "labels": TensorMetadata(name="labels", datatype="BYTES", shape=[-1]),
}
_LENGTH = struct.Struct("<I")  # before each element of a binary BYTES tensor
_WINDOW_BITS = {"gzip": 31, "deflate": 15}
_MOST_JSON_COMMAS = 1000  # parsed, a long list of numbers takes many times the memory of its text


def outputs_of(task: str) -> list[TensorMetadata]:
    return [tensor for name, tensor in _OUTPUTS.items() if name != "boxes" or task == "detect"]


class InferBody(InferRequest):
    """The input `image` is one image file: base64 in this JSON, or a binary tensor after it."""

    _image: bytes = PrivateAttr()

    @property
    def image(self) -> bytes:
        return self._image

    @staticmethod
    async def read(request: AdmittedRequest) -> "InferBody":
        upload = request.upload
        threads = request.worker.threads
        body = upload.body
        encoding = (upload.header(b"content-encoding") or "identity").lower()
        if encoding != "identity":
            limit = request.worker.settings.max_body
            body = await request.lease.run_in(threads, _decompress, body, encoding, limit, request.lease)
        json_length = upload.header(JSON_LENGTH.lower().encode())
        if len(body) > ON_LOOP_BYTES:
            return await request.lease.run_in(threads, _parse, body, json_length)
        return _parse(body, json_length)


def _decompress(body: bytes, encoding: str, limit: int, lease: RequestLease) -> bytes:
    if encoding not in _WINDOW_BITS:
        raise OptionError(f"Content-Encoding must be gzip or deflate, not {reprlib.repr(encoding)}")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    pieces = []
    size = 0
    while not stream.eof:
        try:
            piece = stream.decompress(body, 1 << 20)
        except zlib.error as error:
            raise OptionError(f"The body is not valid {encoding}: {error}") from None
        if not piece and not stream.eof:
            raise OptionError(f"The {encoding} body is cut off")
        size += len(piece)
        check_size(size, limit)
        lease.take(len(piece))
        pieces.append(piece)
        body = stream.unconsumed_tail
    return b"".join(pieces)


def _parse(body: bytes, json_length: str | None) -> InferBody:
    split = len(body) if json_length is None else _checked_length(json_length, body)
    if json_length is not None and split == 0:  # the body is the tensor alone
        request = InferBody.model_construct(inputs=[], parameters={"binary_data_output": True})
        request._image = body[_LENGTH.size :] if _is_one_element(body) else body
        return request
    if body.count(b",", 0, split) > _MOST_JSON_COMMAS:
        raise OptionError("The JSON has too many values. The input is one image file as BYTES, not a tensor of pixels")
    try:
        request = InferBody.model_validate_json(body[:split])
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:200]
        raise OptionError(f"{place or 'The request'}: {first['msg']}") from None
    request._image = _image_of(request.inputs[0], body[split:])
    return request


def _checked_length(json_length: str, body: bytes) -> int:
    if not (json_length.isdecimal() and len(json_length) < 20 and int(json_length) <= len(body)):
        raise OptionError(f"{JSON_LENGTH} is {reprlib.repr(json_length)}, but the body has {len(body)} bytes")
    return int(json_length)


def _is_one_element(binary: bytes) -> bool:
    return len(binary) >= _LENGTH.size and _LENGTH.unpack_from(binary)[0] == len(binary) - _LENGTH.size


def _image_of(tensor: InputTensor, binary: bytes) -> bytes:
    if (tensor.name, tensor.datatype) != (INPUT.name, INPUT.datatype) or tensor.shape not in ([1], [1, 1]):
        given = reprlib.repr((tensor.name, tensor.datatype, tensor.shape))
        raise OptionError(f"The input must be image, of datatype BYTES and shape [1]: one image file. It is {given}")
    size = tensor.parameters.binary_data_size if tensor.parameters else None
    if (size or 0) != len(binary):
        raise OptionError(f"binary_data_size is {size}, but {len(binary)} bytes follow the JSON")
    if size is not None:
        if not _is_one_element(binary):
            raise OptionError("A BYTES element is a 4-byte little-endian length and then that many bytes")
        return binary[_LENGTH.size :]
    if tensor.data is None:
        raise OptionError("The input has neither data nor binary_data_size")
    texts = [text for row in tensor.data for text in ([row] if isinstance(row, str) else row)]
    if len(texts) != 1:
        raise OptionError(f"The input's data must be one image file, and it has {len(texts)} elements")
    try:
        return base64.b64decode(texts[0])
    except ValueError as error:
        raise ImageError(f"In JSON, the image must be base64: {error}") from None


def chosen_outputs(request: InferRequest, task: str) -> dict[str, bool]:
    """The names of the outputs to give, and whether each is to be binary."""
    names = [tensor.name for tensor in outputs_of(task)]
    binary = bool((request.parameters or {}).get("binary_data_output"))
    chosen = {}
    for output in request.outputs or ():
        if output.name not in names:
            raise OptionError(f"There is no output {reprlib.repr(output.name)}. The outputs are {', '.join(names)}")
        parameters = output.parameters or {}
        for name in parameters:
            if name != "binary_data":
                raise OptionError(f"The output parameter {reprlib.repr(name)} is not supported")
        chosen[output.name] = bool(parameters.get("binary_data", binary))
    return chosen or dict.fromkeys(names, binary)


def write_reply(result: Result, request_id: str | None, outputs: dict[str, bool], accept_encoding: str) -> Response:
    tensors = [_output(result, name, binary) for name, binary in outputs.items()]
    width, height = result.image_size
    parameters = InferReplyParameters(
        width=width,
        height=height,
        precision=result.precision,
        truncated=result.truncated if isinstance(result, Detections) else None,
        warnings="\n".join(result.warnings) or None,
    )
    reply = InferReply(
        model_name=result.model,
        model_version=result.model_version,
        parameters=parameters,
        id=request_id,
        outputs=[tensor for tensor, _ in tensors],
    )
    body = reply.model_dump_json(exclude_none=True).encode()
    headers = {"Content-Type": "application/json"}
    if any(outputs.values()):
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(body))}
        body += b"".join(raw for _, raw in tensors)
    accepted = (name.strip() for name in accept_encoding.lower().split(","))
    encoding = next((name for name in accepted if name in _WINDOW_BITS), None)
    if encoding:
        body = zlib.compress(body, 1, _WINDOW_BITS[encoding])
        headers["Content-Encoding"] = encoding
    return Response(body, headers=headers)


def _output(result: Result, name: str, binary: bool) -> tuple[OutputTensor, bytes]:
    """A tensor's JSON, and its bytes if it is binary."""
    metadata = _OUTPUTS[name]
    tensor = OutputTensor(name=name, datatype=metadata.datatype, shape=[len(result), *metadata.shape[1:]])
    values = getattr(result, name)
    if metadata.datatype == "BYTES":
        raw = b"".join(_LENGTH.pack(len(label)) + label for label in map(str.encode, values))
    else:
        array = np.asarray(values, "<f4" if metadata.datatype == "FP32" else "<i4")
        raw = array.tobytes()
        values = array.ravel().tolist()
    if binary:
        tensor.parameters = TensorParameters(binary_data_size=len(raw))
        return tensor, raw
    tensor.data = values
    return tensor, b""
