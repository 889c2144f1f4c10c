"""The scheduler alone, and in the process for Python."""

import itertools
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import darkserve
from darkserve.errors import DeviceError, DeviceMemoryError, ModelError
from darkserve.formats.loader import open_runner
from darkserve.options import DetectOptions
from darkserve.runtime.scheduler import ModelLease, Request, Scheduler
from tests import networks
from tests.networks import scene
from tests.serve.running import until

PLAIN, TILED = DetectOptions(), DetectOptions(tile="auto")
LARGE = scene({(0, 0): "red", (7, 7): "blue"}, (128, 128), (8, 8))  # the whole view, and nine tiles


class Models:
    """Records each batch's size, and counts the leases that are out."""

    def __init__(self, runner, max_batch=4):
        self.sizes, self.leases, self.arriving = [], 0, None
        self.use(runner, max_batch)

    def use(self, runner, max_batch=4):
        def detect(frames, selections):
            self.sizes.append(len(frames))
            return type(runner.engine).detect(runner.engine, frames, selections)

        self.runner, runner.max_batch, runner.engine.detect = runner, max_batch, detect

    def lease(self, name):
        return self.arriving if name == "away" else self.granted()

    def granted(self):
        self.leases += 1
        return ModelLease(self.runner, lambda: setattr(self, "leases", self.leases - 1))

    def evict_idle(self):
        return False


def step(scheduler):
    batch = scheduler.next_batch()
    scheduler.execute(batch)
    return scheduler.finish(batch)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return open_runner(networks.write_detector(tmp_path_factory.mktemp("colours")), device="reference")


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.integers(1, 12), st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), min_size=1, max_size=8))
def test_each_request_ends_once_as_it_would_alone_and_no_batch_is_too_large(runner, max_batch, kinds):
    requests = [Request(LARGE, TILED if tiled else PLAIN, alone=alone) for tiled, alone, _ in kinds]
    expected = [runner.detect([runner.job(LARGE, request.options)])[0].to_dict() for request in requests]
    models, ended = Models(runner, max_batch), []
    scheduler = Scheduler(models)
    for request, (_, _, then_run) in zip(requests, kinds, strict=True):
        scheduler.submit(request)
        ended += step(scheduler) if then_run else []
    while len(ended) < len(requests):
        ended += step(scheduler)
    assert (scheduler.next_batch(), models.leases, set(ended)) == (None, 0, set(requests))
    assert [request.outcome.to_dict() for request in requests] == expected
    assert max(models.sizes) <= max_batch
    assert sum(models.sizes) == sum(10 if tiled else 1 for tiled, _, _ in kinds)


def test_a_request_that_must_run_alone_waits_and_is_waited_for(runner):
    woken = []
    scheduler = Scheduler(Models(runner), lambda: woken.append(True))
    first, suspect, last = (Request(LARGE, PLAIN, alone=alone) for alone in (False, True, False))
    for request in first, suspect, last:
        scheduler.submit(request)
    for count, request in enumerate([first, suspect], 1):
        batch = scheduler.next_batch()
        assert (batch.requests, scheduler.next_batch()) == ([request], None)
        scheduler.execute(batch)
        assert (scheduler.finish(batch), len(woken)) == ([request], count)
    assert step(scheduler) == [last]


def test_a_reload_between_tiles_starts_the_request_again(runner, tmp_path):
    models, request = Models(runner), Request(LARGE, TILED)
    scheduler = Scheduler(models)
    scheduler.submit(request)
    assert step(scheduler) == []
    models.use(new := open_runner(networks.write_detector(tmp_path, order=(1, 0, 2)), device="reference"))
    assert [step(scheduler) for _ in range(3)] == [[], [], [request]]
    assert (sorted(request.outcome.labels), request.outcome.model_version) == (["blue", "green"], new.version)


