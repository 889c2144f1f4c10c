"""The public interface, on real files and on both host engines."""

import gc
import hashlib
import io
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import darkserve
from darkserve.formats import catalogue
from darkserve.formats.darknet.network import read_network
from darkserve.formats.darknet.seeded import seeded_weights
from darkserve.formats.loader import open_runner, runner_of_graph
from darkserve.options import DetectOptions
from darkserve.runtime.local import LocalModel
from darkserve.runtime.request import Request
from tests.networks import detector_arrays, encoded, scene, section, write_detector, write_model, write_weights

SCORE = (1 / (1 + np.exp(-4))) ** 2


@pytest.fixture(params=["cpu", "reference"])
def device(request):
    return request.param


@pytest.fixture
def model(detector_cfg, device):
    with darkserve.load(detector_cfg, device=device) as loaded:
        yield loaded


def test_a_model_describes_itself(model, detector_cfg, device):
    assert (model.name, model.labels, model.input_size) == ("colours", ["red", "green", "blue"], (64, 64))
    assert (model.task, model.device, model.precision) == ("detect", device, "fp32")
    assert model.version == hashlib.sha256(detector_cfg.with_suffix(".weights").read_bytes()).hexdigest()[:12]


def test_every_form_of_image_gives_the_cell(model, tmp_path):
    path = tmp_path / "é 1.png"
    path.write_bytes(encoded(scene()))
    for image in scene(), np.asfortranarray(scene()), Image.fromarray(scene()), path, str(path), path.read_bytes():
        found = model.detect(image)
        assert (found.labels, found.class_ids.tolist(), found.truncated) == (["red"], [0], False)
        assert found.boxes.dtype == found.scores.dtype == np.float32
        np.testing.assert_allclose(found.boxes, [[16, 32, 32, 48]], atol=1e-4)
        np.testing.assert_allclose(found.scores, [SCORE], atol=1e-5)


def test_the_reply_is_plain_json(model, device):
    assert json.loads(json.dumps(model.detect(scene(size=(128, 64))).to_dict())) == {
        "model": "colours",
        "model_version": model.version,
        "device": device,
        "precision": "fp32",
        "width": 128,
        "height": 64,
        "truncated": False,
        "detections": [
            {
                "label": "red",
                "class_id": 0,
                "confidence": pytest.approx(SCORE, abs=0.01),
                "box": {"x1": 32, "y1": 32, "x2": 64, "y2": 48},
            }
        ],
    }


def test_nothing_found_keeps_the_shapes(model):
    found = model.detect(scene({}))
    assert (found.boxes.shape, found.scores.shape, found.labels, len(found)) == ((0, 4), (0,), [], 0)


def test_options_reach_the_engine(model):
    image = scene({(0, 0): (255, 200, 0), (3, 3): (0, 0, 160)})
    assert model.detect(image).labels == ["red", "green", "blue"]
    assert model.detect(image, threshold=0.8).labels == ["red", "green"]
    assert model.detect(image, agnostic=True).labels == ["red", "blue"]
    assert model.detect(image, agnostic=True, classes="green,2").labels == ["green", "blue"]
    assert model.detect(image, classes=[]).labels == []
    assert [model.detect(image, max_detections=count).truncated for count in (2, 3)] == [True, False]
    with pytest.raises(darkserve.OptionError, match="threshold"):
        model.detect(image, thresh=0.5)


def test_letterbox_follows_the_cfg_unless_told(tmp_path, device):
    model = darkserve.load(write_detector(tmp_path, letter_box=1), device=device)
    image = scene({(1, 0): "red"}, size=(64, 32), grid=(4, 2))
    np.testing.assert_allclose(model.detect(image, threshold=0.9).boxes, [[16, 0, 32, 16]], atol=1e-4)
    stretched = model.detect(image, threshold=0.9, letterbox=False)
    np.testing.assert_allclose(stretched.boxes, [[16, 0, 32, 8], [16, 8, 32, 16]], atol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("growth", "width"), [(np.log(8), 2), (200, 1e6)])
def test_boxes_are_clipped_but_darknets_are_not(model, tmp_path, growth, width):
    bias, kernel = detector_arrays()
    bias[2] = growth
    model.load_weights(write_weights(tmp_path / "wide.weights", bias, kernel))
    found = model.detect(scene())
    np.testing.assert_allclose(found.boxes, [[0, 32, 64, 48]], atol=1e-4)
    np.testing.assert_allclose(found.relative_boxes, [[0.375, 0.625, width, 0.25]], rtol=1e-5)


