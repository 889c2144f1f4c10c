"""Broken files are refused with the place and the cure."""

import contextlib
import re
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from darkserve.errors import DarkserveError, ModelError, OptionError
from darkserve.formats.darknet.cfg import parse_cfg
from darkserve.formats.darknet.network import build_network, read_network
from darkserve.formats.darknet.sections import SECTIONS
from darkserve.formats.darknet.seeded import seeded_network
from darkserve.formats.darknet.side_files import read_class_map, read_names, read_tree
from darkserve.formats.locate import shipped_cfgs
from tests.darknet.samples import DETECTOR, cfg_text, layout, normal, save


@contextlib.contextmanager
def refused(*parts):
    with pytest.raises(ModelError) as caught:
        yield
    for part in parts:
        assert str(part) in str(caught.value)


@pytest.fixture
def files(tmp_path):
    return save(tmp_path)


@pytest.mark.parametrize("which", [0, 1], ids=["cfg", "weights"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n\n\n<!DOCTYPE html>\n<html lang='en'>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 24251276\n", "git lfs pull"),
        (b"PK\x03\x04\x00\x00" + bytes(40), "zip archive"),
        (DETECTOR.encode("utf-16"), "UTF-16"),
    ],
    ids=["html", "lfs", "zip", "utf-16"],
)
def test_something_else_saved_under_the_name(files, which, content, cause):
    files[which].write_bytes(content)
    with refused(files[which], cause):
        read_network(*files)


def test_swapped_files(files):
    cfg, weights = files
    with refused(weights, "swapped"):
        read_network(weights, cfg)
    with refused(cfg, "swapped"):
        read_network(cfg, cfg)


def test_missing_files(files, tmp_path):
    with refused("gone.weights does not exist"):
        read_network(files[0], tmp_path / "gone.weights")
    with refused("is not a file"):
        read_network(files[0], tmp_path)


@pytest.mark.parametrize("classes", [1, 80])
def test_weights_for_another_class_count(files, tmp_path, classes):
    text = DETECTOR.replace("classes=2", f"classes={classes}").replace("filters=14", f"filters={2 * (5 + classes)}")
    _, other = save(tmp_path, text.replace("filters=7", f"filters={5 + classes}"), "other")
    with refused(
        other, f"has {other.stat().st_size} bytes", f"needs {files[1].stat().st_size}", f"fit classes={classes},"
    ):
        read_network(files[0], other)


def put(data, index, value):
    return data[: 20 + 4 * index] + struct.pack("<f", value) + data[24 + 4 * index :]


@pytest.mark.parametrize(
    ("damage", "parts"),
    [
        (lambda data: data[: 20 + 4 * (16 + 108)], ["after layer 0", "backbone"]),
        (lambda data: data[:-3], ["cut short"]),
        (lambda data: data + bytes(4), ["another cfg"]),
        (lambda data: b"", ["only 0 bytes"]),
        (lambda data: b"\x89PNG" + data[4:], ["not hold Darknet weights"]),
        (lambda data: put(data, 130, np.nan), ["bias of layer 2", "NaN", "earlier checkpoint"]),
        (lambda data: put(data, 20, np.inf), ["kernel of layer 0", "infinity"]),
        (lambda data: put(data, 12, -1), ["layer 0", "negative variance"]),
        (lambda data: put(put(data, 4, 1e30), 16, 1e30), ["layer 0", "infinity"]),
    ],
)
def test_damaged_weights(files, damage, parts):
    cfg, weights = files
    weights.write_bytes(damage(weights.read_bytes()))
    with refused(weights, *parts):
        read_network(cfg, weights)


