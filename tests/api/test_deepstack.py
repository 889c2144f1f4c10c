"""The DeepStack routes, with the real deepstack-python and with requests shaped as Frigate's."""

import pytest
import requests
from deepstack.core import DeepstackException, DeepstackObject

from tests.networks import encoded, scene
from tests.serve.running import RED

SCENE = encoded(scene({(0, 0): "red", (3, 3): (0, 190, 0), (2, 1): (0, 0, 150)}, size=(101, 77)))
CROWD = encoded(scene({(column, row): "white" for column in range(4) for row in range(4)}), "JPEG")


def client(server, **settings):
    return DeepstackObject("127.0.0.1", server.port, timeout=60, **settings)


def as_frigate(server, image, api_key=""):
    url = f"{server.url}/v1/vision/detection"
    return requests.post(url, data={"api_key": api_key}, files={"image": image}, timeout=60)


@pytest.mark.parametrize(("least", "count"), [(0.45, 2), (0.3, 3), (0, 48)])
def test_the_boxes_are_those_of_detect(server, least, count):
    expected = [
        {
            "label": row["label"],
            "confidence": row["confidence"],
            **{
                name: round(edge)
                for name, edge in zip(("x_min", "y_min", "x_max", "y_max"), row["box"].values(), strict=True)
            },
        }
        for row in server.detect(SCENE, threshold=least).json()["detections"]
    ]
    assert len(expected) == count
    assert client(server, min_confidence=least).detect(SCENE) == expected


def test_custom_models(server):
    assert [row["label"] for row in client(server, custom_model="room").detect(RED)] == ["sofa"]
    assert server.post("/v1/vision/custom/list").json() == {"success": True, "models": ["colours", "room"]}


def test_errors_reach_the_client(server, locked_server, key):
    for its_client, image, status in [
        (client(server), b"no image", "400"),
        (client(server, min_confidence=45), RED, "400"),
        (client(server, custom_model="hues"), RED, "400"),
        (client(server, custom_model="faces"), RED, "404"),
        (client(server), bytes(3_000_000), "413"),
        (client(locked_server), RED, "401"),
        (client(locked_server, api_key="wrong"), RED, "401"),
    ]:
        with pytest.raises(DeepstackException, match=f"{status}$"):
            its_client.detect(image)
    assert len(client(locked_server, api_key=key).detect(RED)) == 1
    assert len(client(server, api_key="not needed").detect(RED)) == 1


@pytest.mark.parametrize(("path", "status"), [("/v1/vision/detection", 400), ("/v1/vision/face", 404)])
def test_errors_are_json_in_deepstacks_form(server, path, status):
    reply = server.post(path, data={"api_key": ""})
    assert (reply.status_code, reply.json()["success"], type(reply.json()["error"])) == (status, False, str)


def test_code_project_fields_and_loose_requests(server):
    reply = server.post("/v1/vision/detection?min_confidence=0,9", files={"upload": SCENE}, data={"module": "any"})
    fields = reply.json()
    assert (fields["count"], fields["message"], fields["code"], fields["inferenceDevice"]) == (
        1,
        "Found red",
        200,
        "CPU",
    )
    assert {"duration", "inferenceMs", "processMs", "analysisRoundTripMs", "command", "moduleId"} <= fields.keys()
    assert int(reply.headers["Content-Length"]) == len(reply.content)
    assert as_frigate(server, encoded(scene({}))).json()["predictions"] == []


def test_the_frigate_setting(server, locked_server, key):
    assert len(as_frigate(server, CROWD).json()["predictions"]) == 48
    predictions = as_frigate(locked_server, CROWD, key).json()["predictions"]
    scores = [row["confidence"] for row in predictions]
    assert (len(scores), scores) == (20, sorted(scores, reverse=True))
    pair = encoded(scene({(0, 0): "red", (3, 3): (0, 190, 0)}))
    assert [row["label"] for row in as_frigate(locked_server, pair, key).json()["predictions"]] == ["couch", "tv"]


@pytest.mark.parametrize("route", ["ping", "version", "updateavailable"])
@pytest.mark.parametrize("prefix", ["/v1/status", "/v1/server/status"])
def test_status(server, locked_server, key, prefix, route):
    fields = server.get(f"{prefix}/{route}").json()
    assert (fields["success"], list(fields["version"])) == (True, ["major", "minor", "patch"])
    assert ("updateAvailable" in fields) == (route == "updateavailable")
    assert locked_server.get(f"{prefix}/{route}").status_code == 401
    assert locked_server.get(f"{prefix}/{route}?api_key={key}").status_code == 200


def test_the_list_needs_the_key(locked_server, key):
    assert locked_server.post("/v1/vision/custom/list").status_code == 401
    assert locked_server.post("/v1/vision/custom/list", data={"api_key": key}).json()["models"] == ["room"]