def test_dont_show_classes_are_left_out(tmp_path):
    model = darkserve.load(write_detector(tmp_path, labels=["red", "dont_show green", "blue"]), device="reference")
    assert model.detect(scene({(0, 0): "white"})).labels == ["red", "blue"]
    assert model.detect(scene({(0, 0): "white"}), classes=[1, 2]).labels == ["blue"]


def test_a_batch_is_the_same_as_one_by_one(model):
    images = [scene({(k % 4, k % 3): "green"}, size=(60 + 7 * k, 200 - 3 * k)) for k in range(35)]
    alone = [model.detect(image).to_dict() for image in images]
    assert all(reply["detections"] for reply in alone)
    assert [found.to_dict() for found in model.detect_batch(iter(images))] == alone
    assert model.detect_batch([]) == []
    for one_image in "dog.jpg", scene(), Image.fromarray(scene()):
        with pytest.raises(darkserve.ImageError, match="list of images"):
            model.detect_batch(one_image)


def test_each_image_of_a_batch_has_its_own_options(detector_cfg, device):
    runner, image = open_runner(detector_cfg, device=device), scene({(0, 0): "white"})
    requests = [Request(image, DetectOptions(**o)) for o in ({"classes": "blue"}, {"tile": 32}, {"threshold": 1})]
    results = LocalModel(runner).run(requests)
    assert [sorted(set(found.labels)) for found in results] == [["blue"], ["blue", "green", "red"], []]


def test_size_runs_the_same_weights_on_another_input(detector_cfg, device):
    model = darkserve.load(detector_cfg, device=device, size=(96, 32))
    model.load_weights(detector_cfg.with_suffix(".weights"))
    found = model.detect(scene({(5, 1): "blue"}, size=(96, 32), grid=(6, 2)))
    assert model.input_size == (96, 32)
    np.testing.assert_allclose(found.boxes, [[80, 16, 96, 32]], atol=1e-4)


def test_the_toml_gives_defaults_and_arguments_win(detector_cfg):
    toml = detector_cfg.with_name("darkserve.toml")
    toml.write_text('classes = ["green"]\nprecision = "fp16"\nsize = "32x32"\n')
    model, image = darkserve.load(detector_cfg, device="reference"), scene({(0, 0): "white"}, grid=(2, 2))
    assert (model.precision, model.input_size, model.detect(image).labels) == ("fp16", (32, 32), ["green"])
    assert model.detect(image, classes=[0]).labels == ["red"]
    model = darkserve.load(detector_cfg, device="reference", precision="fp32", size=(64, 64))
    assert (model.precision, model.input_size) == ("fp32", (64, 64))
    for line in "threshold = 25", 'classes = "dog"':
        toml.write_text(line)
        with pytest.raises(darkserve.ModelError, match=r"darkserve\.toml: "):
            darkserve.load(detector_cfg, device="reference")


def test_forward_gives_what_enters_the_head(model):
    x = np.zeros((2, 3, 64, 64))
    x[1, 2] = 1
    (output,) = model.forward(x)
    assert (output.shape, output.dtype) == ((2, 8, 4, 4), np.float32)
    np.testing.assert_allclose(output[:, 4:, 0, 0], [[-4, -4, -4, -4], [4, -4, -4, 4]], atol=1e-5)
    for wrong in x[0], x[:0], x[..., :32], x.astype(np.uint8):
        with pytest.raises(darkserve.OptionError, match=r"\(N, 3, 64, 64\)"):
            model.forward(wrong)


def test_a_classifier_sees_the_middle(classifier_cfg, device):
    model = darkserve.load(classifier_cfg, device=device)
    image = scene({(0, 0): "red", (1, 0): (0, 51, 255), (2, 0): "red"}, size=(96, 32), grid=(3, 1))
    best, terms = model.classify(image, top=2), np.exp([4, 0.8, 0])
    assert (model.task, best.labels, best.class_ids.tolist()) == ("classify", ["blue", "green"], [2, 1])
    np.testing.assert_allclose(best.scores, terms[:2] / terms.sum(), atol=1e-5)
    assert [row["label"] for row in model.classify(image).to_dict()["classes"]] == ["blue", "green", "red"]
    with pytest.raises(darkserve.OptionError, match="top"):
        model.classify(image, top=0)


