import io
import os
import time
import tracemalloc
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from darkserve.engines.engine import Jpeg, decoded
from darkserve.errors import DeviceMemoryError, ImageError, ModelError
from darkserve.formats.loader import open_runner
from darkserve.media.image import image_pixels
from darkserve.media.inputs import Inputs
from darkserve.model import Model
from darkserve.runtime import costs
from darkserve.streams import inference, pipeline
from tests.cli.running import write_scene, write_video
from tests.networks import scene

SIZE = (320, 320)
FRAME_BYTES = 320 * 320 * 3


@pytest.fixture
def runner(detector_cfg):
    with closing(open_runner(detector_cfg, device="cpu")) as runner:
        yield runner


def watch_engine(runner, monkeypatch, check=lambda images: None):
    """Gives the list of the batches that ran, each as its images."""
    batches, detect = [], runner.engine.detect

    def watched(frames, selections):
        check(images := [frame.pixels for frame in frames])
        found = detect(frames, selections)
        batches.append(images)
        return found

    monkeypatch.setattr(runner.engine, "detect", watched)
    return batches


def boxes_of(runner, files, **options):
    run = pipeline.Pipeline(runner, runner.defaults.updated(options), lambda answer: answer.result.boxes, threads=1).run
    return list(chain(*run(Inputs(list(map(os.fspath, files))))))


@pytest.mark.parametrize("kind", ["folder", "video"])
def test_pictures_do_not_pile_up_behind_a_slow_reader(runner, tmp_path, kind):
    count = 400
    if kind == "video":
        files = [os.fspath(write_video(tmp_path / "a.mp4", [scene(size=SIZE)] * count))]
    else:
        files = [os.fspath(write_scene(tmp_path / "a.bmp", size=SIZE))] * count
    answers = pipeline.Pipeline(runner, runner.defaults, lambda answer: answer.pixels.copy(), threads=2)
    tracemalloc.start()
    try:
        for number, pixels in enumerate(chain.from_iterable(answers.run(Inputs(files)))):
            time.sleep(0.5 * (number == 0))
            assert pixels.nbytes == FRAME_BYTES
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert number == count - 1
    assert peak < 64 * FRAME_BYTES


def test_large_images_make_small_batches(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "HELD_BYTES", 2 * FRAME_BYTES)
    batches = watch_engine(runner, monkeypatch)
    files = [os.fspath(write_scene(tmp_path / "a.png", size=SIZE))] * 8
    answers = pipeline.Pipeline(runner, runner.defaults, lambda answer: answer.result.boxes, threads=1).run(
        Inputs(files)
    )
    np.testing.assert_allclose(list(chain(*answers)), [[[80, 160, 160, 240]]] * 8, atol=1e-3)
    assert list(map(len, batches)) == [2] * 4


def test_jpegs_give_the_pixels_that_pillow_reads(runner, tmp_path):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8))
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    photo.save(tmp_path / "plain.jpg")
    photo.save(tmp_path / "sideways.jpg", exif=sideways)
    photo.save(tmp_path / "really-png.jpg", "PNG")
    photo.convert("CMYK").save(tmp_path / "cmyk.jpg")
    photo.convert("L").save(tmp_path / "grey.jpg", progressive=True)
    files = [os.fspath(path) for path in tmp_path.glob("*.jpg")]
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "plain.jpg").read_bytes()[:-200])
    inputs = Inputs([*files, os.fspath(tmp_path / "cut.jpg")])
    *whole, cut = chain(*pipeline.Pipeline(runner, runner.defaults, lambda answer: answer.pixels).run(inputs))
    for pixels, name in zip(whole, files, strict=True):
        np.testing.assert_array_equal(pixels, image_pixels(io.BytesIO(Path(name).read_bytes()), 3, 10**6, print))
    assert "cut off" in cut.why


