"""darkserve.compat.darknet, called as darknet.py's programs call it."""

import ctypes
import logging
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from PIL import Image

import darkserve
from darkserve import DarkserveError, ImageError, ModelError, OptionError, WrongTaskError
from darkserve.compat import darknet
from darkserve.system.version import VERSION
from tests.networks import scene, section, write_classifier, write_detector, write_model

SCORE = 0.96435
RED_BOX = (24, 40, 16, 16)


def data_file(cfg, classes=3):
    path = cfg.with_suffix(".data")
    path.write_text(f"classes = {classes}\nnames = {cfg.stem}.names\n")
    return path


def loaded(cfg, classes=3, **more):
    return darknet.load_network(str(cfg), str(data_file(cfg, classes)), str(cfg.with_suffix(".weights")), **more)


def image_of(pixels, floats=False):
    image = darknet.make_image(pixels.shape[1], pixels.shape[0], pixels.shape[2])
    if floats:
        assert image.data[0] == 0
    darknet.copy_image_from_bytes(image, pixels.tobytes())
    return image


def candidates(net, w, h, thresh=0.5, relative=0, letter=0):
    count = ctypes.pointer(ctypes.c_int(0))
    dets = darknet.get_network_boxes(net, w, h, thresh, 0.5, None, relative, count, letter)
    return dets, count[0]


def write_fixed(folder, anchors, logits, size=16, **head):
    """Whatever the image, each cell gives a box for each anchor, with these logits of objectness and two classes."""
    bias = np.hstack([np.zeros((len(anchors), 4)), logits]).ravel()
    cfg = (
        section("net", width=size, height=size, channels=3)
        + section("convolutional", filters=bias.size, size=16, stride=16, activation="linear")
        + section("yolo", anchors=",".join(map(str, np.ravel(anchors))), classes=2, num=len(anchors), **head)
    )
    return write_model(folder, "fixed", cfg, [bias, np.full((bias.size, 3, 16, 16), 1e-20)], ["a", "b"])


@pytest.mark.parametrize("floats", [False, True])
def test_detect_image_gives_percent_as_text_and_centres_with_the_worst_first(detector_cfg, floats):
    net, names, colours = loaded(detector_cfg)
    assert (names, list(colours)) == (["red", "green", "blue"],) * 2
    found = darknet.detect_image(net, names, image_of(scene({(1, 2): "red", (3, 0): (0, 0, 191)}), floats))
    assert [(label, box) for label, _, box in found] == [("blue", (56, 8, 16, 16)), ("red", RED_BOX)]
    assert found[0][1] in ("77.43", "77.44")  # 77.435
    assert type(found[0][2][0]) is float


def test_the_default_threshold_is_a_half(detector_cfg):
    net, names, _ = loaded(detector_cfg)
    image = image_of(scene({(1, 2): (140, 0, 0)}))
    assert darknet.detect_image(net, names, image) == []
    assert [one[0] for one in darknet.detect_image(net, names, image, thresh=0.25)] == ["red"]


@pytest.mark.parametrize("floats", [False, True])
def test_it_stretches_whatever_the_cfg_says_and_boxes_are_in_the_images_pixels(tmp_path, floats):
    net, names, _ = loaded(write_detector(tmp_path, letter_box=1))
    ((label, _, box),) = darknet.detect_image(net, names, image_of(scene(size=(256, 64)), floats))
    assert (label, box) == ("red", (96, 40, 64, 16))


@pytest.mark.parametrize("floats", [False, True])
def test_nms_is_plain_whatever_the_cfg_says(tmp_path, floats):
    """Neighbours overlap by an IoU of 0.5, and by 0.39 once their distance is taken off."""
    cfg = write_fixed(tmp_path, [(48, 48)], [[9, 9, -9]], size=32, nms_kind="greedynms")
    net, names, _ = loaded(cfg, 2)
    image = image_of(scene({}, (32, 32)), floats)
    assert len(darkserve.load(cfg).detect(scene({}, (32, 32)))) == 4
    assert len(darknet.detect_image(net, names, image)) == 2
    assert len(darknet.detect_image(net, names, image, nms=0)) == 4


def test_the_number_of_boxes_has_no_bound(tmp_path):
    net, names, _ = loaded(write_detector(tmp_path, size=(320, 320)))
    assert len(darknet.detect_image(net, names, image_of(np.full((320, 320, 3), 255, np.uint8)))) == 1200


def test_classes_without_a_name_are_left_out(detector_cfg):
    net, names, _ = loaded(detector_cfg, classes=2)
    assert [one[0] for one in darknet.detect_image(net, names, image_of(scene({(0, 0): "white"})))] == ["red", "green"]


