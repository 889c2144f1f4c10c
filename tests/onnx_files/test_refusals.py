"""A file that cannot be run gets its cause and its cure, and a hostile one does no harm."""

import numpy as np
import onnx
import pytest

import darkserve
from tests.cli.running import darkserve as command
from tests.onnx_files import exports
from tests.onnx_files.exports import Export, distances, features


@pytest.fixture
def path(tmp_path):
    return tmp_path / "best.onnx"


def refusal(path):
    with pytest.raises(darkserve.ModelError) as error:
        darkserve.load(path, device="reference")
    assert path.name in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(("task", "cause"), [("segment", "masks"), ("pose", "keypoints"), ("obb", "turned boxes")])
def test_another_task_is_named(path, task, cause):
    assert f"it gives {cause}" in refusal(exports.write_detector(path, task=task))


@pytest.mark.parametrize(("extra", "cause"), [(32, "masks"), (51, "keypoints"), (1, "turned boxes")])
def test_with_no_metadata_the_boxes_alone_are_never_given(path, extra, cause):
    net = Export()
    assert cause in refusal(net.save(path, distances(net, features(net), extra=extra)))


def test_a_second_output_of_masks_is_never_dropped(path):
    net = Export()
    maps = features(net)
    net.save(path, distances(net, maps), net.conv(net.upsample(maps[0]), 32))
    assert "does not decode its boxes as any YOLO" in refusal(path)
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    assert "it gives masks" in refusal(path)


@pytest.mark.parametrize("ending", ["table", "pairs", "nms"])
def test_a_file_that_decodes_in_another_way_fails_the_proof(path, ending):
    net = Export()
    table = distances(net, features(net), as_corners=True, centre=0.4)
    if ending != "table":
        table = (
            exports.best_pairs(net, table, 3, 99)
            if ending == "pairs"
            else exports.suppressed(net, table, 3, 99, 0.3, 0.7)
        )
    assert "darkserve's boxes would differ from its own" in refusal(net.save(path, table))


def test_other_scores_fail_the_proof(path):
    net = Export()
    table = net.node("Mul", distances(net, features(net)), np.reshape([1, 1, 1, 1, 1, 0.99, 1], (7, 1)))
    assert "darkserve's boxes would differ from its own" in refusal(net.save(path, table))


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        (lambda net, x: net.node("Celu", x), "the operator 'Celu'"),
        (lambda net, x: net.node("Fancy", x, domain="my.own"), "the operator 'my.own.Fancy'"),
        (lambda net, x: net.node("Resize", x, np.zeros(0), [1.0] * 4, mode="linear"), "the operator 'Resize'"),
        (lambda net, x: net.node("LeakyRelu", x, alpha=0.3), "the operator 'LeakyRelu'"),
        (lambda net, x: net.slice(x, -1, -99, axis=3, step=-1), "the operator"),
        (lambda net, x: net.node("LayerNormalization", x, np.ones(6)), "a transformer"),
    ],
)
def test_an_operator_that_darkserve_lacks_is_named(path, block, cause):
    assert cause in refusal(exports.write_detector(path, block))


def test_an_operator_of_the_tail_is_named(path):
    net = Export()
    table = net.node("EfficientNMS_TRT", distances(net, features(net)), domain="TRT")
    assert "'TRT.EfficientNMS_TRT'" in refusal(net.save(path, table))


@pytest.mark.parametrize("op", ["Div", "Sub"])
def test_a_file_that_prepares_its_own_image_is_not_given_a_prepared_one(path, op):
    net = Export()
    stem = net.conv(net.node(op, "images", 255.0), 8, 3, 2)
    assert "pre-processing" in refusal(net.save(path, distances(net, features(net, stem=stem))))


def test_a_classifier_that_may_need_normalised_images(path):
    net = Export()
    assert "how its images are normalised" in refusal(net.save(path, exports.classifier(net, softmax=False)))


def test_darkserves_own_export(path, detector_cfg):
    command("export", detector_cfg, "-o", path)
    assert "`darkserve export` wrote it" in refusal(path)


@pytest.mark.parametrize(
    ("name", "start", "cause"),
    [
        ("best.pt", b"PK\3\4", "format=onnx"),
        ("best.engine", b"ftrt\0\0", "built for TensorRT"),
        ("best.onnx", b"PK\3\4", "PyTorch checkpoint"),
        ("best.onnx", b"version https://git-lfs", "git lfs pull"),
        ("best.onnx", b"", "cut short"),
    ],
)
def test_what_is_given_in_an_onnx_files_place(tmp_path, name, start, cause):
    (tmp_path / name).write_bytes(start)
    assert cause in refusal(tmp_path / name)
    with pytest.raises(darkserve.ModelError, match=cause):
        darkserve.load(tmp_path)


