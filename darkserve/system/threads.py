"""Work on several cores at once."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from darkserve.system.resources import usable_cores

T = TypeVar("T")


def side_by_side(calls: Sequence[Callable[[], T]]) -> list[T]:
    """The calls' results, from a thread for each core, the caller's among them. Raises the earliest call's error.

    A ThreadPoolExecutor would refuse a program whose main thread has ended while its other threads work on.
    """
    waiting = deque(enumerate(calls))
    results: dict[int, T] = {}
    errors: dict[int, Exception] = {}

    def work() -> None:
        with suppress(IndexError):  # none is left
            while not errors:
                number, call = waiting.popleft()
                try:
                    results[number] = call()
                except Exception as error:
                    errors[number] = error

    helpers = min(len(calls), usable_cores()) - 1 if len(calls) > 1 else 0
    threads = [threading.Thread(target=work, name="darkserve-helper") for _ in range(helpers)]
    try:
        for thread in threads:
            thread.start()
        work()
    finally:
        waiting.clear()  # after Ctrl-C, the helpers stop too
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(calls))]
