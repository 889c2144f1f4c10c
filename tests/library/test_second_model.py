"""`then`, from Python."""

import asyncio
import gc
import json
import random
import re
import threading
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import darkserve
from darkserve.errors import DarkserveError, ModelError, OptionError
from darkserve.media.decode import decode
from darkserve.media.drawing import class_colour
from darkserve.results import Detection
from tests import networks
from tests.cli.running import write_video
from tests.networks import encoded, scene, section
from tests.onnx_files import exports
from tests.two_stages import assert_as_by_hand, patchwork, widened

load = partial(darkserve.load, device="reference")
IMAGE = patchwork()


@pytest.fixture
def first(detector_cfg):
    return load(detector_cfg)


@pytest.fixture
def parts(tmp_path):
    return load(networks.write_detector(tmp_path / "parts", "parts", size=(48, 32), labels=("r", "g", "b")))


@pytest.fixture
def hues(classifier_cfg):
    return load(classifier_cfg)


def write_grey(folder, task):
    """Either answers to brightness."""
    cfg = section("net", width=64, height=64, channels=1)
    if task == "classify":
        cfg += section("convolutional", filters=2, size=1, activation="linear") + "[avgpool]\n[softmax]\n"
        return networks.write_model(folder, "grey", cfg, [np.zeros(2), [3, -3]], ["light", "dark"])
    cfg += section("convolutional", filters=6, size=16, stride=16, activation="linear")
    cfg += section("yolo", mask=0, anchors="16,16", classes=1, num=1)
    kernel = np.zeros((6, 256))
    kernel[4:] = 40 / 256
    return networks.write_model(folder, "grey", cfg, [[0, 0, 0, 0, -10, -10], kernel], ["light"])


