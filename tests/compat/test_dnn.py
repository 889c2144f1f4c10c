"""darkserve.compat.dnn, called as the programs written for OpenCV 4 call it."""

import numpy as np
import pytest

from darkserve import ImageError, ModelError, OptionError, load
from darkserve.compat import dnn
from darkserve.compat.dnn import net as net_module
from darkserve.engines.onnx.export import export_onnx
from darkserve.formats.locate import shipped_cfgs
from tests.networks import scene, section, write_model


def read(cfg):
    return dnn.readNetFromDarknet(str(cfg), str(cfg.with_suffix(".weights")))


def blob_of(*images):
    return np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 255


def forward(net, blob, **scaling):
    net.setInput(blob, **scaling)
    return net.forward()


def logistic(x):
    return 1 / (1 + np.exp(-x))


def write_head(folder, kind, anchors, entries, **keys):
    """Whatever the image, each cell of 16 pixels gives these entries: x, y, w, h, objectness and two classes."""
    bias = np.ravel(entries)
    cfg = (
        section("net", width=16, height=16, channels=3)
        + section("convolutional", filters=bias.size, size=16, stride=16, activation="linear")
        + section(kind, anchors=",".join(map(str, np.ravel(anchors))), classes=2, num=len(anchors), **keys)
    )
    return write_model(folder, kind, cfg, [bias, np.full((bias.size, 3, 16, 16), 1e-20)])


@pytest.fixture
def cv2(monkeypatch):
    """Whatever `install` changes is put back."""
    cv2 = pytest.importorskip("cv2")
    for name in "readNet", "readNetFromDarknet", "DetectionModel":
        monkeypatch.setattr(cv2.dnn, name, getattr(cv2.dnn, name, None), raising=False)
    monkeypatch.setattr(cv2, "dnn_DetectionModel", cv2.dnn_DetectionModel)
    return cv2


@pytest.mark.parametrize(
    ("kind", "keys", "offset", "growth", "rest"),
    [
        ("yolo", {}, logistic(0.75), np.exp(0.25), logistic(0.9) * np.array([1, logistic(0.8), 0])),
        ("yolo", {"scale_x_y": 1.2}, 1.2 * logistic(0.75) - 0.1, np.exp(0.25), logistic(0.9) * np.array([1, 0.69, 0])),
        ("yolo", {"new_coords": 1, "scale_x_y": 2}, 1, 0.25, [0.9, 0.72, 0]),
        ("yolo", {"thresh": 0.1}, logistic(0.75), np.exp(0.25), logistic(0.9) * np.array([1, 0.69, logistic(-1)])),
        ("region", {"softmax": 1}, logistic(0.75), 16 * np.exp(0.25), logistic(0.9) * logistic(np.r_[99, 1.8, -1.8])),
    ],
)
def test_rows_go_by_row_column_and_anchor_with_low_scores_zeroed(tmp_path, kind, keys, offset, growth, rest):
    anchors = [(0.5, 0.25), (0.125, 0.75)]
    net = read(write_head(tmp_path, kind, anchors, [[0.75, 0.75, 0.25, 0.25, 0.9, 0.8, -1]] * 2, **keys))
    for columns, rows in (3, 2), (1, 4):
        expected = [
            [(x + offset) / columns, (y + offset) / rows, w * growth / 16 / columns, h * growth / 16 / rows, *rest]
            for y in range(rows)
            for x in range(columns)
            for w, h in anchors
        ]
        found = forward(net, np.zeros((1, 3, 16 * rows, 16 * columns), np.float32))
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_a_batch_adds_an_axis(detector_cfg):
    found = forward(read(detector_cfg), blob_of(scene(), scene({(3, 0): "blue"})))
    assert found.shape == (2, 16, 8)
    assert np.argwhere(found[..., 5:]).tolist() == [[0, 9, 0], [1, 3, 2]]


def test_a_region_has_nms_in_forward_but_not_in_a_detection_model(tmp_path, cv2):
    cfg = write_head(
        tmp_path, "region", [(1, 1), (0.9, 0.9)], [[0, 0, 0, 0, 2, 9, 0], [0, 0, 0, 0, 3, 9, 0]], softmax=1
    )
    assert np.argwhere(forward(read(cfg), np.zeros((1, 3, 16, 16)))[:, 5:]).tolist() == [[1, 0]]
    assert len(dnn.DetectionModel(read(cfg)).detect(scene())[0]) == 2


def test_set_input_copies_and_scales(detector_cfg):
    net, blob = read(detector_cfg), blob_of(scene())
    net.setInput(blob)
    expected, shifted = net.forward(), (255 * blob + np.reshape([1, 2, 0], (3, 1, 1))).astype(np.float32)
    blob[:] = 0
    np.testing.assert_array_equal(net.forward(), expected)
    np.testing.assert_allclose(forward(net, shifted, scalefactor=1 / 255, mean=(1, 2)), expected, atol=1e-5)


