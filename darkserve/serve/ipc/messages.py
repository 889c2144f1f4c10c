"""What HTTP workers and engines tell each other. Only the server's own processes hold these sockets."""

import pickle
import struct
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from darkserve.options import ClassifyOptions, DetectOptions
from darkserve.results import Classification, Detections, Result

State = Literal["loading", "ready", "shadow", "disk", "failed", "removed"]


class InferenceRequest(NamedTuple):
    id: int
    model: str
    offset: int  # of the pixels, in the worker's arena
    shape: tuple[int, ...]
    options: DetectOptions | ClassifyOptions
    alone: bool  # it may have killed an engine
    jpeg: tuple[int, int] | None = None  # length and orientation, where the arena holds the file and not its pixels


class Cancel(NamedTuple):
    """Drop a request, or the tiles that it has left. It is answered either way: its pixels are held until then."""

    id: int


class InferenceResult(NamedTuple):
    id: int
    result: Result | Exception
    started: float = 0.0  # time.monotonic(), which all processes share
    finished: float = 0.0


class Version(NamedTuple):
    """What stays the same until a model's files change."""

    id: str
    task: str
    input: tuple[int, int, int]
    labels: tuple[str, ...]
    precision: str
    defaults: DetectOptions | ClassifyOptions
    takes_jpeg: bool = False


class ModelStatus(NamedTuple):
    """One model on one device."""

    name: str
    queue: int  # its place in the shared counters
    required: bool  # named on the command line
    state: State = "loading"
    version: Version | None = None  # None until it has loaded
    error: str | None = None  # why its files were last refused
    weight_bytes: int = 0
    shadow_bytes: int = 0


class EngineStatus(NamedTuple):
    """An engine's state, with the models that have changed: all of them, for a worker that has just connected."""

    device: str
    ready: bool = False  # it has tried to load every model
    default: str | None = None
    workspace_bytes: int = 0
    standby_bytes: int = 0
    models: tuple[ModelStatus, ...] = ()


def apply_changes(models: dict[str, ModelStatus], changes: Iterable[ModelStatus]) -> dict[str, ModelStatus]:
    merged = models | {status.name: status for status in changes}
    return {name: status for name, status in merged.items() if status.state != "removed"}


Message = InferenceRequest | Cancel | EngineStatus | list[InferenceResult]

_LENGTH = struct.Struct("<Q")

# Pickle is ten times as quick with built-in types alone, so requests and results travel as those.
_pack_options, _unpack_options = lru_cache(64)(pickle.dumps), lru_cache(64)(pickle.loads)
_BOX = np.dtype((np.float32, 4))
_ARRAYS = {"scores": np.dtype(np.float32), "class_ids": np.dtype(np.int32), "boxes": _BOX, "relative_boxes": _BOX}
_SENT_AS: dict[type, list[tuple[str, np.dtype]]] = {
    kind: [(name, dtype.base) for name, dtype in _ARRAYS.items() if name in kind.__dataclass_fields__]
    for kind in (Detections, Classification)
}


def _plain(message: Message) -> object:
    if isinstance(message, InferenceRequest):
        bounded = not getattr(message.options, "classes", None)  # so it may stay in the caches
        return (*message[:4], _pack_options(message.options), *message[5:]) if bounded else message
    if isinstance(message, list):
        return [(number, _plain_result(result), started, finished) for number, result, started, finished in message]
    return message


def _restored(message: Any) -> Message:
    if type(message) is tuple:
        number, model, offset, shape, options, alone, jpeg = message
        return InferenceRequest(number, model, offset, shape, _unpack_options(options), alone, jpeg)
    if isinstance(message, list):
        return [InferenceResult(number, _restored_result(result), *times) for number, result, *times in message]
    return message


def _plain_result(result: Result | Exception) -> object:
    if isinstance(result, Exception):
        return result
    fields = vars(result).copy()
    for name, dtype in _SENT_AS[type(result)]:
        fields[name] = np.asarray(fields[name], dtype).tobytes()
    return fields


def _restored_result(result: Any) -> Result | Exception:
    if isinstance(result, Exception):
        return result
    for name in _ARRAYS.keys() & result:
        result[name] = np.frombuffer(result[name], _ARRAYS[name])
    return Detections(**result) if "boxes" in result else Classification(**result)


def pack(message: Message) -> bytes:
    data = pickle.dumps(_plain(message))
    return _LENGTH.pack(len(data)) + data


class Unpacker:
    """Turns a stream back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            message = _restored(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
            yield message
