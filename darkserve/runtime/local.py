"""A model inside a program, as Python and the commands use it: it never leaves its device."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future

from darkserve.options import ModelKey
from darkserve.results import Result
from darkserve.runtime.batch import ModelLease
from darkserve.runtime.executor import Executor
from darkserve.runtime.request import Request, results_of
from darkserve.runtime.runner import Runner
from darkserve.system import forking


class LocalModel:
    """A runner and its executor. Calls that overlap share batches, also those of a second model."""

    def __init__(self, runner: Runner) -> None:
        self._models = _Resident(runner)
        self._executor = Executor(self._models)
        forking.register(self)

    def after_fork(self) -> None:
        self._executor = Executor(self._models)

    def run(self, requests: Sequence[Request], batch_interval: float = 0) -> list[Result | Exception]:
        """Each request's result, or the error that it alone met. `batch_interval` is as for `Executor.run`."""
        self._executor.run(requests, batch_interval)
        return results_of(requests)

    def begin(self, request: Request, batch_interval: float) -> None:
        """As `Executor.begin`."""
        self._executor.begin([request], batch_interval)

    async def run_async(self, request: Request) -> Result | Exception:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # so that it can take its result after the caller has left
        request.on_done = lambda _: done.set_result(None)
        self._executor.submit([request])
        try:
            await asyncio.wrap_future(done)
        except asyncio.CancelledError:
            self._executor.cancel([request])
            raise
        return results_of([request])[0]


class _Resident:
    """The scheduler's `Models`, for one model and any second ones. All are always on their devices."""

    def __init__(self, runner: Runner) -> None:
        self.concurrency = runner.engine.concurrency
        self._lease = ModelLease(runner, lambda: None)

    def lease(self, name: ModelKey) -> ModelLease:
        """A second model is its own key."""
        return ModelLease(name, self._lease.release) if name else self._lease

    def evict_idle(self) -> bool:
        return False