def test_many_sizes_need_no_files_and_keep_few_engines(detector_cfg):
    net = read(detector_cfg)
    detector_cfg.with_suffix(".weights").unlink()
    for cells in (1, 2, 3, 4, 5, 6, 1):
        assert forward(net, np.ones((1, 3, 16, 16 * cells), np.float32))[:, 5:].all(axis=1).sum() == cells
    assert len(net._runners) == 4


@pytest.mark.parametrize(
    ("name", "numbers", "names"),
    [
        ("yolov3", [200, 227, 254], ("yolo_82", "yolo_94", "yolo_106")),
        ("yolov4", [327, 353, 379], ("yolo_139", "yolo_150", "yolo_161")),
        ("yolov4-tiny", [66, 78], ("yolo_30", "yolo_37")),
    ],
)
def test_the_outputs_have_opencvs_names_and_numbers(name, numbers, names):
    net = dnn.readNetFromDarknet(shipped_cfgs()[name])
    assert net.getUnconnectedOutLayers().tolist() == numbers
    assert tuple(net.getLayerNames()[i - 1] for i in numbers) == net.getUnconnectedOutLayersNames() == names
    assert net.getLayer(net.getLayerId(names[-1])).type == "Region"
    assert net.getLayer(0).outputNameToIndex("im_info") == -1


def test_forward_gives_the_outputs_in_the_order_asked(tmp_path):
    head = section("convolutional", filters=6, size=2, stride=2) + section("yolo", anchors="1,1", classes=1)
    cfg = section("net", width=8, height=8, channels=1) + head + section("route", layers=0) + head
    net = read(write_model(tmp_path, "two", cfg, [np.full(6 + 24 + 6 + 144, 1e-20)]))
    net.setInput(np.zeros((1, 1, 8, 8), np.float32))
    assert [len(rows) for rows in net.forward(["yolo_4", "yolo_1"])] == [4, 16]
    assert (len(net.forward("yolo_1")), len(net.forward())) == (16, 4)
    assert net.getPerfProfile()[0] > 0


def test_a_classifier_gives_its_scores(classifier_cfg):
    found = forward(read(classifier_cfg), blob_of(np.full((32, 32, 3), (0, 0, 255))))
    assert found.shape == (1, 3, 1, 1)
    assert found.ravel() == pytest.approx(np.exp([0, 0, 4]) / (2 + np.exp(4)), abs=1e-5)


def test_each_way_to_name_the_files(detector_cfg):
    cfg, weights = detector_cfg, detector_cfg.with_suffix(".weights")
    text, data = cfg.read_bytes(), np.fromfile(weights, np.uint8)
    for ending, source in ("txt", cfg), ("bin", weights):
        cfg.with_suffix(f".{ending}").write_bytes(source.read_bytes())
    for net in (
        dnn.readNet(str(weights), str(cfg)),
        dnn.readNet(cfg, weights),
        dnn.readNet(config=str(cfg), model=str(weights)),
        dnn.readNet(cfg.with_suffix(".bin"), cfg.with_suffix(".txt"), "Darknet"),
        dnn.readNet("darknet", data, text),
        dnn.readNet(framework="darknet", bufferModel=data, bufferConfig=text),
        dnn.readNetFromDarknet(text, data),
        dnn.readNetFromDarknet(cfgFile=cfg, darknetModel=weights),
    ):
        assert np.argwhere(forward(net, blob_of(scene()))[:, 5:]).tolist() == [[9, 0]]


def test_misuse_names_its_cause(detector_cfg):
    net, weights = read(detector_cfg), detector_cfg.with_suffix(".weights")
    for error, words, call in [
        (OptionError, "setInput before", net.forward),
        (OptionError, r"\(N, 3, H, W\)", lambda: net.setInput(scene())),
        (OptionError, "only the outputs, yolo_1", lambda: net.forward("conv_0")),
        (OptionError, "needs its .cfg", lambda: dnn.readNet(str(weights))),
        (ModelError, "without its weights", lambda: forward(dnn.readNet(str(detector_cfg)), blob_of(scene()))),
        (ModelError, "swapped", lambda: dnn.readNetFromDarknet(weights, detector_cfg)),
        (ModelError, "not finite", lambda: forward(net, blob_of(scene()) * np.nan)),
        (ImageError, "cv2.imread", lambda: dnn.DetectionModel(net).detect(None)),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (None, ("cuda:0", "fp32")),
        (dnn.DNN_TARGET_CPU, ("cpu", "fp32")),
        (dnn.DNN_TARGET_CUDA, ("cuda:0", "fp32")),
        (dnn.DNN_TARGET_CUDA_FP16, ("cuda:0", "fp16")),
    ],
)
def test_the_target_chooses_the_device(target, expected, monkeypatch, caplog):
    monkeypatch.setattr(net_module, "choose_device", lambda _: "cuda:0")
    assert net_module._device_and_precision(target) == expected
    monkeypatch.setattr(net_module, "choose_device", lambda _: "cpu")
    assert net_module._device_and_precision(target) == ("cpu", "fp32")
    assert ("no GPU can be used" in caplog.text) == bool(target)


