"""Each family and form of export gives the boxes that ONNX Runtime gives for the file itself."""

import logging

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import darkserve
from tests.networks import graph_of
from tests.onnx_files import exports
from tests.onnx_files.exports import Export, assert_same_boxes, features, picture, rows_of, run_file

EVERY_BOX = {"nms": 0, "max_detections": 10_000}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "best.onnx"


def detect(path, image=None, device="reference", size=None, **options):
    with darkserve.load(path, device=device, size=size) as model:
        return model.detect(picture() if image is None else image, **options)


def distance_rows(path, image=None):
    table = run_file(path, (picture() if image is None else image) / 255).T
    return rows_of(table[:, :4], table[:, 4:])


@pytest.mark.parametrize("block", [None, exports.attention, exports.area_attention, exports.pooled])
@pytest.mark.parametrize(("opset", "batch"), [(11, 1), (17, 3), (19, None)])
def test_a_head_of_distances(path, block, opset, batch):
    net = Export(opset, batch)
    net.save(path, exports.distances(net, features(net, block)))
    assert_same_boxes(detect(path, device="cpu" if batch == 1 else "reference", **EVERY_BOX), distance_rows(path))


@pytest.mark.parametrize(("classes", "bins"), [(1, 16), (64, 16), (4, 1), (8, 1)])
def test_box_and_class_maps_of_one_width_are_told_apart(path, classes, bins):
    net = Export()
    net.save(path, exports.distances(net, features(net), classes, bins))
    assert_same_boxes(detect(path, **EVERY_BOX), distance_rows(path))


@pytest.mark.parametrize("classes", [1, 3, 7])
def test_a_head_of_anchors(path, classes):
    net = Export()
    net.save(path, exports.anchors(net, features(net), classes))
    table = run_file(path, picture() / 255)
    assert_same_boxes(detect(path, **EVERY_BOX), rows_of(table[:, :4], table[:, 4:5] * table[:, 5:]))
    assert graph_of(path).detector.defaults["nms"] == 0.45


@pytest.mark.parametrize("classes", [1, 4])
def test_yolox_gets_bgr_levels_with_the_margin_below(path, classes):
    net = Export(11)
    stem = net.conv(exports.focus(net, "images"), 8, 3, gain=2 / 255)
    net.save(path, exports.offsets(net, features(net, stem=stem), classes))
    image = picture()[:40]
    table = run_file(path, np.pad(image[..., ::-1], ((0, 24), (0, 0), (0, 0)), constant_values=114))
    cells = np.hstack([exports.cells(net, stride) for stride in exports.STRIDES]).T
    strides = np.repeat(exports.STRIDES, [96, 24])[:, None]
    boxes = np.hstack([table[:, :2] + cells, np.exp(table[:, 2:4])]) * strides
    assert_same_boxes(detect(path, image, **EVERY_BOX), rows_of(boxes, table[:, 4:5] * table[:, 5:]))


def test_a_network_that_needs_no_nms_gets_none(path):
    net = Export()
    table = exports.distances(net, features(net), bins=1, as_corners=True)
    net.save(path, exports.best_pairs(net, table, 3, count=40))
    found = detect(path)
    assert_same_boxes(found, run_file(path, picture() / 255))
    assert len(found) == 40


@pytest.mark.parametrize(("count", "agnostic"), [(300, False), (300, True), (5, False)])
def test_a_files_own_nms_gives_the_defaults_and_requests_may_change_them(path, count, agnostic):
    net = Export()
    table = exports.distances(net, features(net), as_corners=True)
    net.save(path, exports.suppressed(net, table, 3, count, threshold=0.4, overlap=0.8, agnostic=agnostic))
    found = detect(path)
    assert_same_boxes(found, run_file(path, picture() / 255), threshold=0.4)
    assert found.scores.min() > 0.4 > detect(path, threshold=0.1, **EVERY_BOX).scores.min()


def test_a_static_file_runs_at_another_size(tmp_path):
    for name, size in ("own", exports.SIZE), ("other", (64, 128)):
        net = Export(size=size)
        net.save(tmp_path / f"{name}.onnx", exports.distances(net, features(net, exports.area_attention)))
    image = picture((64, 128))
    found = detect(tmp_path / "own.onnx", image, size=(64, 128), **EVERY_BOX)
    assert_same_boxes(found, distance_rows(tmp_path / "other.onnx", image))
    with pytest.raises(darkserve.ModelError, match="multiples of 16; the nearest: 96x64 and 112x64"):
        detect(tmp_path / "own.onnx", size=(100, 64))


