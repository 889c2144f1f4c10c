"""Runs pictures through a model: decodes them, submits them together, and times each step."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from darkserve.engines.engine import Jpeg, Pixels
from darkserve.errors import DarkserveError, ImageError
from darkserve.results import Result
from darkserve.runtime.local import LocalModel
from darkserve.runtime.request import Request
from darkserve.runtime.request_builder import RequestBuilder
from darkserve.streams.pictures import Picture, PictureResult, Skipped

HELD_BYTES = 32 << 20  # of the host's memory, by one thread: large photos are submitted a few at a time

T = TypeVar("T")
Chunk = Sequence[Picture | Skipped]  # what one thread takes at a time


class _Decoded(NamedTuple):
    picture: Picture
    request: Request
    begun: float  # time.monotonic()
    ended: float


def as_is(answer: T) -> T:
    return answer


class Inference:
    """It may be called from many threads, whose pictures then share batches."""

    def __init__(self, model: LocalModel, builder: RequestBuilder, batch_interval: float = 0) -> None:
        """`batch_interval` is as for `LocalModel.run`."""
        self._model = model
        self._builder = builder
        self._batch_interval = batch_interval

    def run(self, pictures: Chunk, output: Callable[[PictureResult], T]) -> list[T | Skipped]:
        """What `output` makes of each result, in order. A picture that fails is `Skipped`."""
        answers: list[T | Skipped] = []
        waiting: list[_Decoded | Skipped] = []
        held = 0
        for picture in pictures:
            item = picture if isinstance(picture, Skipped) else self._decode(picture)
            waiting.append(item)
            if isinstance(item, _Decoded):
                held += held_bytes(item.request.pixels)
            if held >= HELD_BYTES:
                answers += self._submit(waiting, output)
                waiting = []
                held = 0
        return answers + self._submit(waiting, output)

    def _decode(self, picture: Picture) -> _Decoded | Skipped:
        begun = time.monotonic()
        try:
            request = self._builder.build(picture.source if picture.pixels is None else picture.pixels)
        except ImageError as error:
            return Skipped.of(picture, error)
        return _Decoded(picture, request, begun, time.monotonic())

    def _submit(self, items: Sequence[_Decoded | Skipped], output: Callable[[PictureResult], T]) -> list[T | Skipped]:
        requests = [item.request for item in items if isinstance(item, _Decoded)]
        results = iter(self._model.run(requests, self._batch_interval))
        return [item if isinstance(item, Skipped) else _delivered(item, next(results), output) for item in items]


def held_bytes(pixels: Pixels) -> int:
    return pixels.data.size if isinstance(pixels, Jpeg) else math.prod(pixels.shape)


def in_order(pool: ThreadPoolExecutor, work: Callable[[Chunk], T], chunks: Iterable[Chunk], ahead: int) -> Iterator[T]:
    """As `pool.map`, but with at most `ahead` chunks taken beyond the one that is due."""
    pending: deque[Future[T]] = deque()
    for chunk in chunks:
        pending.append(pool.submit(work, chunk))
        while pending and (pending[0].done() or len(pending) > ahead):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _delivered(item: _Decoded, result: Result | Exception, output: Callable[[PictureResult[Any]], T]) -> T | Skipped:
    answer = answer_of(item.picture, item.request, result, item.begun, item.ended)
    return answer if isinstance(answer, Skipped) else output(answer)


def answer_of(
    picture: Picture, request: Request, result: Result | Exception, begun: float, decoded: float
) -> PictureResult[Any] | Skipped:
    """Of a request that has ended, and whose decoding lasted between those times. It raises an error that is a bug."""
    if isinstance(result, DarkserveError):
        return Skipped.of(picture, result)
    if isinstance(result, Exception):
        raise result
    timing_ms = {
        "decode": _ms(decoded - begun),
        "queue": _ms(request.started - decoded),
        "infer": _ms(request.finished - request.started),
    }
    return PictureResult(picture, request.pixels, result, timing_ms)


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)
