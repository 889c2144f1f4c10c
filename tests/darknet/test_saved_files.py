"""Files as people save them give the same result as clean ones."""

import hashlib
import re

import pytest

from darkserve.formats.darknet.network import read_network
from darkserve.formats.darknet.side_files import read_class_map, read_data, read_names, read_tree
from darkserve.formats.loader import read_model
from darkserve.formats.locate import locate
from tests.darknet.samples import DETECTOR, layout, normal, save

ANY_FILE = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "indented": lambda text: "\t" + text.replace("\n", " \t\n  "),
    "no final newline": str.rstrip,
    "blank lines at the end": lambda text: text + "\n \n\r\n",
    "double spaced": lambda text: "\n" + text.replace("\n", "\n\n"),
}
CFG_ONLY = {
    "tabs": lambda text: text.replace("=", "\t= ").replace(",", " ,\t"),
    "no-break spaces": lambda text: text.replace("=", "\xa0=\xa0"),
    "comments": lambda text: text.replace("\n", " # größe=1, 2 [x]\n"),
    "semicolon comments": lambda text: text.replace("\n", ";note\n"),
    "no blank lines": lambda text: text.replace("\n\n", "\n"),
    "upper-case sections": lambda text: re.sub(r"\[\w+]", lambda name: name[0].upper(), text),
    "aliases": lambda text: text.replace("[net]", "[network]").replace("[convolutional]", "[conv]"),
    "training keys": lambda text: text.replace("]\n", "]\nbatch=64\nsubdivisions=16\nsteps=4e99,,x\nrandom=?!\n"),
    "comma after the anchors": lambda text: text.replace("6,7", "6,7,"),
}


def result(cfg, weights):
    graph = read_network(cfg, weights).graph
    return [y.tolist() for y in graph.run(normal(1, *graph.input_shape))], repr(graph.detector)


@pytest.mark.parametrize("form", ANY_FILE | CFG_ONLY)
def test_cfg(tmp_path, caplog, form):
    cfg, weights = save(tmp_path)
    clean = result(cfg, weights)
    cfg.write_bytes((ANY_FILE | CFG_ONLY)[form](DETECTOR).encode())
    assert result(cfg, weights) == clean
    assert not caplog.messages


def test_a_cfg_with_comments_in_an_old_code_page(tmp_path):
    cfg, weights = save(tmp_path)
    clean = result(cfg, weights)
    cfg.write_bytes(CFG_ONLY["comments"](DETECTOR).encode("cp1252"))
    assert result(cfg, weights) == clean


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("filters=4", "filters=4\nfilters=8", "line 9: 'filters' is repeated; the first, on line 8, wins"),
        ("filters=4", "filters=\nfilters=4", "line 8: 'filters' has no value"),
        ("filters=4", "filters=4\ngroups\ngroups=2", "line 9: 'groups' has no value"),
        ("filters=4", "filters=4.9abc", "'4.9abc' in filters is read as 4"),
        ("filters=4", "filters=4\ngruops=2", "the key 'gruops' is ignored, as in Darknet. Did you mean groups?"),
        ("layers=-1,0", "layers=-1,", "layers has a stray comma"),
    ],
)
def test_oddities_are_read_as_darknet_reads_them_with_one_warning(tmp_path, caplog, old, new, warning):
    cfg, weights = save(tmp_path)
    clean = result(cfg, weights)
    cfg.write_text(DETECTOR.replace(old, new))
    assert result(cfg, weights) == clean
    assert sum(warning in message for message in caplog.messages) == 1


@pytest.mark.parametrize("form", ANY_FILE)
def test_side_files(tmp_path, form):
    def saved(text):
        (tmp_path / "file").write_bytes(ANY_FILE[form](text).encode())
        return tmp_path / "file"

    labels = ["traffic light", "犬", "#1 كلب", "a,b"]
    assert read_names(saved("\n".join(labels) + "\n"), 4) == labels
    assert read_data(saved("# c=d\nnames = my data/a#1.names # note\nnames=b\n")) == {"names": "my data/a#1.names"}
    assert read_class_map(saved("2\n0\n"), 3).tolist() == [2, 0]
    tree = read_tree(saved("living thing -1\ndog\t0\ncat   0\n"))
    assert (tree.names, tree.parents.tolist()) == (("living thing", "dog", "cat"), [-1, 0, 0])


def test_a_blank_line_that_the_count_needs_is_a_class(tmp_path):
    (tmp_path / "a.names").write_text("cat\n\ndog\n\n")
    assert read_names(tmp_path / "a.names", 3) == ["cat", "1", "dog"]


@pytest.mark.parametrize("path", ["/content/drive/My Drive/yolo/étiquettes.txt", r"D:\yolo v4\data\étiquettes.txt"])
def test_a_data_file_from_the_training_machine_in_a_folder_with_accents(tmp_path, path):
    cfg, weights = save(tmp_path / "mes modèles")
    cfg.with_name("obj.data").write_text(f"classes= 2\ntrain = /nowhere\nnames = {path}\n", encoding="utf-8")
    cfg.with_name("étiquettes.txt").write_text("chat\nchien\n")
    files = locate(cfg.parent)
    assert (files.name, files.weights) == ("mes modèles", weights)
    assert read_model(files).labels.names == ("chat", "chien")


@pytest.mark.parametrize("channels", [1, 4])
def test_other_channel_counts(tmp_path, channels):
    graph = read_network(*save(tmp_path, DETECTOR.replace("channels=3", f"channels={channels}"))).graph
    assert [y.shape for y in graph.run(normal(1, channels, 32, 32))] == [(1, 14, 8, 8), (1, 7, 16, 16)]


def test_another_size_keeps_the_anchors_in_pixels(tmp_path):
    graph = read_network(*save(tmp_path), size=(64, 16)).graph
    assert graph.input_shape == (3, 16, 64)
    assert graph.detector.heads[1].anchors.tolist() == [[2 / 64, 3 / 16]]


def test_the_version_is_the_start_of_the_checksum(tmp_path):
    cfg, weights = save(tmp_path)
    assert read_network(cfg, weights).version == hashlib.sha256(weights.read_bytes()).hexdigest()[:12]


def test_without_weights_the_kernels_take_no_memory():
    kernel = layout("[conv] filters=8192 size=3 batch_normalize=1", (8192, 3, 3)).graph.nodes[1].op.weights
    assert (kernel.shape, kernel.strides) == ((8192, 8192, 3, 3), (0, 0, 0, 0))
