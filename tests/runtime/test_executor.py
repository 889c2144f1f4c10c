"""The executor inside a program: threads, event loops, decoding side by side, and forks."""

import asyncio
import gc
import io
import itertools
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest
from PIL import Image, ImageSequence

import darkserve
from darkserve.errors import DeviceError, DeviceMemoryError, ImageError
from darkserve.formats.loader import open_runner
from darkserve.options import DetectOptions
from darkserve.runtime import request_builder
from darkserve.runtime.request import Request
from darkserve.system import threads as system_threads
from tests.networks import encoded, scene
from tests.serve.running import until

PLAIN = DetectOptions()
LARGE = scene({(0, 0): "red", (7, 7): "blue"}, (128, 128), (8, 8))  # the whole view, and nine tiles
COLOURS = ["red", "green", "blue", "red"]


def rigged(cfg, before, concurrency=1, max_batch=32):
    """A model that calls `before` with the size of each batch."""
    runner = open_runner(cfg, device="reference")
    engine = runner.engine
    engine.detect = lambda frames, *rest: before(len(frames)) or type(engine).detect(engine, frames, *rest)
    engine.concurrency = concurrency
    runner.max_batch = max_batch
    return darkserve.Model(runner)


def queued(model):
    return model._local._executor._scheduler.queued


def on_executor_thread():
    return threading.current_thread().name == "darkserve-executor"


def test_a_lone_call_starts_no_thread(detector_cfg, monkeypatch):
    model = rigged(detector_cfg, lambda size: None, concurrency=3, max_batch=4)
    monkeypatch.setattr(model._runner.engine, "decodes_jpeg", lambda: True)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail(f"{thread.name} was started"))
    assert model.detect(encoded(scene())).labels == ["red"]
    assert sorted(model.detect(LARGE, tile="auto").labels) == ["blue", "red"]
    jpeg = encoded(scene(), "JPEG", quality=95)
    images = [scene(), jpeg, io.BytesIO(jpeg), Image.fromarray(scene())] * 3
    assert [found.labels for found in model.detect_batch(images)] == [["red"]] * 12


def test_python_recovers_from_a_full_device(detector_cfg):
    def check_memory(size):
        if size > room:
            raise DeviceMemoryError("out of memory")

    model = rigged(detector_cfg, check_memory)
    room = 3
    assert [found.labels for found in model.detect_batch([scene()] * 40)] == [["red"]] * 40
    assert sorted(model.detect(LARGE, tile="auto").labels) == ["blue", "red"]
    room = 0
    with pytest.raises(DeviceMemoryError):
        model.detect(scene())


@pytest.mark.parametrize(
    ("fault", "failing_batch", "failed"), [(None, 0, 0), (KeyboardInterrupt, 1, 1), (DeviceError, 2, 3)]
)
def test_threads_share_a_batch_and_only_its_own_calls_fail_with_it(detector_cfg, fault, failing_batch, failed):
    sizes = []
    go = threading.Event()

    def hold(size):
        sizes.append(size)
        go.wait(60)
        if len(sizes) == failing_batch:
            raise fault

    model = rigged(detector_cfg, hold)
    with ThreadPoolExecutor(4) as threads:
        futures = [threads.submit(model.detect, scene({(0, 0): COLOURS[0]}))]
        until(lambda: sizes)
        futures += [threads.submit(model.detect, scene({(0, 0): colour})) for colour in COLOURS[1:]]
        until(lambda: queued(model) == 3)
        go.set()
    assert sizes == [1, 3]
    assert [type(future.exception()) for future in futures if future.exception()] == [fault] * failed
    assert all(f.exception() or f.result().labels == [colour] for f, colour in zip(futures, COLOURS, strict=True))
    assert model.detect(scene()).labels == ["red"]


def test_a_batch_waits_for_its_interval_unless_it_is_full(detector_cfg):
    sizes = []
    model = rigged(detector_cfg, sizes.append, max_batch=4)
    model.detect(scene())
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: model._local.run([Request(scene(), PLAIN)], batch_interval=60), range(4)))
    assert sizes == [1, 4]