def test_a_full_device_halves_the_batch(runner, tmp_path, monkeypatch):
    def holds_one(images):
        if len(images) > 1:
            raise DeviceMemoryError("out of memory")

    watch_engine(runner, monkeypatch, holds_one)
    found = boxes_of(runner, [write_scene(tmp_path / "a.png", size=SIZE)] * 8)
    np.testing.assert_allclose(found, [[[80, 160, 160, 240]]] * 8, atol=1e-3)


def test_an_image_with_no_finite_output_is_skipped_alone(runner, tmp_path, monkeypatch):
    def refuses_small(images):
        if any(decoded(pixels).shape[0] < SIZE[1] for pixels in images):
            raise ModelError("not finite")

    watch_engine(runner, monkeypatch, refuses_small)
    good, bad = write_scene(tmp_path / "a.png", size=SIZE), write_scene(tmp_path / "b.png", size=(64, 64))
    first, skipped, *rest = boxes_of(runner, [good, bad, good, good])
    assert skipped.why == f"{bad}: not finite"
    np.testing.assert_allclose([first, *rest], [[[80, 160, 160, 240]]] * 3, atol=1e-3)


@pytest.mark.parametrize(("tile", "kind"), [(None, Jpeg), ("auto", Jpeg)])
def test_a_folder_and_python_leave_jpegs_to_a_gpu(runner, tmp_path, monkeypatch, tile, kind):
    monkeypatch.setattr(runner.engine, "decodes_jpeg", lambda: True)
    batches, photo = watch_engine(runner, monkeypatch), tmp_path / "a.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)).save(photo)
    boxes_of(runner, [photo] * 2, tile=tile)
    Model(runner).detect_batch([photo, photo.read_bytes()], tile=tile)
    assert [type(pixels) for pixels in chain(*batches)] == [kind] * 4


@pytest.mark.parametrize(
    ("progressive", "draws", "kind"), [(False, False, Jpeg), (True, False, np.ndarray), (False, True, np.ndarray)]
)
def test_jpegs_that_are_drawn_or_progressive_are_decoded_on_the_host(
    runner, tmp_path, monkeypatch, progressive, draws, kind
):
    monkeypatch.setattr(runner.engine, "decodes_jpeg", lambda: True)
    Image.fromarray(scene()).save(photo := tmp_path / "a.jpg", progressive=progressive)
    run = pipeline.Pipeline(runner, runner.defaults, lambda answer: type(answer.pixels), draws=draws).run
    assert set(chain(*run(Inputs([os.fspath(photo)] * 8)))) == {kind}


@pytest.mark.parametrize(
    ("image_seconds", "side", "count", "kind"),
    [(2e-4, 64, 8, np.ndarray), (2e-4, 640, 8, Jpeg), (2e-5, 32, 8, Jpeg), (2e-4, 64, 7, Jpeg)],
)
def test_cores_that_can_feed_a_large_network_decode_for_it(
    runner, tmp_path, monkeypatch, image_seconds, side, count, kind
):
    monkeypatch.setattr(pipeline, "_LONG_RUN", 8)
    monkeypatch.setattr(costs, "usable_cores", lambda: 16)
    monkeypatch.setattr(runner.engine, "gpu_index", 0)
    monkeypatch.setattr(runner.engine, "decodes_jpeg", lambda: True)
    monkeypatch.setattr(runner.engine, "time_batch", lambda size: size * image_seconds)
    Image.fromarray(scene(size=(side, side))).save(photo := tmp_path / "a.jpg")
    run = pipeline.Pipeline(runner, runner.defaults, lambda answer: type(answer.pixels)).run
    assert set(chain(*run(Inputs([os.fspath(photo)] * count)))) == {kind}


def test_a_damaged_jpeg_that_was_left_to_a_gpu_is_named(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(runner.engine, "decodes_jpeg", lambda: True)
    photo = tmp_path / "a.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(photo)
    photo.write_bytes(photo.read_bytes()[:-1000] + b"\xff\xd9")
    assert boxes_of(runner, [photo])[0].why.startswith(f"{photo}: The image is cut off")
    with pytest.raises(ImageError, match=r"a\.jpg: The image is cut off"):
        Model(runner).detect(photo)