@pytest.mark.gpu
def test_a_change_of_target_moves_the_network(detector_cfg):
    net, found = read(detector_cfg), {}
    for target in dnn.DNN_TARGET_CPU, dnn.DNN_TARGET_CUDA, dnn.DNN_TARGET_CUDA_FP16:
        net.setPreferableTarget(target)
        rows = forward(net, blob_of(scene()))
        (runner,) = net._runners.values()
        found[runner.engine.device, runner.engine.precision] = rows
    np.testing.assert_allclose(found["cuda:0", "fp32"], found["cpu", "fp32"], atol=2e-3)
    np.testing.assert_allclose(found["cuda:0", "fp16"], found["cpu", "fp32"], atol=3e-2)


def test_a_detection_model_gives_whole_pixels(detector_cfg, cv2):
    model = dnn.DetectionModel(str(detector_cfg), str(detector_cfg.with_suffix(".weights")))
    model.setInputParams(scale=1 / 255, size=(64, 64), swapRB=True)
    frame = scene({(1, 2): "red", (3, 0): "blue"}, (128, 64))[..., ::-1].copy()
    class_ids, scores, boxes = model.detect(frame)
    assert (class_ids.tolist(), boxes.tolist()) == ([2, 0], [[96, 0, 32, 16], [32, 32, 32, 16]])
    assert (class_ids.dtype, scores.dtype, boxes.dtype) == (np.int32, np.float32, np.int32)
    assert scores == pytest.approx(0.96435, abs=1e-4)
    assert model.detect(frame, nmsThreshold=0.4)[0].tolist() == [0, 2]
    assert model.detect(frame, 0.99, 0.4) == ((), (), ())
    assert model.setInputSize(128, 64).setInputScale((1 / 255, 0, 0)).detect(frame)[2].tolist() == [
        [32, 32, 16, 16],
        [48, 32, 16, 16],
    ]


def test_nms_across_classes_and_boxes_past_the_edge(tmp_path, cv2):
    cfg = write_head(tmp_path, "yolo", [(20, 8), (14, 8)], [[0, 0, 0, 0, 2, 9, -9], [0, 0, 0, 0, 3, -9, 9]])
    model = dnn.DetectionModel(read(cfg))
    assert model.detect(scene(), 0.5, 0.4)[2].tolist() == [[0, 16, 64, 32], [4, 16, 56, 32]]
    assert model.setNmsAcrossClasses(True).detect(scene(), 0.5, 0.4)[0].tolist() == [1]


def test_install_serves_darknet_files_and_leaves_the_rest_to_opencv(detector_cfg, classifier_cfg, tmp_path, cv2):
    theirs = cv2.dnn.DetectionModel
    dnn.install()
    dnn.install()
    files = str(detector_cfg), str(detector_cfg.with_suffix(".weights"))
    for net in cv2.dnn.readNet(*files), cv2.dnn.readNetFromDarknet(*files):
        net.setPreferableBackend(cv2.dnn.DNN_BACKEND_OPENCV)
        net.setPreferableTarget(cv2.dnn.DNN_TARGET_CPU)
        assert np.argwhere(forward(net, dnn.blobFromImage(scene(), 1 / 255))[:, 5:]).tolist() == [[9, 0]]
        assert cv2.dnn_DetectionModel(net).setInputScale(1 / 255).detect(scene())[0].tolist() == [0]
    onnx = tmp_path / "hues.onnx"
    onnx.write_bytes(export_onnx(load(classifier_cfg)._runner.graph).SerializeToString())
    assert isinstance(cv2.dnn.readNet(str(onnx)), cv2.dnn.Net)
    assert type(cv2.dnn.DetectionModel(str(onnx))) is type(cv2.dnn_DetectionModel(cv2.dnn.readNet(str(onnx)))) is theirs


def test_a_umat_gives_what_its_array_does(cv2, detector_cfg):
    net = read(detector_cfg)
    model = dnn.DetectionModel(net).setInputScale(1 / 255)
    frame = np.array(scene())
    expected = model.detect(frame, 0.1)
    assert len(expected[0])
    np.testing.assert_equal(model.detect(cv2.UMat(frame), 0.1), expected)
    np.testing.assert_equal(model.predict(cv2.UMat(frame)), model.predict(frame))
    blob = cv2.dnn.blobFromImage(frame, 1 / 255, (64, 64))
    np.testing.assert_array_equal(forward(net, cv2.UMat(blob)), forward(net, blob))
    with pytest.raises(ImageError, match="empty"):
        model.detect(cv2.UMat())
