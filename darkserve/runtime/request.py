"""One image on its way through a model, and perhaps through a second."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from os import PathLike
from typing import Any

from darkserve.engines.engine import Jpeg, Pixels, SharedImage
from darkserve.media.image import size_of
from darkserve.options import ModelKey
from darkserve.results import Result
from darkserve.runtime.result_builder import Children, ResultBuilder, Rows, with_children
from darkserve.runtime.runner import TaskOptions
from darkserve.runtime.second_stage import FirstStage

OnDone = Callable[[list[Any]], None]  # takes requests
FollowUp = Callable[[Any], Result]  # takes a result


@dataclass(eq=False, slots=True)
class Request:
    """An image, its options and its model. The executor fills in the fields from `outcome` on."""

    pixels: Pixels
    options: TaskOptions
    warnings: tuple[str, ...] = ()  # from decoding
    path: str | PathLike[str] | None = None  # of its file, for an error's message
    model: ModelKey = ""  # it becomes `options.then` when the request goes on to that model
    alone: bool = False  # no other batch may run beside it
    live: bool = False  # a camera's frame, which takes turns with other requests and does not queue behind them
    # Called once, when it has its outcome. Requests that share a callback and end together are given in one call.
    on_done: OnDone | None = None
    follow_up: FollowUp | None = None  # see `follow_up`
    outcome: Rows | Exception | None = None
    result: Result | None = None  # what `follow_up` gave
    builder: ResultBuilder | None = None  # of the version that ran it
    started: float = 0.0  # time.monotonic(), as its first batch began
    finished: float = 0.0
    cancelled: bool = False
    outputs: Sequence[Any] = ()  # of the frames that have run, while tiles or crops are left
    image: SharedImage | None = None  # what those are cut from, meanwhile
    first: FirstStage | None = None  # once it has gone on to a second model
    children: Children | None = None  # that model's part of the outcome
    children_builder: ResultBuilder | None = None  # of its version, if it ran

    @property
    def all_warnings(self) -> tuple[str, ...]:
        """Once it has run, since a JPEG that the GPU has left is decoded only then."""
        return (*self.warnings, *self.pixels.warnings) if isinstance(self.pixels, Jpeg) else self.warnings


def follow_up(ended: Sequence[Request]) -> None:
    """Gives each request that has a `follow_up` the result of that, on the thread of its batch."""
    requests = [request for request in ended if request.follow_up and not isinstance(request.outcome, Exception)]
    try:
        results = _built(requests)
    except Exception as error:
        for request in requests:
            request.outcome = error
        return
    for request, result in zip(requests, results, strict=True):
        assert request.follow_up
        try:
            request.result = request.follow_up(result)
        except Exception as error:
            request.outcome = error


def results_of(requests: Sequence[Request]) -> list[Result | Exception]:
    """For each request that has ended: its result, or the error that it alone met."""
    known = [request.outcome if isinstance(request.outcome, Exception) else request.result for request in requests]
    built = iter(_built([request for request, result in zip(requests, known, strict=True) if result is None]))
    return [next(built) if result is None else result for result in known]


def _built(answered: Sequence[Request]) -> list[Result]:
    built: list[Any] = []
    for builder, group in groupby(answered, attrgetter("builder")):
        same_version: list[Any] = list(group)
        rows = [request.outcome for request in same_version]
        sizes = [size_of(request.pixels) for request in same_version]
        built += builder.build(rows, sizes, [request.all_warnings for request in same_version])
    for k, request in enumerate(answered):
        if request.children:
            built[k] = with_children(built[k], request.children, request.children_builder)
    return built
