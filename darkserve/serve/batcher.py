"""Gathers the workers' jobs into batches and runs them.

There is no thread that only listens: a lane with nothing to do reads the sockets itself. So a lone request starts at
once, and under load the jobs that came during one batch are read in one go and make the next.
"""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from darkserve.errors import DarkserveError, DeviceError, DeviceMemoryError, ImageError
from darkserve.jpeg import checked_jpeg
from darkserve.results import Result
from darkserve.runner import Runner
from darkserve.serve.errors import DeadlineError, InternalError, NotReadyError
from darkserve.serve.hub import Hub, Peer
from darkserve.serve.messages import Answer, Job, pack
from darkserve.serve.metrics import Metrics
from darkserve.serve.settings import Settings
from darkserve.serve.shared import Progress
from darkserve.serve.store import Loaded, Store
from darkserve.serve.streak import Streak

LANES = 2  # one batch's copies and replies overlap the other's computing

Entry = tuple[Peer, Job]


class Batch(NamedTuple):
    model: Loaded  # leased
    entries: list[Entry]


class Batcher:
    def __init__(self, hub: Hub, store: Store, metrics: Metrics, settings: Settings) -> None:
        self._hub, self._store, self._metrics, self._max_batch = hub, store, metrics, settings.max_batch
        self._listening = threading.Lock()  # guards the next three
        self._queues: dict[str, dict[tuple[Peer, int], Entry]] = {}  # in the order of their turns; none is empty
        self._fetches: dict[str, Future[Loaded]] = {}
        self._streak = Streak(settings)
        self._running, self._finished = 0, threading.Condition()  # batches of lanes that have stopped listening

    def run_lane(self) -> None:
        """Runs until the device fails."""
        while True:
            # Kept after a failure, or the other lane would run the next suspect on a lost device, and get it blamed.
            self._listening.acquire()
            batch = self._listen_for_shared_batch()
            with self._finished:
                self._running += 1
            self._listening.release()
            self._run(batch, Progress.IN_BATCH)
            with self._finished:
                self._running -= 1
                self._finished.notify()

    def _listen_for_shared_batch(self) -> Batch:
        """The next batch that may run beside others. Before it, this lane runs any suspect, and any streak."""
        while True:
            self._listen(wait=False)
            while (batch := self._next_batch()) is None:
                self._listen(wait=not self._streak)
            (_, job), *others = batch.entries
            self._streak.note(lone=bool(job.jpeg) and not (others or self._queues or self._running))
            if job.alone:
                with self._finished:
                    self._finished.wait_for(lambda: not self._running)
            elif not self._streak:
                return batch
            self._run(batch, Progress.ALONE if job.alone else Progress.IN_BATCH)

    def _listen(self, wait: bool) -> None:
        for peer, message in self._hub.read(wait):
            if isinstance(message, Job):
                self._queues.setdefault(message.model, {})[peer, message.id] = peer, message
            elif message is None:
                for name, queue in list(self._queues.items()):
                    for key in [key for key in queue if key[0] is peer]:
                        self._drop(name, key)
            elif (peer, message.id) in self._queues.get(message.model, ()):
                self._drop(message.model, (peer, message.id))
                peer.send(pack([Answer(message.id, DeadlineError())]))

    def _drop(self, name: str, key: tuple[Peer, int]) -> None:
        del self._queues[name][key]
        if not self._queues[name]:
            del self._queues[name]
        self._metrics.dropped(name).inc()

    def _next_batch(self) -> Batch | None:
        """A model that has just come to the device goes first. The rest take turns, however long their queues."""
        for name in [name for name, fetch in self._fetches.items() if fetch.done()]:
            try:
                model = self._fetches.pop(name).result()
            except NotReadyError as error:
                _reply([(peer, Answer(job.id, error)) for peer, job in self._queues.pop(name, {}).values()])
                continue
            if name in self._queues:
                return Batch(model, self._take(name))
            self._store.release(model)
        for name in self._queues:
            if name not in self._fetches:
                if leased := self._store.try_lease(name):
                    return Batch(leased, self._take(name))
                self._fetches[name] = self._store.fetch(name)
                self._fetches[name].add_done_callback(lambda _: self._hub.wake())
        return None

    def _take(self, name: str) -> list[Entry]:
        queue = self._queues.pop(name)
        entries: list[Entry] = []
        for peer, job in queue.values():
            if job.alone and entries:
                break
            entries.append((peer, job))
            tiled = not isinstance(job.options, int) and job.options.tile  # its tiles fill a batch
            if job.alone or tiled or len(entries) == self._max_batch:
                break
        for peer, job in entries:
            del queue[peer, job.id]
        if queue:
            self._queues[name] = queue
        return entries

    def _run(self, batch: Batch, progress: Progress) -> None:
        runner, started = batch.model.runner, time.monotonic()
        answers, entries, work = [], [], []
        for peer, job in batch.entries:
            peer.arena.mark(job.offset, progress)
            try:
                work.append(_prepare(runner, peer, job))
                entries.append((peer, job))
            except DarkserveError as error:
                answers.append((peer, Answer(job.id, error)))
        if work:
            results = self._compute(runner.detect if runner.task == "detect" else runner.classify, work)
            finished = time.monotonic()
            self._metrics.batch_size(runner.name).observe(len(work))
            for (peer, job), result in zip(entries, results, strict=True):
                answers.append((peer, Answer(job.id, result, started, finished)))
        for peer, job in batch.entries:  # a death from here on may lose their answers, but is not their doing
            peer.arena.mark(job.offset, Progress.WAITING)
        _reply(answers)
        self._store.release(batch.model)

    def _compute(self, run: Callable[[Any], Sequence[Result]], work: list[Any]) -> list[Result | DarkserveError]:
        """A batch that fails is halved, until it fits in memory or the job at fault fails alone."""
        failure: DarkserveError
        try:
            return list(run(work))
        except DeviceMemoryError as error:
            failure = NotReadyError(f"The device has no memory for this request just now: {error}")
        except DeviceError:
            raise
        except ImageError as error:  # a JPEG that was left for the device to decode
            failure = error
        except Exception:
            failure = InternalError(traceback.format_exc())
        if isinstance(failure, NotReadyError) and self._store.evict_idle():
            return self._compute(run, work)
        if len(work) == 1:
            return [failure]
        return self._compute(run, work[: len(work) // 2]) + self._compute(run, work[len(work) // 2 :])


def _prepare(runner: Runner, peer: Peer, job: Job) -> Any:
    if job.shape[2] != runner.channels:
        raise NotReadyError(f"{job.model} changed its input while this request waited. Try again")
    block = peer.arena.array(job.offset, job.jpeg[:1] if job.jpeg else job.shape)
    pixels = checked_jpeg(block, job.shape, job.jpeg[1]) if job.jpeg else block
    if isinstance(job.options, int):
        return runner.classify_job(pixels, job.options)
    return runner.detect_job(pixels, job.options)


def _reply(answers: list[tuple[Peer, Answer]]) -> None:
    by_peer: dict[Peer, list[Answer]] = {}
    for peer, answer in answers:
        by_peer.setdefault(peer, []).append(answer)
    for peer, theirs in by_peer.items():
        peer.send(pack(theirs))
