"""KServe v2, with the real tritonclient."""

import base64
import gzip
import json
import struct

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException

from darkserve.api.kserve_tensors import JSON_LENGTH
from tests.networks import encoded, scene
from tests.serve.running import RED

SCENE = encoded(scene({(0, 0): "red", (3, 3): (0, 190, 0), (2, 1): "blue"}, size=(101, 77)), "JPEG")


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def inputs(image=SCENE, name="image"):
    return [triton.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([image], dtype=object))]


def test_health_and_metadata(client, server):
    version = server.models()["colours"]["model_version"]
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("colours") and client.is_model_ready("colours", version)
    assert not client.is_model_ready("colours", "2") and not client.is_model_ready("none")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("colours")
    assert metadata["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [1]}]
    assert [output["name"] for output in metadata["outputs"]] == ["boxes", "scores", "class_ids", "labels"]
    states = {model["name"]: model["state"] for model in client.get_model_repository_index()}
    assert states == dict.fromkeys(["colours", "hues", "room"], "READY")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [None, (True,) * 4, (False,) * 4, (True, False, False, True)])
def test_the_boxes_are_those_of_detect(client, server, compression, binary):
    names = ["labels", "boxes", "scores", "class_ids"]
    result = client.infer(
        "room",
        inputs(),
        outputs=binary and list(map(triton.InferRequestedOutput, names, binary)),
        request_id="seven",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    rows = server.detect(SCENE, model="room").json()["detections"]
    labels, boxes, scores, class_ids = map(result.as_numpy, names)
    assert len(rows) == 3
    assert [label.decode() if isinstance(label, bytes) else label for label in labels] == [row["label"] for row in rows]
    assert class_ids.tolist() == [row["class_id"] for row in rows]
    np.testing.assert_allclose(scores, [row["confidence"] for row in rows], atol=1e-6)
    np.testing.assert_allclose(boxes, [list(row["box"].values()) for row in rows], atol=0.01)
    assert result.get_response()["id"] == "seven"


def test_parameters_are_the_options(client):
    assert client.infer("colours", inputs(), "1", parameters={"classes": "blue"}).as_numpy("labels").tolist() == [
        b"blue"
    ]
    assert client.infer("colours", inputs(), parameters={"threshold": 1.0}, timeout=9).as_numpy("boxes").shape == (0, 4)
    assert client.infer("hues", inputs(RED), parameters={"top": 1}).as_numpy("labels").tolist() == [b"red"]


def test_errors_reach_the_client(client):
    pixels = triton.InferInput("image", [1, 3, 4, 4], "FP32").set_data_from_numpy(np.zeros((1, 3, 4, 4), np.float32))
    for arguments, status, cause in [
        ({"model_name": "none"}, "404", "no model"),
        ({"model_version": "2"}, "404", "version"),
        ({"inputs": inputs(b"no image")}, "400", "not an image"),
        ({"inputs": inputs(name="images")}, "400", "must be image"),
        ({"inputs": inputs() * 2}, "400", "inputs"),
        ({"inputs": [pixels]}, "400", "BYTES"),
        ({"outputs": [triton.InferRequestedOutput("masks")]}, "400", "masks"),
        ({"outputs": [triton.InferRequestedOutput("scores", class_count=2)]}, "400", "classification"),
        ({"parameters": {"treshold": 0.5}}, "400", "threshold"),
        ({"inputs": inputs(bytes(50_000_000)), "request_compression_algorithm": "gzip"}, "413", "--max-body"),
    ]:
        with pytest.raises(InferenceServerException, match=cause) as raised:
            client.infer(**{"model_name": "colours", "inputs": inputs(), **arguments})
        assert raised.value.status() == status


def test_the_key(locked_server, key):
    with triton.InferenceServerClient(f"127.0.0.1:{locked_server.port}") as client:
        with pytest.raises(InferenceServerException, match="401"):
            client.infer("room", inputs())
        assert len(client.infer("room", inputs(), headers={"Authorization": f"Bearer {key}"}).as_numpy("scores")) == 3


def header(**tensor):
    return json.dumps({"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], **tensor}]}).encode()


def framed(size, tail):
    text = header(parameters={"binary_data_size": size})
    return text + tail, {JSON_LENGTH: str(len(text))}


ELEMENT = struct.pack("<I", len(RED)) + RED


@pytest.mark.parametrize(
    ("body", "headers"),
    [(header(data=[base64.b64encode(RED).decode()]), {}), (RED, {JSON_LENGTH: "0"}), (ELEMENT, {JSON_LENGTH: "0"})],
    ids=["base64", "raw", "raw element"],
)
def test_other_ways_to_send_the_image(server, body, headers):
    reply = server.post("/v2/models/colours/infer", content=body, headers=headers)
    length = reply.headers.get(JSON_LENGTH)
    result = triton.InferenceServerClient.parse_response_body(reply.content, header_length=length and int(length))
    assert result.as_numpy("boxes").tolist() == [[16, 32, 32, 48]]


MALFORMED = [
    (*framed(len(ELEMENT) + 1, ELEMENT), "binary_data_size"),
    (*framed(len(ELEMENT), ELEMENT + b"!"), "binary_data_size"),
    (*framed(-1, b""), "binary_data_size"),
    (*framed(len(ELEMENT) - 1, ELEMENT[:-1]), "4-byte"),
    (*framed(2, b"ab"), "4-byte"),
    *((b"{}", {JSON_LENGTH: length}, JSON_LENGTH) for length in ("3", "-1", "x", "9" * 5000)),
    (b"[" * 100_000, {}, "JSON"),
    (header(), {}, "neither"),
    (header(data=["a"]), {}, "base64"),
    (header(data=[0] * 5000), {}, "pixels"),
    (b"not gzip", {"Content-Encoding": "gzip"}, "not valid gzip"),
    (gzip.compress(header())[:-9], {"Content-Encoding": "gzip"}, "cut off"),
    (b"", {"Content-Encoding": "br"}, "gzip or deflate"),
]


@pytest.mark.parametrize(("body", "headers", "cause"), MALFORMED, ids=[case[2] for case in MALFORMED])
def test_malformed_requests(server, body, headers, cause):
    reply = server.post("/v2/models/colours/infer", content=body, headers=headers)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]


def test_the_model_configuration(client):
    assert "model_configuration" in client.get_server_metadata()["extensions"]
    config = client.get_model_config("colours")
    assert config == client.get_model_config("colours", "1")
    assert (config["name"], config["max_batch_size"]) == ("colours", 0)
    assert config["input"] == [{"name": "image", "data_type": "TYPE_STRING", "dims": [1]}]
    assert config["output"][0] == {"name": "boxes", "data_type": "TYPE_FP32", "dims": [-1, 4]}
    assert [output["name"] for output in client.get_model_config("hues")["output"]] == ["scores", "class_ids", "labels"]
    for arguments in ("none",), ("colours", "2"):
        with pytest.raises(InferenceServerException, match="404"):
            client.get_model_config(*arguments)


@pytest.mark.parametrize("outputs", [None, [{"name": "labels", "parameters": None}]])
def test_an_optional_field_may_be_null(server, outputs):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [base64.b64encode(RED).decode()]}
    body = {"id": None, "parameters": None, "inputs": [{**tensor, "parameters": None}], "outputs": outputs}
    assert server.post("/v2/models/colours/infer", json=body).json()["outputs"][-1]["data"] == ["red"]