def test_an_image_is_letterboxed_in_the_middle_on_114(path):
    exports.write_detector(path)
    image = picture()[:41]
    rows = distance_rows(path, np.pad(image, ((11, 12), (0, 0), (0, 0)), constant_values=114))
    assert_same_boxes(detect(path, image, **EVERY_BOX), rows - [0, 11, 0, 11, 0, 0])


def test_darkserve_toml_overrides_the_input_rules(path):
    exports.write_detector(path)
    path.with_name("darkserve.toml").write_text("placement='top_left'\npadding=0\nchannel_order='bgr'\nnms=0")
    image = picture()[:41]
    assert_same_boxes(detect(path, image), distance_rows(path, np.pad(image[..., ::-1], ((0, 23), (0, 0), (0, 0)))))
    path.with_name("darkserve.toml").write_text("padding = 300")
    with pytest.raises(darkserve.ModelError, match="padding must be a level from 0 to 255"):
        detect(path)


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_an_fp16_file_is_its_rounded_weights(path, keep_io_types):
    model = onnx.load(exports.write_detector(path))
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            rounded = numpy_helper.to_array(tensor).astype("f2").astype("f4")
            tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
    onnx.save(model, path)
    rows = distance_rows(path)
    onnx.save(convert_float_to_float16(model, keep_io_types=keep_io_types), path)
    assert_same_boxes(detect(path, **EVERY_BOX), rows)


class OnePicture(quantization.CalibrationDataReader):
    def __init__(self):
        self._inputs = iter([{"images": (picture() / 255).astype("f4").transpose(2, 0, 1)[None]}])

    def get_next(self):
        return next(self._inputs, None)


@pytest.mark.parametrize("form", ["integer", "pairs", "operators"])
def test_an_8_bit_file_runs_as_floats_and_says_so(path, form, caplog):
    exact = exports.write_detector(path.with_name("exact.onnx"))
    if form == "integer":
        quantization.quantize_dynamic(exact, path, weight_type=quantization.QuantType.QUInt8)
    else:
        layout = quantization.QuantFormat.QDQ if form == "pairs" else quantization.QuantFormat.QOperator
        types = {"activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(exact, path, OnePicture(), layout, per_channel=True, **types)
    x = next(OnePicture())["images"]
    with caplog.at_level(logging.INFO, "darkserve"):
        outputs = graph_of(path).run(x)
    assert "has 8-bit weights, which are run as floats" in caplog.text
    for got, want in zip(outputs, graph_of(exact).run(x), strict=True):
        assert 0 < np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_batch_normalisation_and_leaky_relu(path):
    net = Export()
    statistics = [net.rng.uniform(0.5, 1.5, 8) for _ in range(4)]
    normalised = net.node("BatchNormalization", net.conv("images", 8, 3, 2, silu=False), *statistics, epsilon=0.1)
    net.save(path, exports.distances(net, features(net, stem=net.node("LeakyRelu", normalised, alpha=0.1))))
    assert_same_boxes(detect(path, **EVERY_BOX), distance_rows(path))


def test_weights_in_a_data_file_beside_it(path):
    def with_a_dead_filter(net, x):
        kernel = net.rng.normal(0, 0.1, (16, 16, 3, 3))
        kernel[-1] = 0
        return net.node("Conv", x, kernel, pads=[1] * 4)

    rows = distance_rows(exports.write_detector(path, with_a_dead_filter, names=None))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="best.onnx.data")
    assert_same_boxes(detect(path, **EVERY_BOX), rows)


@pytest.mark.parametrize("batch", [1, None])
def test_a_classifier(path, batch):
    net = Export(batch=batch, size=(64, 64))
    net.save(path, exports.classifier(net), names=list("abcde"), task="classify")
    image = picture((96, 64))
    best = darkserve.load(path, device="cpu").classify(image)
    scores = run_file(path, image[:, 16:80] / 255)
    assert best.labels == ["abcde"[k] for k in np.argsort(-scores)]
    np.testing.assert_allclose(best.scores, np.sort(scores)[::-1], atol=1e-5)