def test_a_batchs_follow_ups_run_on_one_thread_and_fail_alone(detector_cfg):
    model = rigged(detector_cfg, lambda size: None, max_batch=4)
    model.detect(scene())
    followed_on = set()

    def follow_up(found):
        followed_on.add(threading.get_ident())
        if found.labels == ["green"]:
            raise KeyError("green")
        return found[[0, 0]]

    def run(colour):
        request = Request(scene({(0, 0): colour}), PLAIN, follow_up=follow_up)
        return model._local.run([request], batch_interval=60)[0]

    with ThreadPoolExecutor(4) as threads:
        red, green, blue, _ = threads.map(run, COLOURS)
    assert len(followed_on) == 1
    assert (red.labels, type(green), blue.labels) == (["red", "red"], KeyError, ["blue", "blue"])


def test_a_request_that_fails_has_no_follow_up(detector_cfg):
    def fail(size):
        raise DeviceError("lost")

    followed = []
    (outcome,) = rigged(detector_cfg, fail)._local.run([Request(scene(), PLAIN, follow_up=followed.append)])
    assert (type(outcome), followed) == (DeviceError, [])


@pytest.mark.parametrize("concurrency", [1, 3])
def test_no_waiting_thread_is_forgotten(detector_cfg, concurrency):
    """A missed wake-up would hang a caller."""
    batches = itertools.count()

    def interrupt_some(size):
        if not on_executor_thread() and next(batches) % 7 == 0:
            raise KeyboardInterrupt

    def ask(number):
        requests = [Request(scene(), PLAIN) for _ in range(1 + number % 6)]
        with suppress(KeyboardInterrupt):
            results = model._local.run(requests, batch_interval=0.002 * (number % 3))
            return [result.labels for result in results] == [["red"]] * len(requests)

    model = rigged(detector_cfg, interrupt_some, concurrency, max_batch=4)
    with ThreadPoolExecutor(12) as threads:
        assert set(threads.map(ask, range(200))) == {True, None}
    assert queued(model) == 0


def test_async_calls_share_batches_while_the_loop_goes_on_and_a_cancelled_one_never_runs(detector_cfg):
    sizes = []
    go = threading.Event()
    model = rigged(detector_cfg, lambda size: sizes.append(size) or not go.wait(60))

    async def ask():
        first = asyncio.create_task(model.detect_async(scene()))
        while not sizes:
            await asyncio.sleep(0.005)
        images = [scene({(0, 0): colour}) for colour in COLOURS]
        rest = [asyncio.create_task(model.detect_async(image)) for image in [*images[:3], encoded(images[3])]]
        while queued(model) < 4:
            await asyncio.sleep(0.005)
        first.cancel()
        rest.pop(0).cancel()
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        go.set()
        return await asyncio.gather(*rest)

    assert [found.labels for found in asyncio.run(ask())] == [[colour] for colour in COLOURS[1:]]
    assert sizes == [1, 3]


def test_async_calls_give_the_results_and_errors_of_the_plain_ones(detector_cfg, classifier_cfg, tmp_path):
    detector = darkserve.load(detector_cfg, device="reference")
    classifier = darkserve.load(classifier_cfg, device="reference")
    found = asyncio.run(detector.detect_async(LARGE[..., ::-1], bgr=True, tile="auto"))
    assert found.to_dict() == detector.detect(LARGE, tile="auto").to_dict()
    assert asyncio.run(classifier.classify_async(LARGE, 2)).to_dict() == classifier.classify(LARGE, 2).to_dict()
    with pytest.raises(ImageError, match=r"none\.png"):
        asyncio.run(detector.detect_async(tmp_path / "none.png"))
    with pytest.raises(darkserve.OptionError, match="no label"):
        asyncio.run(detector.detect_async(LARGE, classes="dog"))
    with pytest.raises(darkserve.WrongTaskError):
        asyncio.run(detector.classify_async(LARGE))

    runner = weakref.ref(detector._runner)
    del detector
    until(lambda: gc.collect() is not None and runner() is None)


