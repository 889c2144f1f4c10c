"""Runs several video files side by side, and gives their results one file after another."""

import pickle
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import IO, Generic, TypeVar

T = TypeVar("T")

_MOST_WAITING = 2  # items in memory
_POLL_SECONDS = 0.1
_JOIN_SECONDS = 2  # a thread that reads a silent pipe cannot be woken

Producer = Callable[[threading.Event], Generator[list[T], None, None]]  # it ends early once the event is set


def one_after_another(producers: Iterable[Producer[T]], side_by_side: int) -> Generator[list[T], None, None]:
    """Gives each producer's batches in turn, from a thread for each. With several side by side, they must pickle.

    While it waits, as for a silent pipe, it gives empty batches, so that its caller can stop.
    """
    stop = threading.Event()
    remaining = iter(producers)
    running: deque[_ReadAhead[T]] = deque()
    try:
        while True:
            for producer in islice(remaining, side_by_side - len(running)):
                running.append(_ReadAhead(producer, stop, its_turn=not running))
            if not running:
                return
            yield from running[0].items()
            running.popleft().close()
    finally:
        stop.set()
        for each in running:
            each.close()


class _ReadAhead(Generic[T]):
    """Runs one producer. Until its turn, its items go to a temporary file: an hour of video gives 100,000 results."""

    def __init__(self, producer: Producer[T], stop: threading.Event, its_turn: bool) -> None:
        self._stop = stop
        self._its_turn = its_turn
        self._changed = threading.Condition()
        self._spool: IO[bytes] | None = None
        self._spooled = 0
        self._ended = False
        self._waiting: deque[list[T]] = deque()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._produce, args=(producer,), daemon=True, name="video")
        self._thread.start()

    def _produce(self, producer: Producer[T]) -> None:
        try:
            with closing(producer(self._stop)) as items:
                for item in items:
                    with self._changed:
                        self._changed.wait_for(lambda: len(self._waiting) < _MOST_WAITING or self._stop.is_set())
                        if self._stop.is_set():
                            return
                        self._put(item)
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify()

    def _put(self, item: list[T]) -> None:
        if self._its_turn:
            self._waiting.append(item)
            self._changed.notify()
        else:
            self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
            pickle.dump(item, self._spool)
            self._spooled += 1

    def items(self) -> Iterator[list[T]]:
        with self._changed:
            self._its_turn = True
        if self._spool:
            self._spool.seek(0)
            for _ in range(self._spooled):
                yield pickle.load(self._spool)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._ended, _POLL_SECONDS)
                if self._ended and not self._waiting:
                    break
                item = self._waiting.popleft() if self._waiting else []
                self._changed.notify()
            yield item
        if self._error:
            raise self._error

    def close(self) -> None:
        with self._changed:
            self._changed.notify()
        self._thread.join(_JOIN_SECONDS)
        if self._spool:
            self._spool.close()
