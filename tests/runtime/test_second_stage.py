"""A request's way through two models' queues, with no threads."""

from concurrent.futures import CancelledError, Future

import pytest

from darkserve.errors import ModelError
from darkserve.formats.loader import open_runner
from darkserve.options import DetectOptions
from darkserve.runtime.batch import ModelLease
from darkserve.runtime.request import Request, results_of
from darkserve.runtime.scheduler import MOST_WAITING, Scheduler
from tests import networks
from tests.networks import scene

THREE = scene({(0, 0): "red", (2, 1): "green", (3, 3): "blue"})
BOTH = DetectOptions(then="second")


class Rig:
    """The scheduler's models, and its driver."""

    concurrency = 1

    def __init__(self, folder):
        self.folder = folder
        self.runners = {}
        self.away = {}
        self.leases = 0
        self.batches = []
        self.scheduler = Scheduler(self, lambda: None)
        self.load("first")
        self.load("second")

    def load(self, name, max_batch=8, **settings):
        self.runners[name] = open_runner(
            networks.write_detector(self.folder / name, **settings).parent, device="reference"
        )
        self.runners[name].max_batch = max_batch

    def lease(self, name):
        return self.away.pop(name, None) or self.granted(name)

    def granted(self, name):
        self.leases += 1
        return ModelLease(self.runners[name], lambda: setattr(self, "leases", self.leases - 1))

    def submit(self, count, options=BOTH, model="first"):
        requests = [Request(THREE, options, model=model) for _ in range(count)]
        self.scheduler.submit(requests)
        return requests

    def step(self):
        """The requests that ended; None if no batch could start."""
        batch = self.scheduler.next_batch()
        if batch is None:
            return None
        batch.run(lambda: False)
        self.batches.append((batch.lease and batch.lease.runner.name, len(batch.frames)))
        return self.scheduler.finish(batch)

    def drain(self):
        return [request for ended in iter(self.step, None) for request in ended]


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def test_crops_share_batches_and_requests_end_in_their_order(rig):
    requests = rig.submit(6)
    assert rig.drain() == requests
    assert rig.batches == [("first", 6), ("second", 8), ("second", 8), ("second", 2)]
    for found in results_of(requests):
        assert [set(one.children.labels) for one in found] == [{label} for label in found.labels]


def test_crops_hold_up_a_plain_request_for_one_batch_at_most(rig):
    rig.submit(8)
    rig.step()
    plain = rig.submit(1, DetectOptions(), "second")
    assert plain in [rig.step(), rig.step()]


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_cancelled_request_runs_no_more_crops(rig, steps):
    rig.load("second", max_batch=2)
    (request,) = rig.submit(1)
    for _ in range(steps):
        rig.step()
    assert rig.scheduler.cancel(request) and isinstance(request.outcome, CancelledError)
    assert (rig.step(), rig.leases, rig.scheduler.queued) == (None, 0, 0)


def test_a_request_that_is_cancelled_in_its_first_batch_does_not_go_on(rig):
    (request,) = rig.submit(1)
    batch = rig.scheduler.next_batch()
    assert not rig.scheduler.cancel(request)
    batch.run(lambda: False)
    assert rig.scheduler.finish(batch) == [request] and isinstance(request.outcome, CancelledError)


def test_each_stage_has_one_version_through_a_reload_of_both(rig):
    rig.load("second", max_batch=2)
    old_first = rig.runners["first"].version
    requests = rig.submit(1)
    rig.step()
    rig.step()
    rig.load("first", gain=9, labels="xyz")
    rig.load("second", max_batch=2, gain=10, order=(1, 2, 0))
    rig.drain()
    (found,) = results_of(requests)
    assert (found.model_version, found.labels) == (old_first, ["red", "green", "blue"])
    assert {one.children.model_version for one in found} == {rig.runners["second"].version}
    assert [set(one.children.labels) for one in found] == [{"blue"}, {"red"}, {"green"}]


def test_a_second_model_that_cannot_be_loaded_is_the_requests_error(rig):
    rig.away["second"] = arrival = Future()
    (request,) = rig.submit(1)
    assert rig.drain() == [] and rig.leases == 0  # so the first model may be evicted meanwhile
    arrival.set_exception(ModelError("its files are gone"))
    assert rig.drain() == [request] and results_of([request]) == [arrival.exception()]


def test_the_first_model_pauses_while_many_images_wait_for_the_second(rig):
    rig.away["second"] = arrival = Future()
    requests = rig.submit(MOST_WAITING + 16)
    plain = rig.submit(1, DetectOptions())
    assert rig.drain() == plain
    assert sum(request.first is not None for request in requests) == MOST_WAITING
    arrival.set_result(rig.granted("second"))
    assert rig.drain() == requests and rig.leases == 0


def test_a_pause_keeps_no_lease_that_the_second_model_waits_for(rig):
    rig.concurrency = 2
    rig.load("first", max_batch=MOST_WAITING)
    rig.away["second"] = Future()
    rig.submit(MOST_WAITING + 1)
    running = rig.scheduler.next_batch()
    rig.away["first"] = arrival = Future()
    assert rig.step() is None
    running.run(lambda: False)
    rig.scheduler.finish(running)
    arrival.set_result(rig.granted("first"))
    rig.drain()
    assert rig.leases == 0
