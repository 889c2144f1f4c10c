"""Which thread gives a camera's frame to its output, and what a fault there costs."""

import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from darkserve.formats.loader import open_runner
from darkserve.media.video.frames import VideoFrame
from darkserve.media.video.status import SourceStatus
from darkserve.runtime.local import LocalModel
from darkserve.runtime.request_builder import RequestBuilder
from darkserve.streams.live_stream import LiveStream
from darkserve.streams.pictures import Skipped
from darkserve.streams.tracking import Tracker
from darkserve.streams.turns import FairSemaphore
from tests.networks import scene
from tests.serve.running import until

COLOURS = ["red", "green", "blue"]


@pytest.fixture
def new_stream(detector_cfg):
    """Cameras whose frames wait until there is one of each colour."""
    runner = open_runner(detector_cfg, device="reference")
    runner.max_batch = len(COLOURS)
    model, turn = LocalModel(runner), FairSemaphore(len(COLOURS))
    model.run([RequestBuilder(runner, runner.defaults).build(scene())])  # the interval counts from a batch

    def make(output, quick=True):
        return LiveStream(
            input=0,
            status=SourceStatus("camera", frame_interval=100),
            builder=RequestBuilder(runner, runner.defaults),
            begin=model.begin,
            batch_interval=60,
            turn=turn,
            tracker=Tracker(runner.defaults),
            output=output,
            output_is_quick=quick,
        )

    return make


def frame(colour):
    return VideoFrame(scene({(0, 0): colour}), 0, 0.0)


def test_a_camera_does_not_wait_for_its_frame_and_a_failing_output_costs_only_that_frame(new_stream):
    def output(answer):
        if answer.result.labels == ["green"]:
            raise KeyError("green")
        return answer.result.labels, answer.result.track_ids.tolist()

    streams = [new_stream(output) for _ in COLOURS]
    answers = queue.SimpleQueue()
    for _ in range(2):  # the second round needs every turn back
        for stream, colour in zip(streams, COLOURS, strict=True):
            assert answers.empty()
            stream.run(frame(colour), answers.put)
        red, green, blue = (answers.get(timeout=10) for _ in COLOURS)
        assert (red, type(green), blue) == ((["red"], [1]), KeyError, (["blue"], [1]))


def test_a_slow_output_runs_on_its_cameras_own_thread(new_stream):
    all_in_output = threading.Barrier(len(COLOURS), timeout=10)

    def output(answer):
        all_in_output.wait()
        return threading.get_ident()

    def follow(colour):
        answers = []
        new_stream(output, quick=False).run(frame(colour), answers.append)
        return answers == [threading.get_ident()]

    with ThreadPoolExecutor(len(COLOURS)) as threads:
        assert list(threads.map(follow, COLOURS)) == [True] * len(COLOURS)


def test_a_stopped_cameras_frame_gives_its_turn_back(new_stream):
    stream = new_stream(lambda answer: answer)
    stream.status.state = "ended"
    answers = []
    for _ in range(len(COLOURS) + 1):
        stream.run(frame("red"), answers.append)
    assert answers == [Skipped("camera: stopped")] * (len(COLOURS) + 1)


def test_a_finished_frame_is_freed_without_the_collector(new_stream):
    """A GPU's decoder has few frames to lend."""
    frames = [frame(colour) for colour in COLOURS]
    pixels = [weakref.ref(each.pixels) for each in frames]
    gc.disable()
    try:
        while frames:
            new_stream(lambda answer: None).run(frames.pop(), lambda outcome: None)
        until(lambda: all(each() is None for each in pixels))
    finally:
        gc.enable()
