"""The scheduler and its batches, with no threads."""

from concurrent.futures import CancelledError, Future
from typing import get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import darkserve
from darkserve.errors import ModelError
from darkserve.formats.loader import open_runner
from darkserve.options import DetectOptions
from darkserve.runtime.batch import ModelLease
from darkserve.runtime.request import Request, results_of
from darkserve.runtime.scheduler import Scheduler
from tests import networks
from tests.networks import scene

PLAIN, TILED = DetectOptions(), DetectOptions(tile="auto")
LARGE = scene({(0, 0): "red", (7, 7): "blue"}, (128, 128), (8, 8))  # the whole view, and nine tiles


class Models:
    """Records each batch's size, and counts the leases that are out."""

    concurrency = 2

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
    batch.run(lambda: False)
    return scheduler.finish(batch)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return open_runner(networks.write_detector(tmp_path_factory.mktemp("colours")), device="reference")


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.integers(1, 12), st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), min_size=1, max_size=8))
def test_each_request_ends_once_as_it_would_alone_and_no_batch_is_too_large(runner, max_batch, kinds):
    requests = [Request(LARGE, TILED if tiled else PLAIN, alone=alone) for tiled, alone, _ in kinds]
    expected = [runner.run([LARGE], request.options)[0].to_dict() for request in requests]
    models, ended = Models(runner, max_batch), []
    scheduler = Scheduler(models, print)
    for request, (_, _, then_run) in zip(requests, kinds, strict=True):
        scheduler.submit([request])
        ended += step(scheduler) if then_run else []
    while len(ended) < len(requests):
        ended += step(scheduler)
    assert (scheduler.next_batch(), models.leases, set(ended)) == (None, 0, set(requests))
    assert [result.to_dict() for result in results_of(requests)] == expected
    assert max(models.sizes) <= max_batch
    assert sum(models.sizes) == sum(10 if tiled else 1 for tiled, _, _ in kinds)


def test_a_request_that_must_run_alone_waits_and_is_waited_for(runner):
    scheduler = Scheduler(Models(runner), print)
    first, suspect, last = (Request(LARGE, PLAIN, alone=alone) for alone in (False, True, False))
    for request in first, suspect, last:
        scheduler.submit([request])
    for request in first, suspect:
        batch = scheduler.next_batch()
        assert (batch.requests, scheduler.next_batch()) == ([request], None)
        batch.run(lambda: False)
        assert scheduler.finish(batch) == [request]
    assert step(scheduler) == [last]


def test_a_reload_between_tiles_starts_the_request_again(runner, tmp_path):
    models, request = Models(runner), Request(LARGE, TILED)
    scheduler = Scheduler(models, print)
    scheduler.submit([request])
    assert step(scheduler) == []
    models.use(new := open_runner(networks.write_detector(tmp_path, order=(1, 0, 2)), device="reference"))
    assert [step(scheduler) for _ in range(4)] == [[], [], [], [request]]
    (result,) = results_of([request])
    assert (sorted(result.labels), result.model_version) == (["blue", "green"], new.version)


def test_a_model_on_its_way_holds_up_no_other_and_leaves_no_lease(runner):
    models = Models(runner)
    scheduler, models.arriving = Scheduler(models, print), Future()
    away, here = Request(LARGE, PLAIN, model="away"), Request(LARGE, PLAIN)
    scheduler.submit([away, here])
    assert step(scheduler) == [here]
    assert scheduler.cancel(away)
    models.arriving.set_result(models.granted())
    assert (scheduler.next_batch(), models.leases, type(away.outcome)) == (None, 0, CancelledError)

    models.arriving, refused = Future(), Request(LARGE, PLAIN, model="away")
    scheduler.submit([refused])
    models.arriving.set_exception(error := ModelError("gone"))
    assert (step(scheduler), refused.outcome) == ([refused], error)


def test_pythons_keywords_are_the_schemas():
    assert list(get_type_hints(darkserve.model._Options)) == list(DetectOptions.describe())


@pytest.mark.parametrize("flood_is_live", [False, True])
def test_cameras_and_requests_take_turns_however_many_of_either_wait(detector_cfg, flood_is_live):
    scheduler = Scheduler(Models(open_runner(detector_cfg, device="reference")), lambda: None)
    scheduler.submit([Request(scene(), PLAIN, live=flood_is_live) for _ in range(40)])
    turns = []
    for _ in range(3):
        scheduler.submit([Request(scene(), PLAIN, live=not flood_is_live)])
        for _ in range(2):
            batch = scheduler.next_batch()
            batch.run(lambda: False)
            turns.append([request.live == flood_is_live for request in scheduler.finish(batch)])
    assert turns == [[True] * 4, [False]] * 3