def test_the_older_calls_take_bytes_and_give_fractions_with_the_best_first(detector_cfg, tmp_path):
    Image.fromarray(scene({(1, 2): "red", (3, 0): (0, 0, 191)})).save(tmp_path / "é.png")
    net = darknet.load_net_custom(bytes(detector_cfg), bytes(detector_cfg.with_suffix(".weights")), 0, 1)
    meta = darknet.load_meta(bytes(data_file(detector_cfg)))
    assert (meta.classes, meta.names[2], darknet.lib.network_width(net)) == (3, b"blue", 64)
    found = darknet.detect(net, meta, bytes(tmp_path / "é.png"))
    assert [one[0] for one in found] == [b"red", b"blue"]
    assert found[0][1:] == (pytest.approx(SCORE, abs=1e-5), RED_BOX)


def test_the_low_level_calls(detector_cfg):
    net, _, _ = loaded(detector_cfg)
    darknet.predict_image(net, image_of(scene()))
    dets, count = candidates(net, 640, 64)
    assert (count, dets[0].bbox, dets[0].best_class_idx) == (1, darknet.BOX(240, 40, 160, 16), 0)
    assert [dets[0].objectness, *dets[0].prob] == pytest.approx([SCORE**0.5, SCORE, 0, 0], abs=1e-5)
    assert candidates(net, 640, 64, relative=1)[0][0].bbox == darknet.BOX(0.375, 0.625, 0.25, 0.25)
    count = ctypes.c_int(0)
    darknet.get_network_boxes(net, 64, 64, 0.001, 0.5, None, 0, ctypes.byref(count), 0)
    assert count.value == 16


def test_boxes_may_be_asked_for_after_detect_image(detector_cfg):
    net, names, _ = loaded(detector_cfg)
    darknet.detect_image(net, names, image := image_of(scene()))
    darknet.copy_image_from_bytes(image, scene({}).tobytes())
    assert candidates(net, 64, 64)[1] == 1


def test_a_letterbox_is_undone(detector_cfg):
    net, _, _ = loaded(detector_cfg)
    image = image_of(scene({(1, 1): "red"}, (128, 64), (4, 2)))
    darknet.predict_image_letterbox(net, image)
    assert [one.bbox for one in candidates(net, 128, 64, 0.9, letter=1)[0] if one.prob[0]] == [
        darknet.BOX(48, 48, 32, 32)
    ]
    boxed = darknet.letterbox_image(image, 8, 8)
    assert (boxed.w, boxed.h, boxed.data[0], boxed.data[16]) == (8, 8, 0.5, 0)


def test_one_nms_works_within_a_class_and_the_other_across_them(tmp_path):
    net, names, _ = loaded(
        write_fixed(tmp_path, [(10, 10), (11, 11), (12, 12)], [[2, 9, -9], [4, -9, 9], [3, 9, -9]]), 2
    )
    darknet.predict_image(net, darknet.make_image(16, 16, 3))
    for nms, expected in (darknet.do_nms_sort, [("b", 11), ("a", 12)]), (darknet.do_nms_obj, [("b", 11)]):
        dets, count = candidates(net, 16, 16)
        nms(dets, count, 2, 0.45)
        for remove in darknet.remove_negatives, darknet.remove_negatives_faster:
            assert [(label, box[2]) for label, _, box in remove(dets, names, count)] == expected


def test_a_batch_is_read_at_the_networks_size_and_answered_at_the_images(detector_cfg):
    net, names, _ = loaded(detector_cfg, batch_size=2)
    planes = np.stack([scene(), scene({(0, 0): "green"})]).transpose(0, 3, 1, 2).astype(np.float32, order="C") / 255
    images = darknet.IMAGE(640, 128, 3, planes.ctypes.data_as(darknet.POINTER(darknet.c_float)))
    batch = darknet.network_predict_batch(net, images, 2, 640, 128, 0.25, 0.5, None, 0, 0)
    found = [darknet.remove_negatives(pair.dets, names, pair.num) for pair in batch]
    assert [[(label, box) for label, _, box in one] for one in found] == [
        [("red", (240, 80, 160, 32))],
        [("green", (80, 16, 160, 32))],
    ]
    with pytest.raises(ImageError, match="must hold 3x3x64x64 float32 values"):
        darknet.network_predict_batch(net, images, 3, 640, 128, 0.25, 0.5, None, 0, 0)


