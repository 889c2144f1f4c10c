"""What HTTP workers and engines tell each other. Only the server's own processes hold these sockets."""

import pickle
import struct
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from darkserve.engines.engine import Boxes
from darkserve.options import ClassifyOptions, DetectOptions
from darkserve.runtime.result_builder import Children, Ranking, ResultBuilder, Rows

State = Literal["loading", "ready", "shadow", "disk", "failed", "removed"]


class Submit(NamedTuple):
    """Run an image that lies in the worker's arena."""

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


class Done(NamedTuple):
    """The answer to a `Submit`. Its rows belong to the last `ResultBuilder` that was sent for their model."""

    id: int
    outcome: Rows | Exception
    started: float = 0.0  # time.monotonic(), which all processes share
    finished: float = 0.0
    warnings: tuple[str, ...] = ()  # about a JPEG that the engine has decoded
    children: Children | None = None


class Version(NamedTuple):
    """What stays the same until a model's files change."""

    id: str
    task: str
    input: tuple[int, int, int]
    labels: tuple[str, ...]
    precision: str
    defaults: DetectOptions | ClassifyOptions
    takes_jpeg: bool = False
    host_jpeg_pixels: int = 0  # while the card is full, JPEGs up to this size are better decoded by the workers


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


Message = Submit | Cancel | EngineStatus | ResultBuilder | list[Done]

_LENGTH = struct.Struct("<Q")

# Pickle is ten times as quick with built-in types alone, so requests and rows travel as those.
_pack_options = lru_cache(64)(pickle.dumps)
_unpack_options = lru_cache(64)(pickle.loads)


def _plain(message: Message) -> object:
    if isinstance(message, list):
        return [
            (number, _plain_rows(outcome), *rest, _plain_children(children))
            for number, outcome, *rest, children in message
        ]
    if not isinstance(message, Submit):
        return message
    number, model, offset, shape, options, alone, jpeg = message
    if type(options) is DetectOptions and (options.classes or options.then_classes):
        return message  # those are of any size, so they must not stay in the caches
    return number, model, offset, shape, _pack_options(options), alone, jpeg


def _restored(message: Any) -> Message:
    if isinstance(message, list):
        return [
            Done(number, _restored_rows(outcome), started, finished, warnings, _restored_children(children))
            for number, outcome, started, finished, warnings, children in message
        ]
    if type(message) is not tuple:
        return message
    number, model, offset, shape, options, alone, jpeg = message
    return Submit(number, model, offset, shape, _unpack_options(options), alone, jpeg)


def _plain_rows(rows: Rows | Exception) -> object:
    if isinstance(rows, Exception):
        return rows
    scores = np.asarray(rows.scores, np.float32).tobytes()
    class_ids = np.asarray(rows.class_ids, np.int32).tobytes()
    if isinstance(rows, Ranking):
        return None, scores, class_ids, False, rows.precision
    return np.asarray(rows.boxes, np.float32).tobytes(), scores, class_ids, bool(rows.truncated), rows.precision


def _plain_children(children: Children | None) -> object:
    if children is None:
        return None
    return children.parents, children.windows.tolist(), list(map(_plain_rows, children.rows)), children.truncated


def _restored_children(plain: Any) -> Children | None:
    if plain is None:
        return None
    parents, windows, rows, truncated = plain
    return Children(parents, np.array(windows), cast(list[Rows], list(map(_restored_rows, rows))), truncated)


def _restored_rows(plain: Any) -> Rows | Exception:
    if isinstance(plain, Exception):
        return plain
    boxes, scores, class_ids, truncated, precision = plain
    scores = np.frombuffer(scores, np.float32)
    class_ids = np.frombuffer(class_ids, np.int32)
    if boxes is None:
        return Ranking(scores, class_ids, precision)
    return Boxes(np.frombuffer(boxes, np.float32).reshape(-1, 4), scores, class_ids, truncated, precision)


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
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            message = _restored(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
            yield message