def test_the_wrong_task_is_named(model, classifier_cfg, tmp_path, device):
    with pytest.raises(darkserve.WrongTaskError, match="Use detect"):
        model.classify(scene())
    with pytest.raises(darkserve.WrongTaskError, match="Use classify"):
        darkserve.load(classifier_cfg, device=device).detect(scene())
    cfg = section("net", width=8, height=8, channels=3) + section("maxpool", stride=2)
    with pytest.raises(darkserve.WrongTaskError, match="forward"):
        darkserve.load(write_model(tmp_path / "pool", "pool", cfg, []), device=device).classify(scene())


def write_tree_model(folder, head, bias):
    """Every output is its bias. Among siblings: animal 0.9, plant 0.1; dog 0.8, cat 0.2."""
    folder.mkdir()
    (folder / "a.tree").write_text("n0 -1\nn1 -1\nn2 0\nn3 0\n")
    bias = [*bias, *np.log([0.9, 0.1, 0.8, 0.2])]
    cfg = section("net", width=1, height=1, channels=3) + section("conv", filters=len(bias), activation="linear") + head
    return write_model(folder, "a", cfg, [bias, np.zeros(3 * len(bias))], ["animal", "plant", "dog", "cat"])


def test_a_tree_classifier_ranks_path_probabilities(tmp_path, device):
    cfg = write_tree_model(tmp_path / "tree", section("softmax", tree="a.tree"), [])
    best = darkserve.load(cfg, device=device).classify(scene())
    assert best.paths == [["animal"], ["animal", "dog"], ["animal", "cat"], ["plant"]]
    np.testing.assert_allclose(best.scores, [0.9, 0.72, 0.18, 0.1], atol=1e-6)


def test_a_tree_detector_descends_or_follows_a_map(tmp_path, device):
    head = section("region", classes=4, num=1, anchors="1,1", softmax=1, tree="a.tree")
    cfg = write_tree_model(tmp_path / "tree", head, [0, 0, 0, 0, 0])
    model = darkserve.load(cfg, device=device)
    (row,) = model.detect(scene(), classes="animal").to_dict()["detections"]
    assert (row["path"], row["confidence"]) == (["animal", "dog"], 0.5)
    assert model.detect(scene(), hier_thresh=0.7).labels == ["animal"]
    assert model.detect(scene(), classes="plant").labels == []

    (tmp_path / "a.map").write_text("3\n2\n")
    model = darkserve.load(cfg, device=device, class_map=tmp_path / "a.map")
    model.load_weights(cfg.with_suffix(".weights"))
    found = model.detect(scene(), threshold=0.01)
    assert (model.labels, found.class_ids.tolist()) == (["cat", "dog"], [1, 0])
    assert found.paths == [["animal", "dog"], ["animal", "cat"]]
    np.testing.assert_allclose(found.scores, [0.36, 0.09], atol=1e-6)


def test_new_weights_change_the_answer_and_bad_ones_change_nothing(model, detector_cfg, tmp_path):
    before, swapped = model.version, write_weights(tmp_path / "b.weights", *detector_arrays(order=(1, 0, 2)))
    model.load_weights(swapped)
    assert model.detect(scene()).labels == ["green"]
    assert (after := model.version) != before
    for bad in write_weights(tmp_path / "short.weights", np.zeros(9)), tmp_path / "missing.weights":
        with pytest.raises(darkserve.ModelError):
            model.load_weights(bad)
    detector_cfg.write_text(detector_cfg.read_text().replace("linear", "relu"))
    with pytest.raises(darkserve.ModelError, match="has changed"):
        model.load_weights(detector_cfg.with_suffix(".weights"))
    assert (model.detect(scene()).labels, model.version) == (["green"], after)


def test_under_threads_each_answer_is_wholly_of_the_version_that_it_names(model, detector_cfg, tmp_path):
    files = (
        detector_cfg.with_suffix(".weights"),
        write_weights(tmp_path / "b.weights", *detector_arrays(order=(1, 0, 2))),
    )
    label_of, stop = {model.version: "red"}, threading.Event()
    model.load_weights(files[1])
    label_of[model.version] = "green"

    def keep_detecting():
        answers = []
        while not stop.is_set():
            answers += model.detect_batch([scene()] * 8)
        return answers

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(keep_detecting) for _ in range(3)]
        try:
            for k in range(20):
                model.load_weights(files[k % 2])
        finally:
            stop.set()
    answers = {(found.model_version, *found.labels) for worker in workers for found in worker.result()}
    assert answers == set(label_of.items())