def test_a_file_that_is_cut_or_ends_in_zeros(path):
    data = exports.write_detector(path).read_bytes()
    for length in [*range(1, len(data) - 120, 997), len(data) - 1]:
        for cut in data[:length], data[:length].ljust(len(data), b"\0"):
            path.write_bytes(cut)
            if length < len(data) - 1 or len(cut) < len(data):
                assert "cut short" in refusal(path)


def test_a_data_file_whose_tail_is_still_zeros(path):
    onnx.save(onnx.load(exports.write_detector(path)), path, save_as_external_data=True, location="data")
    whole = path.with_name("data").read_bytes()
    for written in 0, len(whole) // 2, len(whole) - 2000:
        path.with_name("data").write_bytes(whole[:written].ljust(len(whole), b"\0"))
        assert "only partly written" in refusal(path)


def test_weights_that_are_not_finite(path):
    def block(net, x):
        return net.node("Conv", x, np.full((16, 16, 1, 1), np.nan))

    assert "holds NaN" in refusal(exports.write_detector(path, block))


@pytest.mark.parametrize("location", ["../secret", "{outside}", "link"])
def test_no_file_outside_its_folder_is_read(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    path = exports.write_detector(folder / "best.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data")
    outside = (folder / "data").rename(tmp_path / "secret")
    assert "Copy that file to the same folder" in refusal(path)
    (folder / "link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location.format(outside=outside)
    path.write_bytes(model.SerializeToString())
    assert "outside its folder" in refusal(path)


def test_metadata_is_never_run(path, caplog):
    witness = path.with_name("ran")
    for names in f"{{0: open({str(witness)!r}, 'w').name}}", "[" * 100_000, "-" * 100_000 + "1", "{1: 'a'}":
        caplog.clear()
        assert darkserve.load(exports.write_detector(path, names=names), device="reference").labels == ["0", "1", "2"]
        assert "names are no list of labels" in caplog.text
    assert not witness.exists()


@pytest.mark.parametrize(
    "huge",
    [
        lambda net: net.node("ConstantOfShape", [1 << 20, 1 << 20]),
        lambda net: net.node("Expand", 1.0, [1 << 40]),
        lambda net: net.node("Range", 0.0, 1e12, 1.0),
        lambda net: net.node("Tile", [1.0], [1 << 40]),
        lambda net: net.node("Add", np.ones((50_000, 1)), np.ones(50_000)),
        lambda net: net.node("Pad", [1.0], [0, 1 << 40]),
        lambda net: net.node("Gather", np.ones((1, 50_000)), np.zeros(50_000, int)),
    ],
)
def test_a_small_file_cannot_ask_for_much_memory(path, huge):
    net = Export()
    table = net.node("Add", distances(net, features(net)), huge(net))
    assert "more memory or time" in refusal(net.save(path, table))


def test_shapes_past_the_limits(path):
    net = Export(size=(1 << 20, 64))
    assert "too large" in refusal(net.save(path, net.conv("images", 8)))
    net = Export(batch=1 << 30)
    assert "too large" in refusal(net.save(path, distances(net, features(net))))
    assert "too large" in refusal(
        exports.write_detector(path, lambda net, x: net.upsample(net.upsample(x, 1000), 1000))
    )


def test_any_change_to_the_graph_gives_a_model_or_a_clear_error(path):
    original = onnx.load(exports.write_detector(path))
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(150):
        model = onnx.ModelProto.FromString(original.SerializeToString())
        node, other = (model.graph.node[k] for k in rng.integers(len(model.graph.node), size=2))
        match rng.integers(4):
            case 0:
                node.op_type = other.op_type
            case 1:
                node.input[rng.integers(len(node.input))] = other.input[rng.integers(len(other.input))]
            case 2:
                node.input.pop()
            case 3:
                del node.attribute[:]
                node.attribute.extend(other.attribute)
        onnx.save(model, path)
        try:
            darkserve.load(path, device="reference").detect(exports.picture())
            outcomes.add("runs")
        except darkserve.ModelError:
            outcomes.add("refused")
    assert outcomes == {"runs", "refused"}