def test_a_batch_of_files_is_decoded_side_by_side_and_a_batch_at_a_time(detector_cfg, tmp_path, monkeypatch):
    all_four = threading.Barrier(4, timeout=30)
    decoded = []
    decode = request_builder.decode

    def decode_together(image, *arguments, **keywords):
        decoded.append(image)
        all_four.wait()
        return decode(image, *arguments, **keywords)

    monkeypatch.setattr(system_threads, "usable_cores", lambda: 4)
    monkeypatch.setattr(request_builder, "decode", decode_together)
    counts = []
    model = rigged(detector_cfg, lambda size: counts.append(len(decoded)), max_batch=4)
    monkeypatch.setattr(model._runner.engine, "decodes_jpeg", lambda: True)
    (tmp_path / "a.jpg").write_bytes(encoded(scene(), "JPEG", quality=95, progressive=True))
    green, blue, red = (encoded(scene({(0, 0): colour})) for colour in COLOURS[1:])
    images = [tmp_path / "a.jpg", green, io.BytesIO(blue), Image.open(io.BytesIO(red))]
    images += [green] * 4
    assert [found.labels[0] for found in model.detect_batch(images)] == COLOURS + ["green"] * 4
    assert counts == [4, 8]


def test_a_generator_may_reuse_what_it_gave_and_the_first_bad_image_is_named(detector_cfg, tmp_path):
    def closing_files():
        for colour in COLOURS:
            with io.BytesIO(encoded(scene({(0, 0): colour}))) as file:
                yield file

    model = darkserve.load(detector_cfg, device="reference")
    pages = [Image.fromarray(scene({(0, 0): colour})) for colour in COLOURS]
    pages[0].save(tmp_path / "pages.tif", save_all=True, append_images=pages[1:])
    with Image.open(tmp_path / "pages.tif") as book:
        for images in closing_files(), ImageSequence.Iterator(book):
            assert [found.labels[0] for found in model.detect_batch(images)] == COLOURS
    with pytest.raises(ImageError, match=r"first\.png"):
        model.detect_batch([encoded(scene()), tmp_path / "first.png", tmp_path / "second.png"])


@pytest.mark.parametrize("form", ["RGB", "BGR", "DLPack", "PNG", "JPEG"])
def test_a_generator_may_reuse_one_buffer_or_one_temporary_file(detector_cfg, tmp_path, form):
    def reused():
        frame = scene()
        path = tmp_path / f"frame.{form.lower()}"
        tensor = SimpleNamespace(__dlpack__=frame.__dlpack__, __dlpack_device__=frame.__dlpack_device__)
        for colour in COLOURS:
            frame[...] = scene({(0, 0): colour})[..., :: -1 if form == "BGR" else 1]
            path.write_bytes(encoded(frame, "JPEG" if form == "JPEG" else "PNG"))
            yield {"RGB": frame, "BGR": frame, "DLPack": tensor}.get(form, path)
            path.unlink()

    model = darkserve.load(detector_cfg, device="reference")
    assert [found.labels[0] for found in model.detect_batch(reused(), bgr=form == "BGR")] == COLOURS


FORKING = """
import asyncio, os, sys, numpy, darkserve
model = darkserve.load(sys.argv[1], device="cpu")
image = numpy.zeros((64, 64, 3), numpy.uint8)
asyncio.run(model.detect_async(image))
for ending in "close", "drop", "exit":
    if os.fork() == 0:
        asyncio.run(model.detect_async(image))
        if ending == "close":
            model.close()
        if ending == "drop":
            model = darkserve.load(sys.argv[1], device="cpu")
        sys.exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_close_and_drop_a_model(detector_cfg):
    variables = os.environ | {"OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", FORKING, detector_cfg], env=variables, timeout=60, check=True)
