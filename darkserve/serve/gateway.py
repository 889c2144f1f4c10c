"""An HTTP worker's way to the models: admit a request, decode its image, and wait for an engine's answer."""

import asyncio
import itertools
import random
import reprlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from prometheus_client.core import GaugeMetricFamily

from darkserve.engines.engine import Pixels
from darkserve.errors import DarkserveError, OptionError, WrongTaskError
from darkserve.jpeg import for_device
from darkserve.options import DetectOptions, parse_count, suggestion
from darkserve.results import Result
from darkserve.serve.decoding import decode
from darkserve.serve.errors import DeadlineError, DeadlyError, NotReadyError, UnknownModelError
from darkserve.serve.heap import trim_heap
from darkserve.serve.link import Link
from darkserve.serve.messages import Card, Job, Version
from darkserve.serve.settings import cores
from darkserve.serve.shared import Progress
from darkserve.serve.streak import Streak
from darkserve.serve.ticket import Ticket, accounts
from darkserve.serve.wiring import Wiring

T = TypeVar("T")

REST_SECONDS = 2  # with no request for this long, a worker gives back the memory of the last rush
UNWATCHED_SECONDS = 0.05  # how long a request waits before anyone looks whether its client has left


class Question(NamedTuple):
    task: str
    model: str | None
    image: bytes
    options: Mapping[str, Any]  # as the client gave them


class Reply(NamedTuple):
    result: Result
    pixels: Pixels  # good while the ticket is held
    timing_ms: dict[str, float]


