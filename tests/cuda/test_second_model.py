"""A second model's crops are cut on the card, and give what cropping by hand gives."""

import gc

import numpy as np
import pytest
from PIL import ExifTags, Image

import darkserve
from darkserve.engines.engine import DevicePixels
from darkserve.errors import ImageError
from darkserve.media.decode import decode
from darkserve.streams import inference
from tests import networks
from tests.cuda import video_rig
from tests.media.test_video_files import write
from tests.networks import encoded, scene
from tests.two_stages import assert_as_by_hand, patchwork

JPEG = encoded(patchwork(), "JPEG")


card = video_rig.card  # with a video decoder


@pytest.fixture
def first(card, detector_cfg):
    with darkserve.load(detector_cfg, device="cuda") as model:
        yield model


@pytest.fixture
def second(card, tmp_path):
    with darkserve.load(networks.write_detector(tmp_path / "parts", size=(48, 32)), device="cuda") as model:
        yield model


def count(card, kernel):
    return [each.name for each in card.ran].count(kernel)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_turned_jpegs_with_boxes_at_the_edge_are_decoded_once(card, first, second, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(patchwork(size=(332, 220)), "JPEG", exif=exif)
    found = first.detect(data, then=second)
    assert not card or (count(card, "jpeg_pixels"), count(card, "resize")) == (1, 2)
    assert found.boxes.min() == pytest.approx(0, abs=0.01)
    assert_as_by_hand(found, second, decode(data))


def test_every_kind_of_image_in_one_batch(first, second, classifier_cfg):
    pixels = patchwork(1)
    nothing = encoded(scene({}), "JPEG")
    images = [pixels, nothing, JPEG, encoded(pixels, "JPEG", progressive=True), Image.fromarray(pixels), pixels[::-1]]
    with darkserve.load(classifier_cfg, device="cuda") as hues:
        for model, tile in (second, "off"), (hues, "off"), (second, 200):
            for image, found in zip(images, first.detect_batch(images, then=model, tile=tile), strict=True):
                if image is nothing:
                    assert found.children == []
                else:
                    assert_as_by_hand(found, model, decode(image))


def test_nv12_frames(card, first, second, tmp_path, monkeypatch):
    sources = []
    held_bytes = inference.held_bytes
    monkeypatch.setattr(inference, "held_bytes", lambda pixels: sources.append(pixels) or held_bytes(pixels))
    video = write(tmp_path / "a.mp4", [patchwork(k, (332, 220)) for k in range(3)], "libx264", pix_fmt="yuv420p")
    frames = list(first.stream(video, decode="gpu", then=second))
    assert len(sources) == 3 and all(isinstance(pixels, DevicePixels) and pixels.chroma for pixels in sources)
    assert not card or card.downloads == 1  # the decoder checks its first frame
    for frame in frames:  # some crops start on an odd row or column, and so in the middle of a U and V
        assert_as_by_hand(frame.detections, second, frame.image, tolerance=2e-3)


def test_the_two_models_may_be_on_different_devices(first, tmp_path):
    on_host = darkserve.load(networks.write_detector(tmp_path / "parts"), device="reference")
    assert_as_by_hand(first.detect(JPEG, then=on_host), on_host, decode(JPEG))
    assert_as_by_hand(on_host.detect(JPEG, then=first), first, decode(JPEG))


def test_a_damaged_jpeg_is_an_error(first, second):
    with pytest.raises(ImageError, match="cut off"):
        first.detect(JPEG[: len(JPEG) // 2] + b"\xff\xd9", then=second)


def test_an_overflow_of_either_model_runs_again_on_the_same_pixels(card, tmp_path):
    data = encoded(scene({(1, 2): "white", (3, 0): "white"}), "JPEG")
    cfgs = [networks.write_detector(tmp_path / name, gain=60_000) for name in ("first", "second")]
    first, second = (darkserve.load(cfg, device="cuda", precision="fp16") for cfg in cfgs)
    for found in first.detect_batch([data] * 2, then=second, classes="red"):
        assert (found.precision, found[0].children.precision) == ("fp32", "fp32")
        assert_as_by_hand(found, second, decode(data))


@pytest.mark.parametrize("either_card", ["mock"], indirect=True)
def test_a_batchs_images_go_back_to_the_spares_without_the_garbage_collector(card, first, second):
    second._runner.warm(24)  # or the workspace would move, and the first model's graph be built again
    gc.disable()
    try:
        first.detect_batch([JPEG] * 6, then=second)
        allocations = card.allocations
        first.detect_batch([JPEG] * 6, then=second)
    finally:
        gc.enable()
    assert (card.allocations, count(card, "jpeg_pixels")) == (allocations, 2)


@pytest.mark.parametrize("either_card", ["mock"], indirect=True)
def test_with_no_room_for_the_image_crops_are_cut_on_the_host(card, first, second):
    expected = first.detect(JPEG, then=second)
    first._runner.engine.network.workspace.spares.clear()
    card.taken = card.memory
    found = first.detect(JPEG, then=second)
    for got, want in zip(found.children, expected.children, strict=True):
        assert len(got) == len(want) > 0
        np.testing.assert_allclose(got.scores, want.scores, atol=1e-5)
