from pathlib import Path

import numpy as np
import pytest

from darkserve.errors import ModelError
from darkserve.formats.labels import labels_of
from darkserve.formats.loader import read_outline
from darkserve.formats.locate import locate
from darkserve.formats.text import find_mentioned
from tests.darknet.samples import DETECTOR, cfg_text


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def read_labels(model, class_map=None, **given):
    outline = read_outline(locate(model, **given), class_map=class_map)
    return labels_of(outline.names(), outline.files, outline.layout.graph)


def labels(model, class_map=None, **given):
    return list(read_labels(model, class_map, **given).names)


def test_a_model_is_named_after_its_folder_or_its_file(monkeypatch):
    cfg = write("pets/net-1.1.cfg")
    write("pets/._net-1.1.cfg")
    assert [(files.name, files.path) for files in map(locate, ("pets/", cfg))] == [("pets", cfg), ("net-1.1", cfg)]
    monkeypatch.chdir("pets")
    assert locate(".").name == "pets"


def test_a_path_wins_over_a_shipped_name():
    shipped = locate("yolov4-tiny")
    assert (shipped.shipped, shipped.weights, labels("yolov4-tiny")[16]) == (True, None, "dog")
    cfg = write("yolov4-tiny/mine.cfg")
    assert (locate("yolov4-tiny").path, locate("yolov4-tiny").shipped) == (cfg, False)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("yolov4tiny", "Did you mean yolov4-tiny"),
        ("x" * 5000, "There is no model"),
        ("", "There is no model"),
        ("two", r"a\.cfg, .*b\.cfg"),
        ("none", r"no \.cfg"),
    ],
    ids=lambda value: value[:12],
)
def test_what_names_no_one_model(model, message):
    for name in ("two/a.cfg", "two/b.cfg", "none/a.txt"):
        write(name)
    with pytest.raises(ModelError, match=message):
        locate(model)


def test_the_order_in_which_weights_are_found():
    write("m/net.cfg")
    for name in ("backup/other", "net_last", "backup/net_final", "net_best", "backup/net", "net"):
        assert write(f"m/{name}.weights") == locate("m").weights
    write("m/darkserve.toml", "weights = 'backup/other.weights'")
    assert locate("m").weights.samefile("m/backup/other.weights")
    write("m/darkserve.toml", "weights = 'gone.weights'")
    assert locate("m", weights="given.weights").weights == Path("given.weights")
    with pytest.raises(ModelError, match=r"darkserve\.toml: the weights file 'gone\.weights' is not found"):
        locate("m")


def test_ambiguous_weights_are_listed():
    for name in ("net.cfg", "net_1000.weights", "backup/net_2000.weights"):
        write(f"m/{name}")
    with pytest.raises(ModelError, match=r"net_1000\.weights, .*net_2000\.weights"):
        locate("m")


def test_weights_are_not_guessed_beside_another_cfg():
    for name in ("a.cfg", "b.cfg", "b_best.weights"):
        write(name)
    assert locate("a.cfg").weights is None
    write("c.weights")
    with pytest.raises(ModelError, match=r"candidates: c\.weights"):
        locate("a.cfg")


def test_the_order_in_which_names_are_found(caplog):
    write("m/net.cfg", DETECTOR)
    write("m/only.names", "one\ntoo\nmany\n")
    assert labels("m") == ["0", "1"]
    assert "labels are class numbers" in caplog.text
    write("m/obj.data", "names=data/from-data.txt")
    write("m/chosen.txt", "toml\nx\n")
    for name in ("only.names", "from-data.txt", "net.names"):
        write(f"m/{name}", f"{name}\nx\n")
        assert labels("m") == [name, "x"]
    write("m/darkserve.toml", "names = 'chosen.txt'")
    assert labels("m") == ["toml", "x"]
    assert labels("m", names="m/only.names") == ["only.names", "x"]


def test_names_of_the_wrong_length():
    write("net.names", "a\nb\nc\n")
    with pytest.raises(ModelError, match=r"net\.names has 3 names, but net\.cfg has 2 classes"):
        labels(write("net.cfg", DETECTOR))


def test_the_order_in_which_a_mentioned_path_is_found():
    cfg = write("top/cfg/net.cfg")
    for name in ("top/cfg/a.tree", "data/a.tree", "top/data/a.tree", "top/cfg/data/a.tree"):
        assert write(name).samefile(find_mentioned("data/a.tree", cfg))


def test_a_map_takes_names_of_the_nodes_or_of_its_own_classes():
    write("m/net.cfg", cfg_text("[region] classes=3 tree=a.tree", (8, 2, 2)))
    write("m/a.tree", "n0 -1\nn1 0\nn2 0\n")
    class_map = write("a.map", "2\n1\n")
    write("m/net.names", "animal\ncat\ndog\n")
    assert labels("m", class_map) == ["dog", "cat"]
    write("m/net.names", "hound\npuss\n")
    assert labels("m", class_map) == ["hound", "puss"]
    assert read_labels("m", class_map).paths(np.arange(2)) == [["n0", "hound"], ["n0", "puss"]]


@pytest.mark.parametrize("size", ['"608x352"', "[608, 352]", "'608 X 352'"])
def test_settings(size):
    write("darkserve.toml", f"\ufeffsize = {size}\r\nprecision = 'fp16'\r\nmax-detections = 5\r\nmap = 'a.map'")
    write("a.map")
    settings = locate(write("net.cfg")).settings
    assert (settings.size, settings.precision, settings.options) == ((608, 352), "fp16", {"max_detections": 5})
    assert settings.class_map.samefile("a.map")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("treshold = 0.5", "Did you mean threshold"),
        ("threshold = true", "threshold must be a number"),
        ("size = 'big'", "WIDTHxHEIGHT"),
        ("precision = 'half'", "precision must be"),
        ("\nweights = a.weights", "not valid TOML.*line 2"),
    ],
)
def test_faulty_settings(text, message):
    write("darkserve.toml", text)
    with pytest.raises(ModelError, match=message):
        locate(write("net.cfg"))


def test_a_data_files_keys_may_be_in_any_case():
    cfg = write("pets/net.cfg", DETECTOR)
    write("pets/obj.data", "Names = labels.txt\n")
    write("pets/labels.txt", "cat\ndog\n")
    assert labels(cfg) == ["cat", "dog"]


def test_a_data_file_given_for_the_names_leads_to_them():
    cfg = write("pets/net.cfg", DETECTOR)
    data = write("data/obj.DATA", "classes = 2\nnames = data/obj.names\n")  # as many lines as there are classes
    write("data/obj.names", "cat\ndog\n")
    assert labels(cfg, names=data) == ["cat", "dog"]
    write("pets/darkserve.toml", "names = 'data/obj.DATA'")
    assert labels(cfg) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [("train = train.txt", "has no line `names = FILE`"), ("names = gone.names", "'gone.names' is not found")],
)
def test_a_data_file_that_leads_to_no_names_is_refused(line, complaint):
    with pytest.raises(ModelError, match=complaint):
        locate(write("net.cfg", DETECTOR), names=write("obj.data", f"classes = 2\n{line}\n"))