def test_a_model_on_its_way_holds_up_no_other_and_leaves_no_lease(runner):
    models = Models(runner)
    scheduler, models.arriving = Scheduler(models), Future()
    away, here = Request(LARGE, PLAIN, "away"), Request(LARGE, PLAIN)
    scheduler.submit(away)
    scheduler.submit(here)
    assert step(scheduler) == [here]
    assert scheduler.cancel(away)
    models.arriving.set_result(models.granted())
    assert (scheduler.next_batch(), models.leases, type(away.outcome)) == (None, 0, CancelledError)

    models.arriving, refused = Future(), Request(LARGE, PLAIN, "away")
    scheduler.submit(refused)
    models.arriving.set_exception(error := ModelError("gone"))
    assert (step(scheduler), refused.outcome) == ([refused], error)


def rig(model, before):
    """Calls `before` with the size of each batch."""
    engine = model._runner.engine
    engine.detect = lambda frames, *rest: before(len(frames)) or type(engine).detect(engine, frames, *rest)


def test_python_recovers_from_a_full_device(detector_cfg):
    def check_memory(size):
        if size > room:
            raise DeviceMemoryError("out of memory")

    model, room = darkserve.load(detector_cfg, device="reference"), 3
    rig(model, check_memory)
    assert [found.labels for found in model.detect_batch([scene()] * 40)] == [["red"]] * 40
    assert sorted(model.detect(LARGE, tile="auto").labels) == ["blue", "red"]
    room = 0
    with pytest.raises(DeviceMemoryError):
        model.detect(scene())


@pytest.mark.parametrize("fault", [None, KeyboardInterrupt, DeviceError])
def test_threads_share_a_batch_and_outlive_the_one_that_ran_it(detector_cfg, fault):
    model, sizes, go = darkserve.load(detector_cfg, device="reference"), [], threading.Event()

    def hold(size):
        sizes.append(size)
        go.wait(60)
        if fault and sizes == [1, 3]:
            raise fault

    rig(model, hold)
    model._scheduler._executors, colours = 1, ["red", "green", "blue", "red"]
    with ThreadPoolExecutor(4) as threads:
        futures = [threads.submit(model.detect, scene({(0, 0): colours[0]}))]
        until(lambda: sizes)
        futures += [threads.submit(model.detect, scene({(0, 0): colour})) for colour in colours[1:]]
        until(lambda: model._scheduler._scheduler.queued == 3)
        go.set()
    answered = [(f.result().labels, [colour]) for f, colour in zip(futures, colours, strict=True) if not f.exception()]
    assert (len(answered), sizes) == ((3, [1, 3, 2]) if fault else (4, [1, 3]))
    assert all(got == wanted for got, wanted in answered)


def test_a_batch_waits_for_its_interval_unless_it_is_full(detector_cfg):
    model, sizes = darkserve.load(detector_cfg, device="reference"), []
    rig(model, sizes.append)
    model._runner.max_batch, scheduler = 4, model._scheduler
    model.detect(scene())
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: scheduler.run([Request(scene(), PLAIN)], batch_interval=60), range(4)))
    assert sizes == [1, 4]


@pytest.mark.parametrize("executors", [1, 3])
def test_no_waiting_thread_is_forgotten(detector_cfg, executors):
    """Each thread is woken only when it can go on, so a missed wake-up would hang it."""
    model, batches = darkserve.load(detector_cfg, device="reference"), itertools.count()

    def interrupt_some(size):
        if next(batches) % 7 == 3:
            raise KeyboardInterrupt

    def ask(number):
        requests = [Request(scene(), PLAIN) for _ in range(1 + number % 6)]
        with suppress(KeyboardInterrupt):
            model._scheduler.run(requests, batch_interval=0.002 * (number % 3))
            return [request.outcome.labels for request in requests] == [["red"]] * len(requests)

    rig(model, interrupt_some)
    model._runner.max_batch, model._scheduler._executors = 4, executors
    with ThreadPoolExecutor(12) as threads:
        assert set(threads.map(ask, range(200))) == {True, None}
    assert (model._scheduler._waiting, model._scheduler._scheduler.queued) == ({}, 0)


def test_pythons_keywords_are_the_schemas():
    assert list(get_type_hints(darkserve.model._Options)) == list(DetectOptions.describe())
