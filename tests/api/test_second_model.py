"""`then`, over HTTP."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import darkserve
from darkserve.api.schemas import DetectReply
from tests.networks import encoded
from tests.serve.running import refusal
from tests.two_stages import patchwork

PHOTO = encoded(patchwork())


@pytest.fixture(scope="module")
def models(served_cfgs):
    return {name: darkserve.load(cfg, device="cpu") for name, cfg in served_cfgs.items()}


def test_overlapping_requests_each_get_what_python_gives(server, models):
    cases = [
        ("colours", "hues", {}),
        ("room", "hues", {"then_classes": "sofa", "then_margin": 1}),
        ("colours", "room", {"then_window": True, "then_threshold": 0.1}),
        ("room", "colours", {"tile": 200}),
        ("room", "colours", {"threshold": 1}),
    ] * 4
    futures = [server.detect_soon(PHOTO, model=first, then=second, **more) for first, second, more in cases]
    for future, (first, second, more) in zip(futures, cases, strict=True):
        reply = future.result().json()
        assert DetectReply.model_validate(reply).model_dump(exclude_unset=True) == reply
        del reply["timing_ms"]
        assert reply == models[first].detect(PHOTO, then=models[second], **more).to_dict()


def test_a_drawn_reply_has_the_children(server, models):
    reply = server.detect(PHOTO, then="room", format="jpeg")
    expected = models["colours"].detect(PHOTO, then=models["room"]).draw(PHOTO)
    expected = Image.open(io.BytesIO(encoded(expected, "JPEG", quality=90)))
    np.testing.assert_array_equal(Image.open(io.BytesIO(reply.content)), expected)


def test_refusals(server, served_cfgs):
    for options, status, words in [
        ({"then": "hue"}, (404, "unknown_model"), "then: There is no model 'hue'. Did you mean 'hues'?"),
        ({"then": str(served_cfgs["hues"])}, (404, "unknown_model"), "then: There is no model"),
        ({"then": "colours"}, (400, "bad_option"), "cannot follow itself"),
        ({"then": "hues", "then_threshold": 0.5}, (400, "bad_option"), "hues is a classifier"),
        ({"then": "hues", "then_classes": "cat"}, (400, "bad_option"), "then_classes: this model has no label"),
        ({"then": "hues", "format": "darknet"}, (400, "bad_option"), "cannot hold a second model's results"),
    ]:
        reply = server.detect(PHOTO, **options)
        assert refusal(reply) == status and words in reply.json()["error"]["message"]


def test_the_other_protocols_say_that_they_hold_no_children(server):
    image = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [base64.b64encode(PHOTO).decode()]}
    kserve = server.post("/v2/models/colours/infer", json={"inputs": [image], "parameters": {"then": "hues"}})
    deepstack = server.post("/v1/vision/detection", files={"image": PHOTO}, data={"then": "hues"})
    for reply in kserve, deepstack:
        assert reply.status_code == 400 and "cannot hold a second model's results" in reply.json()["error"]