def test_a_connected_layer_cannot_change_size(tmp_path):
    with refused("one input size"):
        read_network(*save(tmp_path, cfg_text("[connected] output=2")), size=(16, 16))


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ("classes=2", "classes=3", ["line 24 (layer 3, [yolo])", "Set filters=16 on line 19"]),
        ("[maxpool]", "[maxpol]", ["line 14", "Did you mean maxpool?"]),
        ("[maxpool]", "[maxpool", ["line 14", "expected a [section]"]),
        ("=leaky", "=leakey", ["line 12", "Did you mean leaky?"]),
        ("=leaky", "=sign", ["line 12", "unknown activation"]),
        ("layers=1", "layers=4", ["line 30", "4 in layers is out of range", "0 to 3"]),
        ("from=0", "from=-8", ["line 39", "-8 in from is out of range"]),
        ("mask=1,2", "mask=1,3", ["line 26", "3 in mask is out of range", "0 to 2"]),
        ("layers=1", "", ["layer 4", "layers is missing"]),
        ("width=32", "", ["line 1", "width is missing"]),
        ("width=32", "WIDTH=32", ["line 2", "write width, not WIDTH"]),
        ("filters=4", "filters=many", ["line 8", "filters must be from 1", "'many'"]),
        ("[net]", "", ["line 2", "starts with [net]"]),
        (DETECTOR, "", ["is empty"]),
        (DETECTOR, "[net]\nwidth=32", ["no layers"]),
        (DETECTOR, DETECTOR * 2, ["line 53", "two cfgs"]),
        ("width=32", "width=30", ["layer 6, [route]", "differ in size", "multiples of 4", "28x32 and 32x32"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faulty_cfg(tmp_path, old, new, parts):
    (tmp_path / "a.cfg").write_text(DETECTOR.replace(old, new))
    with refused(tmp_path / "a.cfg", *parts):
        read_network(tmp_path / "a.cfg", None)


def test_a_misspelt_key_is_named_even_if_a_later_layer_is_refused(caplog):
    with refused("needs 6 channels"):
        layout("[conv] fliters=6 [yolo] classes=1")
    assert "Did you mean filters?" in caplog.text


@pytest.mark.parametrize("name", ["yolov3", "yolov4-tiny"])
@pytest.mark.parametrize("width", [400, 412])
def test_a_size_that_does_not_suit_gets_the_nearest_that_do(name, width):
    with refused(f"{width}x416", "384x416 and 416x416"):
        build_network(parse_cfg(shipped_cfgs()[name].read_text().replace("width=416", f"width={width}")), None)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        *((f"[{name}]", f"[{name}]): recurrent layers") for name in ("rnn", "gru", "lstm", "crnn", "conv_lstm")),
        ("[implicit_add]", "Darknet does not read it either"),
        ("[conv] coordconv=1", "coordconv is not supported"),
        ("[maxpool] maxpool_zero_nonmax=1", "maxpool_zero_nonmax is not supported"),
        ("[conv] numload=1", "numload is not supported"),
        ("[conv] dontload=1", "weights random"),
        ("[conv] size=3 dilation=2", "dilation needs"),
        ("[conv] groups=2 filters=2", "must divide the 3 channels"),
        ("[conv] [conv] share_index=0", "cannot share"),
        ("[conv] size=9", "too small"),
        ("[local] size=5 pad=1", "pad counts pixels"),
        ("[maxpool] size=2 padding=4", "outside the map"),
        ("[upsample] stride=-3", "does not divide"),
        ("[reorg] stride=2", "multiple of 4 channels"),
        ("[crop] crop_width=9", "cannot be cut"),
        ("[empty] [route] layers=0 groups=2", "does not divide 3 channels"),
        ("[empty] [route] layers=0 group_id=1", "group_id must be from 0 to 0"),
        ("[empty] [maxpool] stride_x=2 [shortcut] from=0", "cannot be added"),
        ("[empty] [shortcut] from=0 weights_type=per_chanel", "Did you mean per_channel?"),
        ("[empty] [scale_channels] from=0", "must give 1x1x3"),
        ("[softmax] temperature=0", "above 0"),
        ("[softmax] tree=data/9k.tree", "'data/9k.tree' is not found"),
        ("[conv] filters=6 [yolo] classes=1 [conv] filters=7 [yolo] classes=2", "All heads need the same"),
        ("[connected] output=5 [detection] side=1 coords=4", "Set output=6"),
    ],
)
def test_what_cannot_be_run(layers, cause):
    with refused(cause, "line "):
        layout(layers)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ("[conv]", (3, 99999, 99999)),
        ("[conv] filters=99999999999999999999", (3, 8, 8)),
        ("[conv] filters=" + "9" * 5000, (3, 8, 8)),
        ("[conv] filters=1000000", (3, 416, 416)),
        ("[connected] output=1000000", (3, 416, 416)),
        ("[upsample] stride=1000 [upsample] stride=1000", (3, 8, 8)),
        ("[reorg3d] stride=2", (3, 8192, 8192)),
        ("[history] history_size=1000000", (3, 8, 8)),
        ("[maxpool] size=1000000", (3, 8, 8)),
        ("[yolo] num=1000000", (3, 8, 8)),
        ("[empty] " * 5000, (3, 8, 8)),
    ],
    ids=lambda value: str(value)[:24],
)
def test_absurd_sizes_are_refused_before_anything_is_allocated(layers, shape):
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=r"too large|too many|must be from"):
            layout(layers, shape)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_an_absurd_size_option(files):
    with pytest.raises(OptionError, match="from 1 to 16384"):
        read_network(*files, size=(0, 32))


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a -1\nb 2\nc 1\n", ["line 2", "cycle"]),
        ("a -1\n\nb 1\n", ["line 3", "cycle"]),
        ("a -1\nb 0\nc -1\n", ["line 3", "roots must come first"]),
        ("a -1\nb\n", ["line 2", "a name and its parent"]),
        ("\n", ["is empty"]),
    ],
)
def test_faulty_tree(tmp_path, text, parts):
    (tmp_path / "a.tree").write_text(text)
    with refused("a.tree", *parts):
        read_tree(tmp_path / "a.tree")


def test_a_tree_of_the_wrong_length(tmp_path):
    (tmp_path / "a.tree").write_text("a -1\nb -1\n")
    (tmp_path / "a.cfg").write_text(cfg_text("[region] classes=3 tree=data/a.tree", (8, 2, 2)))
    with refused("2 nodes", "classes=3"):
        read_network(tmp_path / "a.cfg", None)


