import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from darkserve import OptionError
from darkserve.graph.heads import WordTree
from darkserve.options import DetectOptions, parse_size
from darkserve.runtime.labels import Labels


@pytest.mark.parametrize(
    ("name", "given", "held"),
    [
        ("threshold", " .5", 0.5),
        ("threshold", np.float32(0.5), 0.5),
        ("nms", 0, 0.0),
        ("agnostic", "True", True),
        ("agnostic", np.True_, True),
        ("letterbox", "off", False),
        ("classes", "dog, traffic light,2,", ("dog", "traffic light", "2")),
        ("classes", "", None),
        ("classes", 2, (2,)),
        ("classes", np.array([1, 2]), (1, 2)),
        ("classes", ["tench, Tinca"], ("tench, Tinca",)),
        ("max_detections", "20", 20),
        ("max_detections", 10**30, 2**31 - 1),
        ("tile", "AUTO", "auto"),
        ("tile", True, "auto"),
        ("tile", "640", 640),
        ("tile", "off", None),
    ],
)
def test_text_and_typed_values_are_held_alike(name, given, held):
    value = getattr(DetectOptions(tile=64).updated({name: given}), name)
    assert (value, type(value)) == (held, type(held))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("threshold", value) for value in (25, -0.1, "nan", "0,5", "", True, [0.5], 10**400)),
        ("nms", float("inf")),
        ("agnostic", "maybe"),
        ("classes", [1.5]),
        ("classes", b"dog"),
        *(("max_detections", value) for value in (0, 2.5, "1e3")),
        ("tile", 8),
        ("tile", "large"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(OptionError, match=f"^{name} must be"):
        DetectOptions().updated({name: value})


def test_none_keeps_the_default_and_a_slip_gets_a_hint():
    assert DetectOptions(threshold=0.7).updated({"threshold": None, "nms": 0.1}) == DetectOptions(
        threshold=0.7, nms=0.1
    )
    with pytest.raises(OptionError, match="Did you mean 'threshold'"):
        DetectOptions().updated({"treshold": None})


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from(list(DetectOptions.describe())),
    st.text() | st.integers() | st.floats() | st.from_regex(r"\d{1,12}"),
)
def test_any_value_gives_stable_options_or_a_one_line_error(name, value):
    try:
        options = DetectOptions().updated({name: value})
        Labels(["dog", "cat"]).allowed(options.classes)
    except OptionError as error:
        assert str(error).isprintable() and len(str(error)) < 200
    else:
        assert options.updated(vars(options)) == options


def test_sizes():
    assert [parse_size(size) for size in ("608x352", "608 X 352", [608, 352])] == [(608, 352)] * 3
    assert parse_size(416) == parse_size("416") == (416, 416)
    for size in "608x", "0x5", (1, 2, 3), 41.6:
        with pytest.raises(OptionError, match="608x352"):
            parse_size(size)


def chosen(labels, *classes):
    return np.flatnonzero(labels.allowed(classes)).tolist()


def test_text_is_a_label_before_it_is_an_id():
    labels = Labels(["2", "dog", "cat", "dog"])
    assert (chosen(labels, "2"), chosen(labels, 2), chosen(labels, "1"), chosen(labels, "dog")) == (
        [0],
        [2],
        [1],
        [1, 3],
    )
    with pytest.raises(OptionError, match=r"no label 'Dog'\. Did you mean 'dog'"):
        labels.allowed(["Dog"])
    for class_id in -1, 4, "4":
        with pytest.raises(OptionError, match="from 0 to 3"):
            labels.allowed([class_id])


def test_a_node_selects_all_under_it_also_through_a_map():
    names = ("animal", "plant", "dog", "cat", "terrier")
    tree = WordTree(np.array([-1, -1, 0, 0, 2]), names)
    assert chosen(Labels(names, tree), "animal") == [0, 2, 3, 4]
    mapped = Labels(["Terrier", "Plant", "Cat"], tree, names, np.array([4, 1, 3]))
    assert (chosen(mapped, "animal"), chosen(mapped, "dog", 1), chosen(mapped, "Cat")) == ([0, 2], [0, 1], [2])
    assert mapped.paths(np.array([0, 1])) == [["animal", "dog", "Terrier"], ["Plant"]]