def test_a_classifier(tmp_path):
    cfg = write_classifier(tmp_path)
    net, names, _ = loaded(cfg)
    image, flat = darknet.array_to_image(np.full((32, 32, 3), (0, 255, 0), np.uint8))
    expected = np.exp([0, 4, 0]) / np.exp([0, 4, 0]).sum()
    assert darknet.predict_image(net, image)[:3] == pytest.approx(expected, abs=1e-5)
    assert darknet.network_predict(net, image.data)[:3] == pytest.approx(expected, abs=1e-5)
    flat[:1024] = 2
    assert darknet.classify(net, darknet.load_meta(data_file(cfg)), image)[0][0] == b"red"
    with pytest.raises(WrongTaskError):
        darknet.detect_image(net, names, image)


@pytest.mark.parametrize("floats", [False, True])
def test_an_image_may_be_changed_in_place(detector_cfg, floats):
    net, names, _ = loaded(detector_cfg)
    image = image_of(scene(), floats)
    darknet.rgbgr_image(image)
    assert darknet.detect_image(net, names, image)[0][0] == "blue"
    data, green = image.data, scene({(1, 2): "green"})
    darknet.copy_image_from_bytes(image, green.ctypes.data_as(ctypes.c_char_p))
    assert data[64 * 64 + 40 * 64 + 24] == 1
    ctypes.memset(data, 0, 4 * green.size)
    assert darknet.detect_image(net, names, image) == []


def test_misuse_is_an_error(detector_cfg):
    net, names, _ = loaded(detector_cfg)
    image, weights = image_of(scene()), detector_cfg.with_suffix(".weights")
    doubles = np.zeros(3 * 64 * 64).ctypes.data_as(darknet.POINTER(darknet.c_float))
    for error, words, call in [
        (DarkserveError, "predict_image was not called", lambda: candidates(net, 64, 64)),
        (ImageError, "takes 12288 bytes, not 3", lambda: darknet.copy_image_from_bytes(image, b"abc")),
        (ImageError, "not a ndarray", lambda: darknet.detect_image(net, names, scene())),
        (ImageError, "takes 3 channels", lambda: darknet.detect_image(net, names, darknet.make_image(8, 8, 1))),
        (ImageError, "float64", lambda: darknet.predict_image(net, darknet.IMAGE(64, 64, 3, doubles))),
        (ImageError, "missing.jpg", lambda: darknet.load_image(b"missing.jpg", 0, 0)),
        (ImageError, "limit", lambda: darknet.make_image(10**6, 10**6, 3)),
        (OptionError, "w must be", lambda: darknet.make_image(-1, 8, 3)),
        (OptionError, "4 class names", lambda: darknet.detect_image(net, [*names, "more"], image)),
        (OptionError, "not a NoneType", lambda: darknet.network_width(None)),
        (OptionError, "there are 0", lambda: darknet.do_nms_sort([], 1, 3, 0.45)),
        (ModelError, "classes=4, but .* has 3 names", lambda: loaded(detector_cfg, 4)),
        (ModelError, "not weights", lambda: darknet.load_network(detector_cfg, weights, data_file(detector_cfg))),
    ]:
        with pytest.raises(error, match=words):
            call()
    darknet.free_image(image)
    for call in lambda: darknet.free_image(image), lambda: darknet.detect_image(net, names, image):
        with pytest.raises(ImageError, match="freed"):
            call()
    darknet.free_network_ptr(net)
    with pytest.raises(DarkserveError, match="closed"):
        darknet.detect_image(net, names, image_of(scene()))


def test_as_in_darknet_the_names_in_the_working_directory_come_first(detector_cfg, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "colours.names").write_text("rot\ngrün\nblau\n", encoding="utf-8")
    assert loaded(detector_cfg)[1] == ["rot", "grün", "blau"]


def test_printing_and_drawing(capsys):
    found = [("red\x1b", "96.44", RED_BOX)]
    darknet.print_detections(found, coordinates=True)
    assert capsys.readouterr().out == (
        "\nObjects:\nred\\x1b: 96.44%    (left_x: 24   top_y:  40   width:   16   height:  16)\n"
    )
    random.seed(3)
    colours = darknet.class_colors(["red\x1b"])
    assert colours == {"red\x1b": (121, 66, 189)}  # darknet.py's, for this seed
    pytest.importorskip("cv2")
    pixels = scene({})
    assert darknet.draw_boxes(found, pixels, colours) is pixels
    assert [tuple(pixels[40, x]) for x in (16, 24, 32)] == [(121, 66, 189), (0, 0, 0), (121, 66, 189)]


