"""The JSON of KServe v2, and of Triton's extensions to it. Clients send null for any field that is optional."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from darkserve.api.multipart import MAX_FIELD_BYTES

Parameters = dict[str, bool | int | float | str | None]

_BLACK_DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
_EXAMPLE: dict = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": [_BLACK_DOT]}]}


class TensorParameters(BaseModel):
    binary_data_size: NonNegativeInt | None = Field(default=None, description="Its bytes, which follow the JSON")


class InputTensor(BaseModel):
    name: str = Field(description="`image`")
    shape: list[int] = Field(description="`[1]`")
    datatype: str = Field(description="`BYTES`")
    parameters: TensorParameters | None = None
    data: list[str | list[str]] | None = Field(default=None, description="One image file, as base64")


class RequestedOutput(BaseModel):
    name: str
    parameters: Parameters | None = None


class InferRequest(BaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    inputs: list[InputTensor] = Field(min_length=1, max_length=1)
    id: str | None = Field(default=None, max_length=MAX_FIELD_BYTES)
    parameters: Parameters | None = Field(default=None, description="The options of `/detect` or `/classify`")
    outputs: list[RequestedOutput] | None = None


class TensorMetadata(BaseModel):
    name: str
    datatype: Literal["BYTES", "FP32", "INT32"]
    shape: list[int]


class OutputTensor(TensorMetadata):
    """It has `data`, or `parameters` if it is binary."""

    data: list[int] | list[float] | list[str] | None = None
    parameters: TensorParameters | None = None


class InferReplyParameters(BaseModel):
    width: int
    height: int
    precision: str
    truncated: bool | None = None
    warnings: str | None = Field(default=None, description="One to a line. Left out if there are none.")


class InferReply(BaseModel):
    model_name: str
    model_version: str
    parameters: InferReplyParameters
    id: str | None = None
    outputs: list[OutputTensor]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ServerLive(BaseModel):
    live: bool


class ServerReady(BaseModel):
    ready: bool


class ModelReady(BaseModel):
    name: str
    ready: bool


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(BaseModel):
    """Triton's model configuration."""

    name: str
    platform: str
    backend: str
    max_batch_size: int = Field(description="0: a request has one image, and the server makes the batches")
    input: list[TensorConfig]
    output: list[TensorConfig]


class RepositoryEntry(BaseModel):
    name: str
    version: str | None = None
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str | None = None


class KServeError(BaseModel):
    error: str
