"""What the decoder says of an image reaches the client, in every wire format."""

import json

import numpy as np
import pytest
from PIL import Image

from darkserve.api.kserve_tensors import JSON_LENGTH
from tests.networks import encoded, scene
from tests.serve.running import RED

FRAMES = [Image.fromarray(scene({cell: "red"})) for cell in ((0, 0), (1, 1))]
FILES = {
    "gif": (encoded(FRAMES[0], "GIF", save_all=True, append_images=FRAMES[1:]), "only the first"),
    "mjpeg": (b"".join(encoded(frame, "JPEG") for frame in FRAMES), "only the first"),
    "dark 16-bit png": (encoded(Image.fromarray(np.arange(4096, dtype=np.uint16).reshape(64, 64) // 20)), "16"),
}


def warnings_of_each_format(server, data):
    kserve = server.post("/v2/models/colours/infer", content=data, headers={JSON_LENGTH: "0"})
    in_kserve = kserve.content[: int(kserve.headers[JSON_LENGTH])]
    return [
        server.detect(data).json().get("warnings"),
        server.post("/classify?model=hues", content=data).json().get("warnings"),
        server.post("/v1/vision/detection", files={"image": data}).json().get("warnings"),
        json.loads(in_kserve)["parameters"].get("warnings"),
    ]


@pytest.mark.parametrize("name", FILES)
def test_a_reply_has_the_warnings(server, name):
    data, words = FILES[name]
    *lists, text = warnings_of_each_format(server, data)
    assert words in text
    assert lists == [[text]] * 3


def test_they_are_left_out_if_there_are_none(server):
    assert warnings_of_each_format(server, RED) == [None] * 4