def test_faulty_map(files, tmp_path):
    (tmp_path / "a.map").write_text("0\n3\n")
    with refused("a.map, line 2", "0 to 2"):
        read_class_map(tmp_path / "a.map", 3)
    with refused("a.map", "needs a detector with a WordTree"):
        read_network(*files, class_map=tmp_path / "a.map")


def test_names_in_an_old_code_page(tmp_path):
    (tmp_path / "a.names").write_bytes("chat\nvélo\n".encode("cp1252"))
    with refused("a.names, line 2", "UTF-8"):
        read_names(tmp_path / "a.names", 2)


def check_runs(graph):
    """A graph that the reader accepts must run, and give the shapes that it promises."""
    if graph.flops < 1e7 and all(node.shape.size < 1e5 for node in graph.nodes):
        with np.errstate(all="ignore"):
            outputs = graph.run(normal(2, *graph.input_shape))
        assert [(y.shape[1:], y.dtype) for y in outputs] == [(shape, np.float32) for shape in graph.output_shapes]


KEYS = re.findall(
    r"\w+",
    """filters size stride stride_x stride_y pad padding groups group_id dilation antialiasing batch_normalize xnor
    binary bin_output flipped share_index layers from alpha weights_type maxpool_depth out_channels reverse flatten
    extra crop_width crop_height output spatial temperature scale scale_wh atoms classes num mask anchors coords side
    activation width height channels""",
)
VALUES = st.sampled_from([*"1112222340", "-1", "-2", "0,1", "-1,", "1e99", "2147483648", "", "x", "per_channel"])
OPTIONS = st.builds("{}={}".format, st.sampled_from(KEYS), VALUES)
HEADERS = st.sampled_from([f"[{name}]" for name in SECTIONS])
SEEDED = settings(max_examples=250, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(tmp_path_factory.mktemp("mutants"))


@SEEDED
@given(st.lists(st.tuples(st.integers(0, 52), st.booleans(), OPTIONS | HEADERS | st.text(max_size=5)), max_size=3))
def test_a_mutated_cfg_gives_a_model_or_an_error(original, edits):
    lines = DETECTOR.splitlines()
    for at, overwrite, line in edits:
        lines[at : at + overwrite] = [line]
    mutant = original[0].with_name("mutant.cfg")
    mutant.write_bytes("\n".join(lines).encode())
    with contextlib.suppress(DarkserveError):
        check_runs(read_network(mutant, original[1]).graph)


@SEEDED
@given(st.lists(st.tuples(HEADERS, st.lists(OPTIONS, max_size=5)), min_size=1, max_size=2))
def test_any_sections_give_a_model_or_an_error(sections):
    text = " ".join(f"{header} {' '.join(options)} layers=0,-1 from=0" for header, options in sections)
    with contextlib.suppress(DarkserveError):
        check_runs(seeded_network(parse_cfg(cfg_text(f"[empty] {text}", (16, 4, 6)))).graph)


@SEEDED
@given(
    st.lists(st.tuples(st.integers(0, 1100), st.binary(max_size=6)), max_size=3), st.sampled_from([None, 0, 15, 19, -4])
)
def test_mutated_weights_give_a_finite_model_or_an_error(original, edits, end):
    data = bytearray(original[1].read_bytes())
    for at, patch in edits:
        data[at : at + len(patch)] = patch
    mutant = original[1].with_name("mutant.weights")
    mutant.write_bytes(data[:end])
    with contextlib.suppress(DarkserveError):
        graph = read_network(original[0], mutant).graph
        arrays = [value for node in graph.nodes for value in vars(node.op).values() if isinstance(value, np.ndarray)]
        assert all(np.isfinite(array).all() for array in arrays)


@pytest.mark.parametrize(("written", "layer"), [(0.01, 0), (0.5, 2), (0.9, 2), (0.99, 2)])
def test_weights_whose_tail_is_still_zeros_are_refused(tmp_path, written, layer):
    cfg, weights = save(tmp_path, cfg_text("[conv] filters=4 [conv] filters=32 [conv] filters=64 size=1"))
    whole = weights.read_bytes()
    weights.write_bytes(whole[: 20 if layer == 0 else int(len(whole) * written)].ljust(len(whole), b"\0"))
    with pytest.raises(ModelError, match=f"layer {layer} are zeros, so the file is only partly written"):
        read_network(cfg, weights)


def test_pruned_weights_are_not_taken_for_unwritten_ones(tmp_path):
    cfg, weights = save(tmp_path, cfg_text("[conv] filters=64 [conv] filters=8"))
    values = np.fromfile(weights, "<f4")
    values[5:][np.random.default_rng(0).random(len(values) - 5) < 0.9] = 0
    values[-40:] = 0
    values[-41] = 1
    values.tofile(weights)
    assert read_network(cfg, weights).version
