"""The format.

version1.safetensors and version2.safetensors must load as they do here for ever: never write them again.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

import darkserve
from darkserve.errors import ModelError
from darkserve.formats.packed import sealed
from darkserve.graph.int8 import as_int8
from tests.networks import graph_of
from tests.onnx_files.exports import picture

VERSION_1 = Path(__file__).with_name("version1.safetensors")


def parts():
    with safe_open(VERSION_1, "np") as file:
        fields = json.loads(file.metadata()["darkserve"])
    del fields["sha256"]
    return fields, safetensors.numpy.load_file(VERSION_1)


def refusal(path, data):
    path.write_bytes(data)
    with pytest.raises(ModelError) as error:
        darkserve.load(path, device="reference")
    assert str(path) in str(error.value)
    return str(error.value)


def test_the_version_1_file_still_means_the_same():
    with darkserve.load(VERSION_1, device="reference") as model:
        assert (model.name, model.version, model.input_size) == ("version1", "0d50862d138c", (8, 4))
        assert model.labels == ["cat", "Hündin"]
        found = model.detect(np.arange(96, dtype=np.uint8).reshape(4, 8, 3) * 2)
    assert found.paths == [["animal", "Hündin"], ["animal", "Hündin"], ["animal", "cat"], ["animal", "cat"]]
    assert found.scores.tolist() == pytest.approx([0.633918, 0.290657, 0.151795, 0.074514], abs=1e-5)


def test_the_version_2_file_still_means_the_same():
    with darkserve.load(VERSION_1.with_name("version2.safetensors"), device="reference") as model:
        assert (model.version, model.input_size) == ("edc4417993ec", (32, 64))
        found = model.detect(picture((32, 64))[:60], max_detections=2)
    assert found.labels == ["Hündin", "cat"]
    assert found.scores.tolist() == pytest.approx([0.365482, 0.361573], abs=1e-5)
    np.testing.assert_allclose(found.boxes, [[0.4, 45.27, 16.07, 60], [14.81, 0, 32, 13.58]], atol=0.01)


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        ({"kind": "concat", "inputs": [7]}, "not an earlier one"),
        ({"kind": "slice", "inputs": [-1], "start": 0, "stop": 9}, "channels that its input lacks"),
        ({"kind": "upsample", "inputs": [-1], "factor": 1024}, "too large"),
        ({"kind": "later", "inputs": [-1]}, "its architecture is wrong"),
    ],
)
def test_an_architecture_is_checked_even_with_a_right_checksum(tmp_path, layer, complaint):
    fields = {"version": 2, "architecture": {"size": [64, 64], "channels": 3, "layers": [layer]}}
    assert complaint in refusal(tmp_path / "a.safetensors", sealed(fields, {}))


def test_int8_steps_in_version_1_still_mean_the_same(tmp_path):
    fields, tensors = parts()
    first, second = (node.op for node in graph_of(VERSION_1).nodes[1:3])
    step, steps = np.float32([0.004]), np.linspace(0.002, 0.02, len(second.bias), dtype=np.float32)
    (path := tmp_path / "a").write_bytes(sealed(fields, tensors | {"int8.1.input": step, "int8.1.filters": steps}))
    x, steps = np.linspace(0, 3, 96, dtype=np.float32).reshape(1, 3, 4, 8), steps.reshape(-1, 1, 1, 1)
    rounded = replace(second, weights=np.rint(second.weights / steps).clip(-128, 127) * steps)
    expected = rounded.run(np.rint(first.run(x) / step).clip(-128, 127) * step)
    graph = as_int8(graph_of(path))
    (layer,) = (index for index, node in enumerate(graph.nodes) if node.layer == 1)
    np.testing.assert_allclose(
        replace(graph, outputs=(layer,), nodes=graph.nodes[: layer + 1]).run(x)[0], expected, atol=1e-6
    )
    assert not np.allclose(expected, second.run(first.run(x)), atol=1e-3)


def test_the_documented_format_is_enough_to_read_it():
    fields, tensors = parts()
    assert fields["version"] == 1
    assert sorted(fields["bits"].values()) == [1, 2, 4, 8]
    for node in graph_of(VERSION_1).nodes[1:]:
        name, kernel = f"{node.layer}.kernel", node.op.weights.reshape(node.shape.channels, -1)
        bits, words, levels = fields["bits"][name], tensors[f"{name}.words"], tensors[f"{name}.levels"]
        for (column, row), weight in np.ndenumerate(kernel):
            slot, word = divmod(row, words.shape[1])
            code = int(words[column, word]) >> (slot * bits) & (2**bits - 1)
            assert weight == levels[column, 0] + np.float32(code) * levels[column, 1]
        assert np.array_equal(node.op.bias, tensors[f"{node.layer}.bias"])
    data = VERSION_1.read_bytes()
    checksum = data.split(rb"sha256\":\"")[1][:64]
    assert hashlib.sha256(data.replace(checksum, b"0" * 64, 1)).hexdigest() == checksum.decode()


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    data = VERSION_1.read_bytes()
    for length in [*range(12), *range(12, len(data), 17), len(data) - 1]:
        assert "cut short" in refusal(tmp_path / "a.safetensors", data[:length])


def test_a_change_to_any_byte_is_refused(tmp_path):
    data = VERSION_1.read_bytes()
    for place in range(len(data)):
        refusal(tmp_path / "a.safetensors", data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
    for altered in (data + b"\0", data.replace(b"leaky", b"swish"), data[:-1] + bytes([data[-1] ^ 1])):
        assert "checksum does not match" in refusal(tmp_path / "a.safetensors", altered)


def test_a_newer_version_and_another_programs_file_are_named(tmp_path):
    fields, tensors = parts()
    newer = sealed({"version": 3}, {})
    assert "format version 3, and this darkserve reads up to 2" in refusal(tmp_path / "new.model", newer)
    assert "not a model that `darkserve quantize` wrote" in refusal(tmp_path / "x", safetensors.numpy.save(tensors))
    assert "web page" in refusal(tmp_path / "a.safetensors", b"<!DOCTYPE html>")
    assert "its bits is wrong" in refusal(tmp_path / "x", sealed(fields | {"bits": {"0.kernel": 3}}, tensors))


def test_fields_and_named_tensors_may_be_added_within_version_1(tmp_path):
    fields, tensors = parts()
    fields |= {"int8": {"layers": [1]}, "settings": {**fields["settings"], "later": 1}}
    (path := tmp_path / "later.safetensors").write_bytes(sealed(fields, tensors | {"int8.1.scale": np.ones(3, "f4")}))
    x = np.ones((1, 3, 4, 8), np.float32)
    later, first = (darkserve.load(model, device="reference").forward(x) for model in (path, VERSION_1))
    assert np.array_equal(later, first)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"1.kernel.words": np.zeros((1, 1), np.uint32)}, "has no tensor 1.kernel.words"),
        ({"0.bias": np.zeros(5, np.float16)}, "has no tensor 0.bias"),
        ({"0.bias": np.full(5, np.nan, np.float32)}, "NaN"),
        ({"9.bias": np.zeros(5, np.float32)}, "no use for its tensor '9.bias'"),
    ],
)
def test_tensors_must_fit_the_cfg_even_with_a_right_checksum(tmp_path, change, complaint):
    fields, tensors = parts()
    assert complaint in refusal(tmp_path / "a.safetensors", sealed(fields, tensors | change))