def test_closing_frees_the_weights_and_later_calls_say_so(model, detector_cfg):
    weights = weakref.ref(model._runner.graph.nodes[1].op.weights)
    model.close()
    gc.collect()
    assert weights() is None
    assert "64x64" in repr(model)
    for call in lambda: model.detect(scene()), lambda: model.load_weights(detector_cfg.with_suffix(".weights")):
        with pytest.raises(darkserve.DarkserveError, match="closed"):
            call()


def test_a_catalogue_name_is_pulled_but_a_cfg_of_ones_own_is_not(detector_cfg, tmp_path, monkeypatch):
    def pull(name):
        seeded_weights(darkserve.formats.locate.shipped_cfgs()[name]).write(tmp_path / "pulled.weights")
        return tmp_path / "pulled.weights"

    monkeypatch.setattr(catalogue, "pull", pull)
    assert darkserve.load("yolov4-tiny", device="reference").labels[16] == "dog"
    detector_cfg.with_suffix(".weights").unlink()
    with pytest.raises(darkserve.ModelError, match="No weights"):
        darkserve.load(detector_cfg.rename(detector_cfg.with_name("yolov4-tiny.cfg")), device="reference")


def test_a_graph_in_memory_is_a_model(detector_cfg, device):
    graph = read_network(detector_cfg, detector_cfg.with_suffix(".weights")).graph
    assert darkserve.Model(runner_of_graph(graph, "memory", device=device)).detect(scene()).labels == ["0"]


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_closing_frees_the_weights_without_the_garbage_collector(detector_cfg, device):
    gc.disable()
    try:
        with darkserve.load(detector_cfg, device=device) as model:
            weights = weakref.ref(model._runner.graph.nodes[1].op.weights)
            model.detect(scene())
        assert weights() is None
    finally:
        gc.enable()


class Tensor:
    """An array of another library, known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_files_bgr_arrays_and_dlpack_arrays_give_the_same_boxes(model):
    want, bgr = model.detect(scene()), np.ascontiguousarray(scene()[..., ::-1])
    bgra = np.dstack([bgr, np.full(bgr.shape[:2], 255, np.uint8)])
    assert model.detect(bgr).labels != want.labels
    for found in (
        model.detect(io.BytesIO(encoded(scene()))),
        model.detect(Tensor(scene())),
        *model.detect_batch([bgr, bgra, Tensor(bgr), encoded(scene())], bgr=True),
    ):
        assert found.labels == want.labels
        np.testing.assert_array_equal(found.boxes, want.boxes)
    with pytest.raises(darkserve.ImageError, match='"rb"'):
        model.detect(io.StringIO("text"))
    with pytest.raises(darkserve.ImageError, match="For one image"):
        model.detect_batch(io.BytesIO(encoded(scene())))


def test_a_classifiers_batch_is_the_same_as_one_by_one(classifier_cfg):
    images = [np.full((40, 40, 3), colour, np.uint8) for colour in ((255, 0, 0), (0, 0, 255))]
    with darkserve.load(classifier_cfg, device="cpu") as model:
        labels = [best.labels for best in model.classify_batch(images, top=1)]
        assert labels == [model.classify(image, top=1).labels for image in images]
        assert labels[0] != labels[1] == model.classify(images[0], top=1, bgr=True).labels


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_an_array_on_the_gpu_gives_the_same_boxes(detector_cfg, device):
    import cupy

    bgr = np.ascontiguousarray(scene()[..., ::-1])
    bgra = np.dstack([bgr, np.full(bgr.shape[:2], 255, np.uint8)])
    with darkserve.load(detector_cfg, device=device) as model:
        want = model.detect(scene())
        for found in (
            model.detect(cupy.asarray(scene())),
            *model.detect_batch(map(cupy.asarray, (bgr, bgra)), bgr=True),
        ):
            assert found.labels == want.labels != []
            np.testing.assert_allclose(found.boxes, want.boxes, atol=1e-3)