class Gateway:
    def __init__(self, wiring: Wiring, worker: int) -> None:
        self.settings, self.metrics = wiring.settings, wiring.metrics
        self._wiring, self._worker = wiring, worker
        self._links = [Link(wiring, worker, engine) for engine in range(len(wiring.doors))]
        self._threads = ThreadPoolExecutor(max(2, cores() // len(wiring.arenas)), "decode")
        self._job_ids = itertools.count()
        self._asked = asyncio.Event()
        self._streak, self._polling = Streak(self.settings), False

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(link.stay_connected()) for link in self._links]
        tasks.append(asyncio.create_task(self._trim_at_rest()))
        # A worker that joins engines that are up should not begin by saying that they are not.
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                for link in self._links:
                    await link.heard.wait()
        yield
        for task in tasks:
            task.cancel()

    async def _trim_at_rest(self) -> None:
        while await self._asked.wait():
            while self._asked.is_set():
                self._asked.clear()
                await asyncio.sleep(REST_SECONDS)
            with accounts:
                self._wiring.arenas[self._worker].trim()
            trim_heap()

    @property
    def waiting_for(self) -> list[str]:
        """The devices whose engines are not ready."""
        return [link.state.device for link in self._links if not link.state.ready]

    @property
    def device(self) -> str:
        return ",".join(link.state.device for link in self._links)

    @property
    def default_model(self) -> str | None:
        return self._best_link().state.default

    @property
    def cards(self) -> Mapping[str, Card]:
        return self._best_link().cards

    def _best_link(self) -> Link:
        for link in self._links:
            if link.state.ready:
                return link
        return self._links[0]

    def ticket(self) -> Ticket:
        return Ticket(self._wiring, self._worker)

    def find(self, model: str | None) -> tuple[str, Version]:
        """The name and version of the model that a request means."""
        link = self._best_link()
        name = model or link.state.default
        card = link.cards.get(name or "")
        if card and card.version:
            return card.name, card.version
        if card and card.error:
            raise NotReadyError(f"{name} could not be loaded: {card.error}")
        if card or not link.state.ready or not link.cards:
            raise NotReadyError(f"{name} is loading" if card else "No model is loaded yet")
        known = ", ".join(sorted(link.cards)[:50])
        if not name:
            raise OptionError(f"This server has no default model, so name one with model=. It has {known}")
        hint = suggestion(name, link.cards) or f" This server has {known}"
        raise UnknownModelError(f"There is no model {reprlib.repr(name)}.{hint}")

    def is_full(self, name: str | None) -> bool:
        """What `ask` would find, for one who has not yet read the image."""
        return self._depth(name) >= self.settings.queue_size

    def queued_ticket(self, name: str | None) -> Ticket:
        """One that holds its place already, if there is such a model."""
        ticket = self.ticket()
        self._join_queue(ticket, name)
        return ticket

    def _queue_of(self, name: str | None) -> int | None:
        return self._best_link().queues.get(name) if name else None

    def _depth(self, name: str | None) -> int:
        return 0 if (queue := self._queue_of(name)) is None else self._wiring.queues.total(queue)

    def _join_queue(self, ticket: Ticket, name: str | None) -> None:
        if (queue := self._queue_of(name)) is not None:
            ticket.join_queue(queue)

    async def ask(self, question: Question, ticket: Ticket, client_left: Callable[[], Awaitable[object]]) -> Reply:
        self._asked.set()
        name, version = self.find(question.model)
        if version.task != question.task:
            raise WrongTaskError(f"{name} cannot {question.task}. Use /{version.task}")
        options = _parse_options(version, question.options)
        self._join_queue(ticket, name)
        try:
            async with asyncio.timeout(self.settings.deadline) as deadline:
                with _Watcher(client_left, deadline):
                    return await self._run(name, version, question.image, options, ticket)
        except TimeoutError:
            raise DeadlineError(f"There was no answer within --deadline, {self.settings.deadline:g} s") from None

    async def _run(
        self, name: str, version: Version, image: bytes, options: DetectOptions | int, ticket: Ticket
    ) -> Reply:
        suspects = self._wiring.suspects
        fingerprint = partial(suspects.fingerprint, image, (name, version.id, options))
        record = suspects.record(fingerprint()) if suspects else Progress.WAITING
        if record == Progress.ALONE:
            raise DeadlyError("This request has made the engine fail twice, so it is not tried again")

        begun = time.monotonic()
        pixels, stored = await self._lay_out(image, version, options, ticket)
        decoded = time.monotonic()
        job = Job(next(self._job_ids), name, ticket.offset, pixels.shape, options, bool(record), stored)
        self._streak.note(lone=bool(stored) and self._depth(name) == 1)
        if not self._polling:
            self._poll()
        _, result, started, finished = await self._least_busy_link(name).ask(job, ticket, fingerprint)
        if isinstance(result, DarkserveError):
            raise result

        if record:
            suspects.acquit(fingerprint())
        if result.precision != version.precision and result.model_version == version.id:
            self.metrics.overflows(name).inc()
        seconds = {"decode": decoded - begun, "queue": started - decoded, "infer": finished - started}
        for stage, taken in seconds.items():
            self.metrics.stage(name, stage).observe(taken)
        return Reply(result, pixels, {stage: round(1000 * taken, 3) for stage, taken in seconds.items()})

    def _poll(self) -> None:
        """A loop with a callback due looks at its sockets without sleeping."""
        self._polling = bool(self._streak)
        if self._polling:
            asyncio.get_running_loop().call_soon(self._poll)

    async def _lay_out(
        self, image: bytes, version: Version, options: DetectOptions | int, ticket: Ticket
    ) -> tuple[Pixels, tuple[int, int] | None]:
        """Puts the pixels in the ticket's block or, for a GPU that will decode it, the file."""
        tiled = not isinstance(options, int) and options.tile
        if version.takes_jpeg and not tiled and (jpeg := for_device(image, self.settings.max_pixels)):
            ticket.block(jpeg.data.shape)[...] = jpeg.data
            return jpeg, (len(image), jpeg.orientation)
        return await self.in_thread(ticket, decode, image, version.input[0], self.settings.max_pixels, ticket), None

    def _least_busy_link(self, name: str) -> Link:
        links = [link for link in self._links if name in link.cards and link.cards[name].version]
        if not links:
            raise NotReadyError(f"{name} is loading")
        random.shuffle(links)  # so that a light load is spread too
        return min(links, key=lambda link: len(link.pending))

    async def in_thread(self, ticket: Ticket, work: Callable[..., T], *arguments: object) -> T:
        ticket.hold()
        future = self._threads.submit(work, *arguments)
        future.add_done_callback(lambda _: ticket.release())
        return await asyncio.wrap_future(future)

    def gauges(self) -> list[GaugeMetricFamily]:
        def family(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            families.append(GaugeMetricFamily(f"darkserve_{name}", text, labels=labels))
            return families[-1]

        families: list[GaugeMetricFamily] = []
        family("request_bytes", "Bodies and decoded images in flight").add_metric([], self._wiring.memory.total())
        depth = family("queue_depth", "Requests admitted and not yet answered", "model")
        for name in self.cards:
            depth.add_metric([name], self._depth(name))
        ready = family("ready", "1 while a device's engine is ready", "device")
        memory = family("memory_bytes", "Weights and workspace on a device, and its shadow buffers", "device", "use")
        for link in self._links:
            device, cards = link.state.device, link.cards.values()
            ready.add_metric([device], link.state.ready)
            memory.add_metric([device, "weights"], sum(card.weight_bytes for card in cards))
            memory.add_metric([device, "workspace"], link.state.workspace_bytes)
            memory.add_metric([device, "shadow"], sum(card.shadow_bytes for card in cards))
            memory.add_metric([device, "standby"], link.state.standby_bytes)
        return families


class _Watcher:
    """Brings a deadline forward when the client leaves. Most requests are answered before it needs a task."""

    def __init__(self, client_left: Callable[[], Awaitable[object]], deadline: asyncio.Timeout) -> None:
        self._client_left, self._deadline = client_left, deadline

    def __enter__(self) -> None:
        self._pending: asyncio.Handle | asyncio.Task[None]
        self._pending = asyncio.get_running_loop().call_later(UNWATCHED_SECONDS, self._start)

    def __exit__(self, *exception: object) -> None:
        self._pending.cancel()

    def _start(self) -> None:
        self._pending = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        await self._client_left()
        if not self._deadline.expired():
            self._deadline.reschedule(0)


def _parse_options(version: Version, given: Mapping[str, Any]) -> DetectOptions | int:
    if version.task == "classify":
        for name in given.keys() - {"top"}:
            raise OptionError(f"There is no option {reprlib.repr(name)}. A classifier takes model and top")
        return parse_count("top", given.get("top", 5))
    return version.defaults.updated(given)