def test_neither_module_imports_opencv():
    code = "import sys; sys.modules['cv2'] = None; from darkserve.compat import darknet, dnn; dnn.DNN_TARGET_CUDA"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_perform_detect_keeps_its_model_until_another_is_named(detector_cfg, tmp_path, capsys):
    Image.fromarray(scene({(1, 2): "red", (3, 0): (0, 0, 191)})).save(image := tmp_path / "a.png")
    model = str(detector_cfg), str(detector_cfg.with_suffix(".weights")), str(data_file(detector_cfg))
    assert darknet.performDetect("none.png", 0.25, *model, initOnly=True) is None
    net = darknet.netMain
    found = darknet.performDetect(str(image), 0.25, *model, showImage=False)
    assert found == darknet.detect(net, darknet.metaMain, image)
    assert found[0] == ("red", pytest.approx(SCORE, abs=1e-4), RED_BOX)
    assert (darknet.netMain, darknet.altNames) == (net, ["red", "green", "blue"])

    shown = darknet.performDetect(str(image), 0.25, *model, makeImageOnly=True)
    assert (shown["detections"], shown["caption"]) == (found, "red: 96.0%\n<br/>blue: 77.0%")
    assert [shown["image"][40, x].tolist() for x in (16, 24)] == [[18, 237, 0], [255, 0, 0]]
    assert "red: 96.0%" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"none\.png does not exist"):
        darknet.performDetect("none.png", 0.25, *model)

    other = write_fixed(tmp_path, [(8, 8)], [[9, 9, -9]])
    model = other, other.with_suffix(".weights"), data_file(other, 2)
    assert [one[0] for one in darknet.performDetect(image, 0.25, *model, showImage=False)] == ["a"]


@pytest.mark.parametrize("floats", [False, True])
def test_hank_ais_network_is_the_whole_result_of_load_network_and_can_skip_classes(detector_cfg, floats):
    net = loaded(detector_cfg)
    image = image_of(scene({(1, 2): "red", (3, 0): "blue"}), floats)

    def labels():
        return sorted(one[0] for one in darknet.detect_image(net, ["red", "green", "blue"], image))

    places = [darknet.c_int() for _ in range(3)]
    assert darknet.network_dimensions(net, *places) == tuple(place.value for place in places) == (64, 64, 3)
    darknet.add_skipped_class(net, 0)
    darknet.add_skipped_class(net, 2)
    assert labels() == []
    darknet.del_skipped_class(net, 2)
    assert labels() == ["blue"]
    darknet.clear_skipped_classes(net)
    assert labels() == ["blue", "red"]
    darknet.predict_image(net, image)
    assert candidates(net, 64, 64)[1] == 2
    darknet.free_network_ptr(net)


def test_the_log_goes_to_a_file_and_says_more_when_verbose(tmp_path, capsys, request):
    logger = logging.getLogger("darkserve")
    request.addfinalizer(partial(logger.setLevel, logger.level))
    darknet.set_output_stream(bytes(tmp_path / "log"))
    for verbose in True, False:
        darknet.set_verbose(verbose)
        logger.info("verbose is %s", verbose)
    darknet.set_output_stream(None)
    logger.warning("after the end")
    assert (tmp_path / "log").read_text() == "verbose is True\n"
    darknet.show_version_info()
    assert darknet.version_short().decode() == VERSION == capsys.readouterr().out.split()[1]


@pytest.mark.parametrize("floats", [False, True])
def test_a_letterbox_keeps_the_boxes_square(detector_cfg, floats):
    net, names, _ = loaded(detector_cfg)
    image = image_of(scene({(1, 2): "red"})[16:48], floats)
    assert [one[2] for one in darknet.detect_image(net, names, image, letterbox=True)] == [(24, 24, 16, 16)]


def test_an_image_from_a_c_array_and_a_grey_one_from_a_file(detector_cfg, tmp_path):
    names = {}
    exec("from darkserve.compat.darknet import *", names)
    net, labels, _ = loaded(detector_cfg)
    data = names["c_array"](names["c_float"], (scene({(1, 2): "red"}).transpose(2, 0, 1) / 255).ravel())
    assert darknet.detect_image(net, labels, darknet.IMAGE(64, 64, 3, data))[0][2] == RED_BOX
    Image.fromarray(scene()).save(tmp_path / "a.png")
    assert darknet.load_image(tmp_path / "a.png", 0, 0, 1).c == 1


def test_the_fast_nms_goes_by_how_much_of_a_box_a_lower_one_covers():
    large, inside, beside = ("a", 0.1, (50, 50, 99, 99)), ("b", 0.9, (20, 20, 9, 9)), ("c", 0.5, (100, 20, 9, 9))
    assert darknet.non_max_suppression_fast([inside, large, beside], 0.6) == [large, beside]
    assert darknet.non_max_suppression_fast([inside, large, beside], 0.4) == [large]
    assert darknet.non_max_suppression_fast([], 0.5) == []