@pytest.mark.parametrize("second", ["parts", "hues"])
@pytest.mark.parametrize("margin", [None, 0, 0.37, 5])
def test_children_are_those_of_cropping_by_hand(first, second, margin, request):
    second = request.getfixturevalue(second)
    threshold = {"then_threshold": 0.01} if second.task == "detect" else {}
    found = first.detect(IMAGE, then=second, then_margin=margin, **threshold)
    window_of = widened if margin is None else partial(widened, margin=margin)
    assert_as_by_hand(found, second, IMAGE, window_of, threshold=0.01)
    plain = first.detect(IMAGE)
    assert len(plain) == 4 and [*found] == [*plain] and not found.truncated
    assert plain.children is None and plain[0].children is None and len(found[0]) == 5


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_a_turned_photo_is_cropped_upright(first, parts, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(IMAGE, "JPEG", exif=exif)
    assert_as_by_hand(first.detect(data, then=parts), parts, decode(data))


def test_relative_boxes_are_fractions_of_the_whole_image(first, parts):
    children = first.detect(IMAGE, then=parts, then_window=True, classes="blue")[0].children
    centres, sides = np.split(children.relative_boxes * (children.image_size * 2), 2, axis=1)
    assert len(children) == 6
    np.testing.assert_allclose(np.hstack([centres - sides / 2, centres + sides / 2]), children.boxes, atol=1e-3)


def test_a_window_has_the_networks_size_and_is_moved_inside_the_image(first, parts):
    pixels = patchwork(size=(64, 64))
    windows = {(0, 0): (0, 0, 48, 32), (48, 48): (16, 32, 64, 64), (16, 32): (0, 24, 48, 56), (48, 0): (16, 0, 64, 32)}
    found = first.detect(pixels, then=parts, then_window=True, then_margin=2, then_threshold=0.05)
    assert_as_by_hand(found, parts, pixels, lambda box, _: windows[round(box[0]), round(box[1])], threshold=0.05)


def test_a_window_does_not_enlarge_a_small_image(first, parts):
    found = first.detect(np.full((32, 16, 3), (255, 0, 0), np.uint8), then=parts, then_window=True)
    assert [one.box for one in found[0].children if one.score > 0.9] == [(0, 0, 16, 16), (0, 16, 16, 32)]


def test_with_tiles_in_batches_and_in_an_event_loop(first, parts):
    first._runner.max_batch = parts._runner.max_batch = 3
    assert_as_by_hand(first.detect(IMAGE, tile=200, then=parts), parts, IMAGE)
    images = [patchwork(1), scene({}), patchwork(2, (200, 300))]

    async def together():
        return await asyncio.gather(*(first.detect_async(image, then=parts) for image in images))

    for results in first.detect_batch(images, then=parts), asyncio.run(together()):
        assert_as_by_hand(results[0], parts, images[0])
        assert results[1].children == []
        assert_as_by_hand(results[2], parts, images[2])


def test_darknet_and_onnx_models_mix(first, tmp_path):
    exports.write_detector(tmp_path / "pets.onnx")
    pets = darkserve.load(tmp_path / "pets.onnx", device="cpu")
    assert_as_by_hand(first.detect(IMAGE, then=pets, then_threshold=0.05), pets, IMAGE, threshold=0.05)
    found = pets.detect(IMAGE, threshold=0.05, max_detections=3, then=first, then_threshold=0.01)
    assert_as_by_hand(found, first, IMAGE, threshold=0.01)


def test_a_grey_model_in_either_place_leaves_the_other_its_colours(first, hues, tmp_path):
    shades = load(write_grey(tmp_path / "shades", "classify"))
    assert_as_by_hand(first.detect(encoded(IMAGE), then=shades), shades, IMAGE)
    lights = load(write_grey(tmp_path / "lights", "detect"))
    for tile in "off", 200:
        found = lights.detect(encoded(IMAGE), tile=tile, then=hues)
        assert [*found] == [*lights.detect(encoded(IMAGE), tile=tile)]
        assert_as_by_hand(found, hues, IMAGE)


def test_only_the_chosen_classes_go_on(first, parts, hues):
    found = first.detect(IMAGE, then=hues, then_classes=["blue", 1])
    rows = json.loads(json.dumps(found.to_dict()))["detections"]
    best = [(row["label"], row["children"][0]["label"] if "children" in row else None) for row in rows]
    assert sorted(best, key=str) == [("blue", "blue"), ("green", "green"), ("red", None), ("red", None)]
    blue = found[np.array(found.labels) == "blue"]
    assert blue[0].children[0].label == "blue" and "blue 81%" in str(blue)
    assert set(blue.to_dict()["detections"][0]["children"][0]) == {"label", "class_id", "confidence"}
    nothing = first.detect(IMAGE, then=parts, then_threshold=1).to_dict()["detections"]
    assert [row["children"] for row in nothing] == [[]] * 4


@pytest.mark.parametrize(("count", "truncated"), [(100, False), (101, True)])
def test_the_best_hundred_go_on(tmp_path, hues, count, truncated):
    many = load(networks.write_detector(tmp_path / "many", size=(176, 160)))
    pixels = scene({(k % 11, k // 11): (255 - k, 0, 0) for k in range(count)}, (176, 160), (11, 10))
    found = many.detect(pixels, then=hues)
    assert [children is not None for children in found.children] == [True] * 100 + [False] * (count - 100)
    assert (found.truncated, found.to_dict()["truncated"]) == (truncated, truncated)


def test_a_second_model_keeps_its_own_defaults_and_says_when_they_truncate(first, tmp_path):
    cfg = networks.write_detector(tmp_path / "one")
    cfg.with_name("darkserve.toml").write_text("max_detections = 1\nclasses = ['red']\n")
    found = first.detect(IMAGE, then=load(cfg))
    assert sorted(one.children.labels for one in found) == [[], [], ["red"], ["red"]] and found.truncated


def test_tracking_crops_only_what_it_reports(first, hues, tmp_path, monkeypatch):
    frame = scene({(0, 0): "red", (2, 2): (0, 0, 117)})
    assert len(first.detect(frame, threshold=0.1)) == 2
    crops = []
    classify = hues._runner.engine.classify
    monkeypatch.setattr(hues._runner.engine, "classify", lambda frames: crops.extend(frames) or classify(frames))
    with first.stream(write_video(tmp_path / "a.mp4", [frame] * 3), track=True, then=hues) as frames:
        seen = [[(one.track_id, one.children[0].label) for one in each.detections] for each in frames]
    assert seen == [[(1, "red")]] * 3 and len(crops) == 3


def test_tracking_keeps_the_word_that_children_were_left_out(first, tmp_path):
    cfg = networks.write_detector(tmp_path / "one")
    cfg.with_name("darkserve.toml").write_text("max_detections = 1\n")
    video = write_video(tmp_path / "a.mp4", [scene({(0, 0): "red", (2, 2): (0, 0, 117)})])
    assert [frame.detections.truncated for frame in first.stream(video, track=True, then=load(cfg))] == [True]


def test_children_are_drawn(first, parts, hues):
    pixels = scene(size=(640, 640))
    plain = np.asarray(first.detect(pixels).draw(pixels))
    drawn = np.asarray(first.detect(pixels, then=parts, then_window=True).draw(pixels))
    assert (tuple(plain[415, 216]), tuple(drawn[415, 216])) == ((255, 0, 0), class_colour(0))  # the window's corner
    tagged = np.asarray(first.detect(pixels, then=hues).draw(pixels))
    changed_rows, _ = (tagged != plain).any(axis=2).nonzero()
    assert len(changed_rows) and changed_rows.max() < 320  # only the tag above the box has grown


def test_a_lone_call_starts_no_thread_and_keeps_no_model(first, tmp_path, monkeypatch):
    second = load(networks.write_detector(tmp_path / "second"))
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail(f"{thread.name} was started"))
    assert first.detect(IMAGE, then=second)[0].children
    runner = weakref.ref(second._runner)
    del second
    gc.collect()
    assert runner() is None


def test_a_failure_of_the_second_model_is_the_calls_error(first, parts, monkeypatch):
    def fail(frames, selections):
        raise ModelError("not finite")

    monkeypatch.setattr(parts._runner.engine, "detect", fail)
    with pytest.raises(ModelError, match="not finite"):
        first.detect(IMAGE, then=parts)
    parts.close()
    with pytest.raises(DarkserveError, match="parts is closed"):
        first.detect(scene({}), then=parts)
    assert len(first.detect(IMAGE)) == 4


def test_the_manuals_recipe_reads_a_tilted_plate_of_two_lines():
    manual = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    recipe = {}
    exec(re.search(r"def plate_text.*?(?=```)", manual, re.DOTALL)[0], recipe)
    characters = [
        Detection(label, 0, 0.9, (20 * k - 5 * row, 34 * row + 8 * k, 20 * k + 16, 34 * row + 8 * k + 30), None)
        for row, line in enumerate(["AB1234", "XYZ789"])
        for k, label in enumerate(line)
    ]
    random.Random(0).shuffle(characters)
    assert recipe["plate_text"](characters) == "AB1234 XYZ789"


def test_refusals(first, parts, hues):
    for options, message in [
        ({"then": first}, "colours cannot follow itself"),
        ({"then": "parts"}, "then must be a model from darkserve.load"),
        ({"then": hues, "then_threshold": 0.5}, "hues is a classifier"),
        ({"then": parts, "then_classes": "bleu"}, "then_classes: .* Did you mean 'blue'"),
        ({"then": parts, "then_margin": -0.1}, "then_margin must be a number from 0 to 5"),
        ({"then": parts, "then_margin": float("nan")}, "then_margin must be a number from 0 to 5"),
    ]:
        with pytest.raises(OptionError, match=message):
            first.detect(scene({}), **options)


@pytest.mark.parametrize("name", ["hues", "../hues", "..\\hues\\hues.cfg"])
def test_darkserve_toml_names_a_model_beside_it(detector_cfg, hues, parts, name):
    detector_cfg.with_name("darkserve.toml").write_text(f"then = '{name}'\nthen_margin = 0\n")
    with load(detector_cfg) as model:
        assert_as_by_hand(model.detect(IMAGE), hues, IMAGE, partial(widened, margin=0))
        assert model.detect(IMAGE, then=parts)[0].children.model == "parts"
        assert model.detect(IMAGE, then="off").children is None
        with pytest.raises(OptionError, match="colours has a second model of its own"):
            parts.detect(IMAGE, then=model)
    with pytest.raises(DarkserveError, match="hues is closed"):
        model._second.require("classify")


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("then = 'colours'", "cannot follow itself"),
        ("then = 'parts'", "parts has a second model of its own"),
        ("then = 'absent'", "then: There is no model 'absent'"),
        ("then = true", "then must be a model in quotes"),
        ("then_classes = 'cat'", "darkserve.toml: then_classes: this model has no label 'cat'"),
    ],
)
def test_a_bad_darkserve_toml_is_refused_at_load(detector_cfg, tmp_path, toml, message):
    networks.write_detector(tmp_path / "parts").with_name("darkserve.toml").write_text("then = 'colours'")
    detector_cfg.with_name("darkserve.toml").write_text(toml)
    with pytest.raises(DarkserveError, match=message):
        load(detector_cfg)
